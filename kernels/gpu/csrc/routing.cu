// Top-k, its softmax weights and their gradient. A warp takes a token, and each lane SHARE of its
// experts.
#include "common.cuh"

using T = VALUE;
using Real = Wide<T>;

#define LOWEST (-__int_as_float(0x7f800000))

__device__ inline int lane() { return threadIdx.x % 32; }
__device__ inline int expert_at(int i) { return 32 * i + lane(); }

// Integers in the order of the scores, all above zero. NaN ranks as -inf.
template <class Bits, class Float> __device__ Bits rank_as(Float score) {
  score = score == score ? score + Float(0) : LOWEST;  // -0 becomes 0.
  const Bits bits = reinterpret_cast<const Bits&>(score), sign = Bits(1) << (8 * sizeof(Bits) - 1);
  return bits & sign ? ~bits : bits | sign;
}
__device__ inline u32 rank(float score) { return rank_as<u32>(score); }
__device__ inline u64 rank(double score) { return rank_as<u64>(score); }

__device__ inline u32 warp_max(u32 x) { return __reduce_max_sync(ALL_LANES, x); }
__device__ inline u64 warp_max(u64 x) {
  const u32 high = warp_max(u32(x >> 32));
  return u64(high) << 32 | warp_max(x >> 32 == high ? u32(x) : 0);
}

// Each round takes the best of those that are left, and of equals the first. `rounds` receives the
// round that took each of this lane's experts, or -1.
__device__ void choose(const Real (&scores)[SHARE], int experts, int k, int (&rounds)[SHARE]) {
  decltype(rank(Real())) left[SHARE];
  for (int i = 0; i < SHARE; ++i)
    left[i] = expert_at(i) < experts ? rank(scores[i]) : 0, rounds[i] = -1;
  for (int round = 0; round < k; ++round) {
    auto best = left[0];
    u32 expert = lane();
    for (int i = 1; i < SHARE; ++i)
      if (left[i] > best) best = left[i], expert = expert_at(i);
    expert = __reduce_min_sync(ALL_LANES, best == warp_max(best) ? expert : ~0u);
    for (int i = 0; i < SHARE; ++i)
      if (expert == expert_at(i)) left[i] = 0, rounds[i] = round;
  }
}

__device__ void read(const T* row, int experts, Real (&scores)[SHARE]) {
  for (int i = 0; i < SHARE; ++i)
    scores[i] = expert_at(i) < experts ? Real(row[expert_at(i)]) : Real(LOWEST);
}

// The sum of term(i) for i below count, on every lane.
template <class Term> __device__ Real warp_sum(int count, Term term) {
  Real sum = 0;
  for (int i = lane(); i < count; i += 32) sum += term(i);
  for (int distance = 16; distance > 0; distance /= 2)
    sum += __shfl_xor_sync(ALL_LANES, sum, distance);
  return sum;
}

extern "C" __global__ void top_k(const T* scores, i64* chosen, i64 tokens, i64 experts, i64 k) {
  await_previous_kernel();
  const i64 token = thread_index() / 32;
  if (token >= tokens) return;
  Real mine[SHARE];
  int rounds[SHARE];
  read(scores + token * experts, experts, mine);
  choose(mine, experts, k, rounds);
  for (int i = 0; i < SHARE; ++i)
    if (rounds[i] >= 0) chosen[token * k + rounds[i]] = expert_at(i);
}

extern "C" __global__ void route(const T* logits, Real* probs, Real* weights, i64* chosen,
                                 bool* kept, i64 tokens, i64 experts, i64 k, i64 normalize) {
  await_previous_kernel();
  const i64 token = thread_index() / 32;
  if (token >= tokens) return;
  Real odds[SHARE], top = LOWEST, all = 0, taken = 0;
  int rounds[SHARE];
  read(logits + token * experts, experts, odds);
  choose(odds, experts, k, rounds);
  for (const Real logit : odds) top = fmax(top, logit);
  for (int distance = 16; distance > 0; distance /= 2)
    top = fmax(top, __shfl_xor_sync(ALL_LANES, top, distance));
  for (int i = 0; i < SHARE; ++i) {
    all += odds[i] = exp(odds[i] - top);
    if (rounds[i] >= 0) taken += odds[i];
  }
  all = warp_sum(32, [&](int) { return all; });
  const Real total = normalize ? warp_sum(32, [&](int) { return taken; }) : all;
  for (int i = 0; i < SHARE; ++i) {
    if (expert_at(i) < experts) probs[token * experts + expert_at(i)] = odds[i] / all;
    if (const i64 at = token * k + rounds[i]; rounds[i] >= 0)
      chosen[at] = expert_at(i), weights[at] = odds[i] / total, kept[at] = true;
  }
}

// d_logits and d_probs may be null.
extern "C" __global__ void logits_gradient(const Real* d_logits, const Real* d_probs,
                                           const Real* d_weights, const Real* probs,
                                           const Real* weights, const i64* chosen, T* out,
                                           i64 tokens, i64 experts, i64 k, i64 normalize) {
  await_previous_kernel();
  const i64 token = thread_index() / 32, row = token * experts;
  if (token >= tokens) return;
  d_weights += token * k, weights += token * k, chosen += token * k, probs += row;
  const Real pull = warp_sum(k, [&](int i) { return d_weights[i] * weights[i]; });
  const Real push =
      d_probs ? warp_sum(experts, [&](int e) { return d_probs[row + e] * probs[e]; }) : 0;
  for (int expert = lane(); expert < experts; expert += 32) {
    Real g = normalize ? 0 : -pull * probs[expert];
    for (int i = 0; i < k; ++i)
      if (chosen[i] == expert) g += weights[i] * (d_weights[i] - (normalize ? pull : 0));
    if (d_probs) g += probs[expert] * (d_probs[row + expert] - push);
    if (d_logits) g += d_logits[row + expert];
    out[row + expert] = T(g);
  }
}
