// Top-k, its softmax weights and their gradient. A warp takes a token.
#include "common.cuh"

using T = VALUE;
using Real = Wide<T>;

__device__ inline int lane() { return threadIdx.x % 32; }

struct Candidate {
  Real score;
  int expert;
  __device__ bool beats(Candidate other) const {
    return score > other.score || (score == other.score && expert < other.expert);
  }
};

// Each round takes the best candidate that the last round's winner beats.
__device__ void choose(const T* scores, int experts, int k, i64* chosen) {
  const Real infinity = __int_as_float(0x7f800000);
  Candidate last{infinity, -1};
  for (int round = 0; round < k; ++round) {
    Candidate best{-infinity, experts};
    for (int expert = lane(); expert < experts; expert += 32) {
      const Real score = scores[expert];
      const Candidate next{score == score ? score : -infinity, expert};
      if (last.beats(next) && next.beats(best)) best = next;
    }
    for (int distance = 16; distance > 0; distance /= 2) {
      const Candidate other{__shfl_xor_sync(ALL_LANES, best.score, distance),
                            __shfl_xor_sync(ALL_LANES, best.expert, distance)};
      if (other.beats(best)) best = other;
    }
    if (lane() == 0) chosen[round] = best.expert;
    last = best;
  }
  __syncwarp();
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
  const i64 token = thread_index() / 32;
  if (token < tokens) choose(scores + token * experts, experts, k, chosen + token * k);
}

extern "C" __global__ void route(const T* logits, Real* probs, Real* weights, i64* chosen,
                                 bool* kept, i64 tokens, i64 experts, i64 k, i64 normalize) {
  const i64 token = thread_index() / 32;
  if (token >= tokens) return;
  logits += token * experts, probs += token * experts;
  weights += token * k, chosen += token * k, kept += token * k;
  choose(logits, experts, k, chosen);
  const Real top = logits[chosen[0]];
  const auto odds = [&](int expert) { return exp(Real(logits[expert]) - top); };
  const Real all = warp_sum(experts, odds);
  const Real total = normalize ? warp_sum(k, [&](int i) { return odds(chosen[i]); }) : all;
  for (int expert = lane(); expert < experts; expert += 32) probs[expert] = odds(expert) / all;
  for (int i = lane(); i < k; i += 32) weights[i] = odds(chosen[i]) / total, kept[i] = true;
}

// d_logits and d_probs may be null.
extern "C" __global__ void logits_gradient(const Real* d_logits, const Real* d_probs,
                                           const Real* d_weights, const Real* probs,
                                           const Real* weights, const i64* chosen, T* out,
                                           i64 tokens, i64 experts, i64 k, i64 normalize) {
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
