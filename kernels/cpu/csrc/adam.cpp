// The optimizer's step, its backward pass and the gradients' norm. The arithmetic is in adam.cuh.
#include <algorithm>
#include <atomic>
#include <numeric>
#include <type_traits>

#include "lanes.h"
#include "threads.h"

struct Job {
  Work work;
  i64 members, chunk_size;
  Threads threads;
};

struct Dtypes {
  Dtype grad, param, state;
};

struct UpdateCall {
  Job job;
  Recipe recipe;
  Dtypes dtypes;
};

struct PullbackCall {
  UpdateCall of;
  double* partial;
};

struct NormCall {
  Job job;
  double* partial;
  Dtype dtype;
};

// On Intel's AVX-512 the divider is the bottleneck, and the multipliers have time to take roots.
// Elsewhere they have none. The bits are the same; tests set this to run both ways.
extern "C" {
bool puremoe_divider_is_slow = is_intel_avx512();
}

namespace {

// Fewer than this are done sooner than threads start.
constexpr i64 PARALLEL_ELEMENTS = 1 << 18;
constexpr i64 LONGEST_RUN = 16;

template <class Task> void for_each_chunk(const Job& job, Task task) {
  const i64 elements = job.members * job.work.leaves[job.work.count - 1].end;
  const i64 total = job.members * job.work.chunks;

  std::atomic<i64> next = 0;
  // A thread takes a run of chunks, so that what it prefetches is its own. The last runs are short.
  auto drain = [&] {
    while (next < total) {
      const i64 run = std::clamp<i64>((total - next) / (4 * job.threads.count), 1, LONGEST_RUN);
      for (i64 i = next.fetch_add(run), end = std::min(i + run, total); i < end; ++i)
        task(i, locate(job.work, i, job.chunk_size));
    }
  };
  job.threads.run(1 + elements / PARALLEL_ELEMENTS, drain);
}

// Update the elements from `begin` to `end`, `count` at a time.
template <class Real>
INLINE void sweep(const Update<Real> step, const Chunk& chunk, Dtypes dtypes, int begin, int end,
                  int count) {
  using Values = Vector<Real>;
  const char* in[COLUMNS] = {};
  char* out[COLUMNS] = {};
  const Dtype dtype[] = {dtypes.grad, dtypes.param, dtypes.state, dtypes.state, dtypes.state};
  const bool has[] = {true, true, step.has_mu, step.has_nu, step.has_residual};
  for (const Column c : {GRAD, PARAM, MU, NU, RESIDUAL}) {
    if (has[c]) in[c] = chunk.input(c, bytes(dtype[c]));
    if (has[c] && c != GRAD) out[c] = chunk.output(c, bytes(dtype[c]));
  }
  for (i64 i = begin; i < end; i += count) {
    const auto get = [&](Column c) __attribute__((always_inline)) {
      return has[c] ? load<Real>(dtype[c], in[c], i, count) : Values{};
    };
    const auto put = [&](Column c, Values x) __attribute__((always_inline)) {
      if (has[c]) store(dtype[c], out[c], i, count, x);
    };
    Values p = get(PARAM), m = get(MU), v = get(NU), residual = get(RESIDUAL);
    step.apply(get(GRAD), p, m, v, residual,
               [](Real a, Values x, Values y) { return mad(a, x, y); },
               [](Values x) { return root(x); },
               [&](Values x) { return nearest<Real>(dtypes.param, x); });
    put(PARAM, p), put(MU, m), put(NU, v), put(RESIDUAL, residual);
  }
}

// With 16 bits throughout, the long chain through the root and the division keeps the processor
// waiting. So this is Update::apply, operation for operation, cut into two stages, of which the
// second runs a few cache lines behind. Each takes a line from one column at a time, as columns can
// evict each other's lines. It stays out of line to have the registers to itself.
// Returns how many elements it did.
template <Dtype Stored, bool SlowDivider>
__attribute__((noinline)) int sweep_in_stages(const Update<float> step, const Chunk& chunk) {
  constexpr unsigned LAG = 8;
  const char* in[] = {chunk.input(GRAD, 2), chunk.input(PARAM, 2), chunk.input(MU, 2),
                      chunk.input(NU, 2)};
  char* out[] = {nullptr, chunk.output(PARAM, 2), chunk.output(MU, 2), chunk.output(NU, 2)};
  const bool adjusts_gradient = step.grad_scale != 1 || step.l2;
  // To spare a slow divider, half of the roots wait for the second stage and its multipliers.
  const auto deferred = [](int k) { return SlowDivider && k % 2; };
  Floats m[LAG][LINE], roots[LAG][LINE];

  const auto update_moments = [&](size_t line) __attribute__((always_inline)) {
    const size_t at = line * LINE_BYTES, j = line % LAG;
    const auto get = [&](Column c, int k) __attribute__((always_inline)) {
      return from_line<Stored>(in[c] + at, k);
    };
    for (const Column c : {GRAD, MU, NU}) prefetch(in[c] + at);
    Floats g[LINE], v[LINE];
    for (int k = 0; k < LINE; ++k) g[k] = get(GRAD, k);
    if (adjusts_gradient) {
      for (int k = 0; k < LINE; ++k) g[k] *= step.grad_scale;
      if (step.l2)
        for (int k = 0; k < LINE; ++k) g[k] += step.l2 * finite_part(get(PARAM, k));
    }
    for (int k = 0; k < LINE; ++k) v[k] = mad(step.b2, get(NU, k), step.a2 * g[k] * g[k]);
    for (int k = 0; k < LINE; ++k) roots[j][k] = deferred(k) ? v[k] : root(v[k]);
    if constexpr (Stored == FLOAT16)
      for (int k = 0; k < LINE; ++k) v[k] = step.for_float16(v[k]);
    to_line<Stored>(out[NU] + at, v);
    for (int k = 0; k < LINE; ++k) m[j][k] = mad(step.b1, get(MU, k), step.a1 * g[k]);
    to_line<Stored>(out[MU] + at, m[j]);
  };
  const auto update_parameters = [&](size_t line) __attribute__((always_inline)) {
    const size_t at = line * LINE_BYTES, j = line % LAG;
    prefetch(in[PARAM] + at);
    Floats p[LINE], decays[LINE];
    for (int k = 0; k < LINE; ++k) decays[k] = p[k] = from_line<Stored>(in[PARAM] + at, k);
    if (may_be_nonfinite<Stored>(in[PARAM] + at))
      for (int k = 0; k < LINE; ++k) decays[k] = finite_part(p[k]);
    for (int k = 0; k < LINE; ++k) {
      if (deferred(k)) roots[j][k] = root_by_multiplying(roots[j][k]);
      p[k] -= mad(step.rate, m[j][k] / (roots[j][k] + step.eps), step.shrink * decays[k]);
    }
    to_line<Stored>(out[PARAM] + at, p);
  };

  const size_t lines = chunk.size / LINE_VALUES;
  for (size_t line = 0; line < lines + LAG; ++line) {
    if (line >= LAG) update_parameters(line - LAG);
    if (line < lines) update_moments(line);
  }
  return lines * LINE_VALUES;
}

// An Adam step with the usual dtypes gets a loop of its own, with nothing left to test inside it.
// Returns how many elements it did: none unless these are its dtypes.
template <Dtype Values, Dtype State>
int sweep_if_usual(Update<float> step, const Chunk& chunk, Dtypes dtypes) {
  if (dtypes.grad != Values || dtypes.param != Values || dtypes.state != State) return 0;
  if (step.skip || !step.has_mu || !step.has_nu || step.has_residual != (Values != State)) return 0;
  step.skip = false, step.has_mu = step.has_nu = true, step.has_residual = Values != State;
  step.has_float16_state = State == FLOAT16;
  if constexpr (State != FLOAT32) {
    if (step.eps_root) return 0;  // The stages have no time to add it.
    // round_to_high_half trusts a NaN's low half to be zero. A coefficient's might not be.
    if (isnan(step.b1 + step.b2 + step.eps + step.grad_scale + step.l2 + step.rate + step.shrink))
      return 0;
    return puremoe_divider_is_slow ? sweep_in_stages<State, true>(step, chunk)
                                   : sweep_in_stages<State, false>(step, chunk);
  }
  const int whole = chunk.size / LANES * LANES;
  sweep(step, chunk, {Values, Values, State}, 0, whole, LANES);
  return whole;
}

template <class Real> void update(const Recipe& recipe, const Chunk& chunk, Dtypes dtypes) {
  const Update<Real> step(recipe, chunk, dtypes.state == FLOAT16);
  int done = 0;
  if constexpr (std::is_same_v<Real, float>)
    done = sweep_if_usual<FLOAT32, FLOAT32>(step, chunk, dtypes) +
           sweep_if_usual<BFLOAT16, FLOAT32>(step, chunk, dtypes) +
           sweep_if_usual<FLOAT16, FLOAT32>(step, chunk, dtypes) +
           sweep_if_usual<BFLOAT16, BFLOAT16>(step, chunk, dtypes) +
           sweep_if_usual<FLOAT16, FLOAT16>(step, chunk, dtypes);
  const int whole = chunk.size / LANES * LANES;
  sweep(step, chunk, dtypes, done, whole, LANES);
  sweep(step, chunk, dtypes, whole, chunk.size, chunk.size - whole);
}

// Sixteen running sums of each term in every build, so that all add in the same order.
template <class Real>
void pull_back(const UpdateCall& call, const Chunk& chunk, double* partial) {
  using Values = Vector<Real>;
  const auto [grad, param, state] = call.dtypes;
  const Dtype dtype[] = {grad, param, state, state, state};
  const Chunk other = beside(call.job.work, chunk);
  const Pullback<Real> back(call.recipe, chunk);
  double lanes[SUMS][16] = {};
  const auto advance = [&](int i, int count) __attribute__((always_inline)) {
    Values x[COLUMNS] = {}, d[COLUMNS] = {}, terms[SUMS];
    for (const Column c : {GRAD, PARAM, MU, NU, RESIDUAL}) {
      if (!chunk.has(c)) continue;
      x[c] = load<Real>(dtype[c], chunk.input(c, bytes(dtype[c])), i, count);
      if (c != GRAD) d[c] = load<Real>(dtype[c], other.input(c, bytes(dtype[c])), i, count);
    }
    back.apply(x, d, terms, [](Values y) { return root(y); },
               [&](Values y) { return nearest<Real>(dtype[PARAM], y); });
    store(dtype[GRAD], other.output(PARAM, bytes(dtype[GRAD])), i, count, d[GRAD]);
    for (const Column c : {PARAM, MU, NU, RESIDUAL})
      if (chunk.has(c)) store(dtype[c], chunk.output(c, bytes(dtype[c])), i, count, d[c]);
    for (int k = 0; k < SUMS; ++k)
      for (int lane = 0; lane < count; ++lane) lanes[k][i % 16 + lane] += terms[k][lane];
  };
  const int whole = chunk.size / LANES * LANES;
  for (int i = 0; i < whole; i += LANES) advance(i, LANES);
  if (whole < chunk.size) advance(whole, chunk.size - whole);
  double sums[SUMS];
  for (int k = 0; k < SUMS; ++k) sums[k] = std::accumulate(lanes[k], lanes[k] + 16, 0.0);
  for (int place = 0; place < HYPERS + call.recipe.width; ++place)
    partial[place] = sum_at(sums, chunk, place);
}

// Thirty-two running sums in every build, so that all add in the same order.
template <Dtype Stored> double sum_squares(const Chunk& chunk) {
  constexpr int RUNS = 32;
  const char* grad = chunk.input(GRAD, bytes(Stored));
  double sums[RUNS] = {};
  const auto add = [&](int i, int count) __attribute__((always_inline)) {
    using Real = std::conditional_t<Stored == FLOAT64, double, float>;
    Real values[RUNS];  // Zeroing these first would take longer than all the rest.
    for (int k = 0; k < RUNS; k += LANES) {
      const int present = std::clamp(count - k, 0, LANES);
      write<Real>(values, k, LANES, load<Real>(Stored, grad, i + k, present));
    }
    for (int k = 0; k < RUNS; ++k) sums[k] += double(values[k]) * values[k];
  };
  const int whole = chunk.size / RUNS * RUNS;
  for (int i = 0; i < whole; i += RUNS) add(i, RUNS);
  add(whole, chunk.size - whole);
  return std::accumulate(sums, sums + RUNS, 0.0);
}

}  // namespace

extern "C" void puremoe_update(const UpdateCall& call) {
  const bool is_double = call.dtypes.param == FLOAT64 || call.dtypes.state == FLOAT64;
  for_each_chunk(call.job, [&](i64, const Chunk& chunk) {
    (is_double ? update<double> : update<float>)(call.recipe, chunk, call.dtypes);
  });
}

extern "C" void puremoe_pull_back(const PullbackCall& call) {
  const bool is_double = call.of.dtypes.param == FLOAT64 || call.of.dtypes.state == FLOAT64;
  for_each_chunk(call.of.job, [&](i64 i, const Chunk& chunk) {
    double* row = call.partial + i * (HYPERS + call.of.recipe.width);
    (is_double ? pull_back<double> : pull_back<float>)(call.of, chunk, row);
  });
}

extern "C" void puremoe_sum_squares(const NormCall& call) {
  constexpr double (*by_dtype[])(const Chunk&) = {sum_squares<FLOAT16>, sum_squares<BFLOAT16>,
                                                  sum_squares<FLOAT32>, sum_squares<FLOAT64>};
  const auto sum = by_dtype[call.dtype];
  for_each_chunk(call.job, [&](i64 i, const Chunk& chunk) { call.partial[i] = sum(chunk); });
}
