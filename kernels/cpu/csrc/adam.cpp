// The optimizer step and the gradients' norm. The arithmetic is the GPU's, from adam.cuh.
#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <vector>

#include "lanes.h"

struct Job {
  Work work;
  i64 members, chunk_size, threads;
};

struct Dtypes {
  Dtype grad, param, state;
};

struct UpdateCall {
  Job job;
  Recipe recipe;
  Dtypes dtypes;
};

struct NormCall {
  Job job;
  double* partial;
  Dtype dtype;
};

namespace {

// Fewer than this are done sooner than a thread starts.
constexpr i64 ELEMENTS_PER_THREAD = 1 << 18;

// Threads last for one call. A pool, OpenMP's included, would be gone in a forked child, and the
// child would wait for it for ever.
template <class Task> void for_each_chunk(const Job& job, Task task) {
  i64 elements = 0;
  for (i64 i = 0; i < job.work.count; ++i) elements += job.members * job.work.leaves[i].size;
  const i64 threads = std::min(job.threads, elements / ELEMENTS_PER_THREAD);
  const i64 total = job.members * job.work.chunks;

  std::atomic<i64> next = 0;
  const auto drain = [&] {
    for (i64 i; (i = next++) < total;) task(i, locate(job.work, i, job.chunk_size));
  };
  std::vector<std::thread> others;
  try {
    for (i64 i = 1; i < threads; ++i) others.emplace_back(drain);
  } catch (const std::exception&) {
    // The system allows no more threads. Those that did start share the work.
  }
  drain();
  for (std::thread& thread : others) thread.join();
}

// Update the elements from `begin` to `end`, `count` at a time.
template <class Real>
INLINE void sweep(const Step<Real> step, const Chunk& place, Dtypes dtypes, int begin, int end,
                  int count) {
  using Values = Vector<Real>;
  const Leaf leaf = place.leaf;  // A copy, which the compiler knows that no store can change.
  const Chunk chunk = {leaf, place.member, place.start, place.size};
  for (int i = begin; i < end; i += count) {
    const auto get = [&](Column c, Dtype dtype) __attribute__((always_inline)) {
      if (c > PARAM && !chunk.has(c)) return Values{};
      return load<Real>(dtype, leaf.inputs[c], chunk.input_offset(c) + i, count);
    };
    const auto put = [&](Column c, Dtype dtype, Values x) __attribute__((always_inline)) {
      if (chunk.has(c)) store(dtype, leaf.outputs[c - 1], chunk.output_offset() + i, count, x);
    };
    Values p = get(PARAM, dtypes.param), m = get(MU, dtypes.state), v = get(NU, dtypes.state);
    Values residual = get(RESIDUAL, dtypes.state);
    step.apply(get(GRAD, dtypes.grad), p, m, v, residual, [](Values x) { return root(x); },
               [&](Values x) { return nearest<Real>(dtypes.param, x); });
    put(PARAM, dtypes.param, p), put(MU, dtypes.state, m), put(NU, dtypes.state, v);
    put(RESIDUAL, dtypes.state, residual);
  }
}

template <class Real> void update(const Recipe& recipe, const Chunk& chunk, Dtypes dtypes) {
  const Step<Real> step(recipe, chunk);
  const int whole = chunk.size / LANES * LANES;
  // Inlined with constant dtypes, the loop tests none. Rarer combinations share one that does.
  const auto specialised = [&](Dtype values, Dtype state) __attribute__((always_inline)) {
    if (sizeof(Real) > sizeof(float)) return false;
    if (dtypes.grad != values || dtypes.param != values || dtypes.state != state) return false;
    sweep(step, chunk, {values, values, state}, 0, whole, LANES);
    return true;
  };
  if (!(specialised(FLOAT32, FLOAT32) || specialised(BFLOAT16, FLOAT32) ||
        specialised(FLOAT16, FLOAT32) || specialised(BFLOAT16, BFLOAT16) ||
        specialised(FLOAT16, FLOAT16)))
    sweep(step, chunk, dtypes, 0, whole, LANES);
  sweep(step, chunk, dtypes, whole, chunk.size, chunk.size - whole);
}

// Sixteen running sums in every build, so that all add in the same order.
double sum_squares(const Chunk& chunk, Dtype dtype) {
  constexpr int SUMS = 16;
  double sums[SUMS] = {};
  const auto add = [&](int i, int first, int count) __attribute__((always_inline)) {
    const auto g = load<double>(dtype, chunk.leaf.inputs[GRAD], chunk.input_offset(GRAD) + i, count);
    for (int lane = 0; lane < LANES; ++lane) sums[first + lane] += g[lane] * g[lane];
  };
  int i = 0;
  for (; i + SUMS <= chunk.size; i += SUMS)
    for (int first = 0; first < SUMS; first += LANES) add(i + first, first, LANES);
  for (; i < chunk.size; i += LANES) add(i, i % SUMS, std::min(LANES, chunk.size - i));
  double total = 0;
  for (const double sum : sums) total += sum;
  return total;
}

}  // namespace

extern "C" void puremoe_update(const UpdateCall& call) {
  const bool is_double = call.dtypes.param == FLOAT64 || call.dtypes.state == FLOAT64;
  for_each_chunk(call.job, [&](i64, const Chunk& chunk) {
    (is_double ? update<double> : update<float>)(call.recipe, chunk, call.dtypes);
  });
}

extern "C" void puremoe_sum_squares(const NormCall& call) {
  for_each_chunk(call.job, [&](i64 i, const Chunk& chunk) {
    call.partial[i] = sum_squares(chunk, call.dtype);
  });
}
