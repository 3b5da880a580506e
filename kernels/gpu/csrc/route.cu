// Top-k, its weights and their gradient. A warp takes a token, and each lane SHARE of its experts.
#include "common.cuh"

using T = VALUE;
using Real = Wide<T>;

#define LOWEST (-__int_as_float(0x7f800000))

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

using Rank = decltype(rank(Real()));
using Row = Real[SHARE];

enum Score : i64 { SOFTMAX, SOFTMAX_AFTER, SIGMOID };

struct Rule {
  i64 k;
  Score score;
  i64 normalize;
  double scale;
  i64 groups, keep_groups, group_best;
};

struct Steering {
  const bool* mask;  // It and the bias may be null.
  const Real* bias;  // A row for each batch.
  i64 batch_tokens;
};

// The expert with the highest rank, and of equals the first.
__device__ u32 best_of(const Rank (&ranks)[SHARE]) {
  Rank best = ranks[0];
  u32 expert = lane();
  for (int i = 1; i < SHARE; ++i)
    if (ranks[i] > best) best = ranks[i], expert = expert_at(i);
  return __reduce_min_sync(ALL_LANES, best == warp_max(best) ? expert : ~0u);
}

// Each round takes the best that is left among the experts from `first` to `end`. `rounds` receives
// the round that took each of this lane's experts, or -1.
__device__ void choose(const Row& scores, int first, int end, int k, int (&rounds)[SHARE]) {
  Rank left[SHARE];
  for (int i = 0; i < SHARE; ++i)
    left[i] = expert_at(i) >= first && expert_at(i) < end ? rank(scores[i]) : 0, rounds[i] = -1;
  for (int round = 0; round < k; ++round) {
    const u32 expert = best_of(left);
    for (int i = 0; i < SHARE; ++i)
      if (expert == expert_at(i)) left[i] = 0, rounds[i] = round;
  }
}

__device__ void read(const T* row, int experts, Row& scores) {
  for (int i = 0; i < SHARE; ++i)
    scores[i] = expert_at(i) < experts ? Real(row[expert_at(i)]) : Real(LOWEST);
}

__device__ void softmax(Row& x) {
  Real top = LOWEST, sum = 0;
  for (const Real value : x) top = fmax(top, value);
  for (int distance = 16; distance > 0; distance /= 2)
    top = fmax(top, __shfl_xor_sync(ALL_LANES, top, distance));
  for (Real& value : x) sum += value = exp(value - top);
  sum = warp_sum(sum);
  for (Real& value : x) value /= sum;
}

__device__ Real sigmoid(Real x) { return 1 / (1 + exp(-x)); }

// Sets the scores outside the best groups to -inf.
__device__ void keep_best_groups(Row& scores, int experts, const Rule& rule) {
  const int size = experts / int(rule.groups);
  int groups[SHARE], rounds[SHARE];
  Rank left[SHARE] = {};
  for (int i = 0; i < SHARE; ++i) groups[i] = expert_at(i) / size;
  for (int group = 0; group < rule.groups; ++group) {
    choose(scores, group * size, (group + 1) * size, min(i64(size), rule.group_best), rounds);
    Real total = 0;
    for (int i = 0; i < SHARE; ++i) total += rounds[i] >= 0 ? scores[i] : 0;
    const Rank its = rank(warp_sum(total));
    for (int i = 0; i < SHARE; ++i)
      if (groups[i] == group) left[i] = its;
  }
  for (int round = 0; round < rule.keep_groups; ++round) {
    const int group = best_of(left) / size;
    for (int i = 0; i < SHARE; ++i)
      if (groups[i] == group) left[i] = 0;
  }
  for (int i = 0; i < SHARE; ++i)
    if (left[i]) scores[i] = LOWEST;
}

extern "C" __global__ void top_k(i64 tokens, i64 experts, i64 k, const T* scores, i64* chosen) {
  await_previous_kernel();
  const i64 token = thread_index() / 32;
  if (token >= tokens) return;
  Row mine;
  int rounds[SHARE];
  read(scores + token * experts, experts, mine);
  choose(mine, 0, experts, k, rounds);
  for (int i = 0; i < SHARE; ++i)
    if (rounds[i] >= 0) chosen[token * k + rounds[i]] = expert_at(i);
}

extern "C" __global__ void __launch_bounds__(256)
    route(i64 tokens, i64 experts, Rule rule, Steering steering, T* all_logits, Real* all_probs,
          Real* all_weights, i64* ids, bool* kept, bool* chosen, bool* real) {
  await_previous_kernel();
  const i64 token = thread_index() / 32, row = token * experts;
  if (token >= tokens) return;
  Row logits, logs, probs, ranks;
  read(all_logits + row, experts, logits);
  const bool is_real = !steering.mask || steering.mask[token], is_sigmoid = rule.score == SIGMOID;
  for (int i = 0; i < SHARE; ++i) {
    if (!is_real && expert_at(i) < experts) all_logits[row + expert_at(i)] = T(logits[i] = 0);
    const Real x = ranks[i] = logits[i];
    probs[i] = logs[i] = is_sigmoid ? fmin(x, Real(0)) - log1p(exp(-fabs(x))) : x;
  }
  softmax(probs);

  if (steering.bias || rule.groups)
    for (int i = 0; i < SHARE; ++i) {
      if (rule.score != SOFTMAX_AFTER) ranks[i] = is_sigmoid ? sigmoid(logits[i]) : probs[i];
      if (steering.bias && expert_at(i) < experts)
        ranks[i] += steering.bias[token / steering.batch_tokens * experts + expert_at(i)];
    }
  if (rule.groups) keep_best_groups(ranks, experts, rule);
  int rounds[SHARE];
  choose(ranks, 0, experts, rule.k, rounds);

  Row weights;
  for (int i = 0; i < SHARE; ++i)
    if (rule.normalize) weights[i] = rounds[i] >= 0 ? logs[i] : LOWEST;
    else weights[i] = is_sigmoid ? sigmoid(logits[i]) : probs[i];
  if (rule.normalize) softmax(weights);
  for (int i = 0; i < SHARE; ++i) {
    if (expert_at(i) < experts) all_probs[row + expert_at(i)] = probs[i];
    if (const i64 at = token * rule.k + rounds[i]; rounds[i] >= 0) {
      ids[at] = expert_at(i), kept[at] = chosen[at] = is_real;
      all_weights[at] = is_real ? weights[i] * Real(rule.scale) : 0;
    }
  }
  if (lane() == 0) real[token] = is_real;
}

// The cotangents, the logits and the mask may be null.
extern "C" __global__ void logits_gradient(i64 tokens, i64 experts, Rule rule,
                                           const Real* d_logits, const Real* d_probs,
                                           const Real* d_weights, const Real* logits,
                                           const Real* probs, const Real* weights, const i64* ids,
                                           const bool* mask, T* out) {
  await_previous_kernel();
  const i64 token = thread_index() / 32, row = token * experts, first = token * rule.k;
  if (token >= tokens) return;
  const int k = d_weights ? rule.k : 0;
  d_weights += first, weights += first, ids += first, probs += row;
  Real pull = 0, push = 0;
  for (int i = lane(); i < k; i += 32) pull += d_weights[i] * weights[i];
  for (int e = lane(); d_probs && e < experts; e += 32) push += d_probs[row + e] * probs[e];
  pull = warp_sum(pull), push = d_probs ? warp_sum(push) : 0;
  const Real mean = rule.normalize && rule.scale ? pull / Real(rule.scale) : 0;
  Row of_choices = {};
  for (int choice = 0; choice < k; ++choice) {
    const int expert = ids[choice];
    const Real term = weights[choice] * (d_weights[choice] - mean);
    for (int i = 0; i < SHARE; ++i)
      if (expert == expert_at(i)) of_choices[i] += term;
  }
#pragma unroll
  for (int i = 0; i < SHARE; ++i) {
    const int expert = expert_at(i);
    if (expert >= experts) break;
    Real g = of_choices[i];
    if (!rule.normalize && rule.score != SIGMOID && k) g -= pull * probs[expert];
    if (d_probs) g += probs[expert] * (d_probs[row + expert] - push);
    if (logits) g *= sigmoid(-logits[row + expert]);
    if (d_logits) g += d_logits[row + expert];
    out[row + expert] = T(!mask || mask[token] ? g : 0);
  }
}
