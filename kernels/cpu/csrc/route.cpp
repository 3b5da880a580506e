// Routing, a block of tokens at a time, and its backward pass. reference/route.py defines both.
#include <limits>

#include "functions.h"
#include "matrix.h"
#include "team.h"

enum Score : i64 { SOFTMAX, SOFTMAX_AFTER, SIGMOID };

// As route.py lays them out. Tokens are numbered across batches.
struct Route {
  Threads threads;
  Score score;
  i64 k, normalize, groups, keep_groups, group_best;
  double scale;
  i64 batches, tokens, experts;  // The tokens of one batch.
  Dtype dtype;                   // The logits'.
  Stack x, gate;
  const bool* mask;
  void *logits, *probs, *weights;
  i64* choices;
};

struct RouteForward {
  Route of;
  bool *kept, *chosen, *real;
  int32_t *targets, *sources, *offsets;
  const void* bias;
  i64 plans;
};

struct RouteBackward {
  Route of;
  const void *d_logits, *d_probs, *d_weights;
  void* total;  // For the logits' whole gradient.
  Stack d_x;
  i64 adds_to_d_x, kept;
  Gradient d_gate;
};

namespace {

constexpr i64 BLOCK_VALUES = 4096;

template <class Real> struct Desk : Multiplier<Real> {
  std::vector<Real> ranks, picked, totals, best;
  std::vector<i64> order;
};

template <class Real> void sigmoid(Real* to, const Real* logits, i64 count) {
  map(to, logits, logits, count, [](auto x, auto) { return 1 / (1 + exp(-x)); });
}

// Rows of exp(x) or of sigmoid(x), rescaled to sum to 1. The second is exp(min(x, 0)) over
// 1 + exp(-|x|), so both are safe from underflow once each row's largest exponent is taken out.
template <class Real>
void normalized(Real* to, const Real* logits, i64 rows, i64 width, bool is_sigmoid) {
  const Real limit = is_sigmoid ? 0 : std::numeric_limits<Real>::infinity();
  for (i64 at = 0; at < rows * width; at += width) {
    Real most = logits[at];
    for (i64 j = at; j < at + width; ++j) most = std::max(most, logits[j]);
    for (i64 j = at; j < at + width; ++j)
      to[j] = std::min(logits[j], limit) - std::min(most, limit);
  }
  map(to, to, logits, rows * width, [&](auto exponent, auto x) {
    return is_sigmoid ? exp(exponent) / (1 + exp(x < 0 ? x : -x)) : exp(exponent);
  });
  for (i64 at = 0; at < rows * width; at += width) {
    double sum = 0;
    for (i64 j = at; j < at + width; ++j) sum += to[j];
    for (i64 j = at; j < at + width; ++j) to[j] /= Real(sum);
  }
}

// The indices of the k best scores. Ties go to the lowest, and NaN ranks as -inf.
template <class Real> void top_k(i64* indices, Real* best, const Real* scores, i64 count, i64 k) {
  for (i64 j = 0; j < count; ++j) {
    const Real score = std::max(-std::numeric_limits<Real>::infinity(), scores[j]);
    if (j >= k && score <= best[k - 1]) continue;
    i64 place = std::min(j, k - 1);
    for (; place && best[place - 1] < score; --place)
      best[place] = best[place - 1], indices[place] = indices[place - 1];
    best[place] = score, indices[place] = j;
  }
}

// Call `task(desk, tokens, set)` for blocks of tokens that share a gate.
template <class Real, class Task>
void for_each_block(Team<Desk<Real>>& team, const Route& a, Task task) {
  const i64 sets = a.gate.data ? a.gate.shape[1] : 1, count = a.batches / sets * a.tokens;
  const i64 size = std::clamp<i64>(BLOCK_VALUES / a.experts, 96, 384),
            blocks = ceil_div(count, size);
  team.for_each(sets * blocks, [&](Desk<Real>& desk, i64 i) {
    task(desk, Range{i / blocks * count, count}.from(i % blocks * size, size), i / blocks);
  });
}

// Choosing takes about as long as 256 more columns of the gate would.
double work(const Route& a) {
  return double(a.batches) * a.tokens * a.experts * (a.gate.shape[3] + 256);
}

template <class Real> void close_groups(Desk<Real>& desk, const Route& a, Real* ranks) {
  const i64 size = a.experts / a.groups, summed = std::min(a.group_best, size);
  i64* order = desk.order.data();
  for (i64 group = 0; group < a.groups; ++group) {
    top_k(order, desk.best.data(), ranks + group * size, size, summed);
    desk.totals[group] = 0;
    for (i64 i = 0; i < summed; ++i) desk.totals[group] += ranks[group * size + order[i]];
  }
  top_k(order, desk.best.data(), desk.totals.data(), a.groups, a.keep_groups);
  for (i64 group = 0; group < a.groups; ++group)
    if (!std::count(order, order + a.keep_groups, group))
      std::fill_n(ranks + group * size, size, -std::numeric_limits<Real>::infinity());
}

template <class Real>
void choose(Desk<Real>& desk, const RouteForward& call, Range tokens, i64 set) {
  const Route& a = call.of;
  const i64 width = a.experts, count = tokens.size, k = a.k;
  Real* logits = static_cast<Real*>(a.logits) + tokens.start * width;
  Real* probs = static_cast<Real*>(a.probs) + tokens.start * width;
  Real* weights = static_cast<Real*>(a.weights) + tokens.start * k;
  bool* real = call.real + tokens.start;
  desk.ranks.resize(count * width), desk.picked.resize(count * k);
  desk.totals.resize(width), desk.best.resize(width), desk.order.resize(width);

  const Matrix x = a.x().some_rows(tokens);
  if (a.gate.data)
    desk.multiply(matrix(logits, count, width, width), OVERWRITE, x, a.gate(0, set).T());
  for (i64 t = 0; t < count; ++t) {
    if (!a.gate.data) std::memcpy(logits + t * width, x.at(t), width * sizeof(Real));
    real[t] = !a.mask || a.mask[tokens.start + t];
    if (!real[t]) std::fill_n(logits + t * width, width, 0);
  }
  normalized(probs, logits, count, width, a.score == SIGMOID);

  Real* ranks = call.bias || a.groups ? desk.ranks.data() : logits;
  if (ranks != logits && a.score == SIGMOID) sigmoid(ranks, logits, count * width);
  else if (ranks != logits) std::copy_n(a.score == SOFTMAX ? probs : logits, count * width, ranks);
  Real* picked = a.normalize ? desk.picked.data() : weights;
  const Real* scores = a.normalize || a.score == SIGMOID ? logits : probs;
  for (i64 t = 0, token = tokens.start; t < count; ++t, ++token) {
    Real* own = ranks + t * width;
    if (const Real* bias = static_cast<const Real*>(call.bias))
      map(own, own, bias + token / a.tokens * width, width,
          [](auto rank, auto shift) { return rank + shift; });
    if (a.groups) close_groups(desk, a, own);
    i64* choices = a.choices + token * k;
    top_k(choices, desk.best.data(), own, width, k);
    for (i64 i = 0; i < k; ++i) {
      picked[t * k + i] = scores[t * width + choices[i]];
      call.kept[token * k + i] = call.chosen[token * k + i] = real[t];
    }
  }

  if (a.normalize) normalized(weights, picked, count, k, a.score == SIGMOID);
  else if (a.score == SIGMOID) sigmoid(weights, weights, count * k);
  for (i64 t = 0; t < count; ++t)
    for (i64 i = t * k; i < (t + 1) * k; ++i) weights[i] = real[t] ? weights[i] * Real(a.scale) : 0;
}

// A counting sort: by expert, then by choice, then by token.
void plan(const RouteForward& call, i64 batch, std::vector<i64>& next) {
  const Route& a = call.of;
  const i64 count = a.tokens * a.k, *choices = a.choices + batch * count;
  const bool* kept = call.kept + batch * count;
  int32_t *targets = call.targets + batch * count, *sources = call.sources + batch * count;
  int32_t* offsets = call.offsets + batch * (a.experts + 1);
  next.assign(a.experts, 0);
  for (i64 i = 0; i < count; ++i) next[choices[i]] += kept[i];
  offsets[0] = 0;
  for (i64 e = 0; e < a.experts; ++e) offsets[e + 1] = offsets[e] + next[e], next[e] = offsets[e];
  std::fill(sources + offsets[a.experts], sources + count, -1);
  for (i64 choice = 0; choice < a.k; ++choice) {
    for (i64 i = choice; i < count; i += a.k) {
      targets[i] = kept[i] ? next[choices[i]]++ : -1;
      if (kept[i]) sources[targets[i]] = i;
    }
  }
}

template <class Real> void forward(const RouteForward& call) {
  Team<Desk<Real>> team(call.of.threads, work(call.of));
  for_each_block(team, call.of,
                 [&](Desk<Real>& desk, Range tokens, i64 set) { choose(desk, call, tokens, set); });
  if (call.plans)
    team.for_each(call.of.batches,
                  [&](Desk<Real>& desk, i64 batch) { plan(call, batch, desk.order); });
}

template <class Real> void logits_gradient(const RouteBackward& b, i64 token) {
  const Route& a = b.of;
  const i64 width = a.experts;
  const auto row = [&](const void* of, i64 size) {
    return static_cast<const Real*>(of) + token * size;
  };
  Real* g = static_cast<Real*>(b.total) + token * width;
  const Real* probs = row(a.probs, width);
  std::fill_n(g, width, 0);
  if (a.mask && !a.mask[token]) return;
  if (b.d_weights) {
    const Real *weights = row(a.weights, a.k), *d_weights = row(b.d_weights, a.k);
    Real pull = 0;
    for (i64 i = 0; i < a.k; ++i) pull += d_weights[i] * weights[i];
    if (!a.normalize && a.score != SIGMOID)
      for (i64 j = 0; j < width; ++j) g[j] = -pull * probs[j];
    const Real mean = pull / Real(a.scale ? a.scale : 1);
    for (i64 i = 0; i < a.k; ++i)
      g[a.choices[token * a.k + i]] +=
          d_weights[i] * weights[i] - (a.normalize ? weights[i] * mean : 0);
  }
  if (b.d_probs) {
    const Real* d_probs = row(b.d_probs, width);
    double mean = 0;
    for (i64 j = 0; j < width; ++j) mean += d_probs[j] * probs[j];
    for (i64 j = 0; j < width; ++j) g[j] += probs[j] * (d_probs[j] - Real(mean));
  }
  if (a.score == SIGMOID)
    map(g, g, row(a.logits, width), width, [](auto y, auto x) { return y / (1 + exp(x)); });
  if (b.d_logits) map(g, g, row(b.d_logits, width), width, [](auto x, auto y) { return x + y; });
}

template <class Real> void backward(const RouteBackward& b) {
  const Route& a = b.of;
  const i64 tokens = a.batches * a.tokens, dim = a.gate.shape[3];
  const Matrix g = matrix(static_cast<Real*>(b.total), tokens, a.experts, a.experts);
  Team<Desk<Real>> team(a.threads, work(a));
  for_each_block(team, a, [&](Desk<Real>& desk, Range some, i64 set) {
    for (i64 token = some.start; token < some.end(); ++token) logits_gradient<Real>(b, token);
    if (b.d_x.data)
      desk.multiply(b.d_x().some_rows(some), b.adds_to_d_x ? ADD : OVERWRITE, g.some_rows(some),
                    a.gate(0, set));
  });
  if (b.d_gate.need == NOTHING) return;
  const i64 pieces = b.d_gate.need == SQUARES ? 1 : ceil_div(team.size, b.kept);
  team.for_each(b.kept * pieces, [&](Desk<Real>& desk, i64 i) {
    const i64 batch = i / pieces;
    const Range own = Range{0, tokens}.piece(batch, b.kept);
    const Range columns = Range{0, dim}.piece(i % pieces, pieces, PANEL<Real>);
    desk.fill(b.d_gate, batch, {0, a.experts}, columns, g.some_rows(own), a.x().some_rows(own));
  });
}

}  // namespace

extern "C" bool puremoe_route_forward(const RouteForward& call) {
  return has_memory_for(call.of.dtype == FLOAT64 ? forward<double> : forward<float>, call);
}

extern "C" bool puremoe_route_backward(const RouteBackward& call) {
  return has_memory_for(call.of.dtype == FLOAT64 ? backward<double> : backward<float>, call);
}
