// Sketches, as in reference/sketch.py. A thread takes one sum.
#include "common.cuh"

using T = VALUE;
using Real = Wide<T>;

constexpr int THREADS = 128;

// Between -1 and 1, and as good as random.
__device__ inline float weight(u32 index) {
  index = (index ^ index >> 15) * 0x9e3779b1u + 0x7f4a7c15u;
  return int((index ^ index >> 13) * 0x85ebca6bu) * 0x1p-31f;
}

__device__ Real weighted_sum(const T* x, i64 size, i64 length) {
  constexpr int IN_FLIGHT = 16;
  Real sum = 0;
  for (i64 first = thread_index(); first < size; first += IN_FLIGHT * length) {
    T values[IN_FLIGHT] = {};
#pragma unroll
    for (int n = 0; n < IN_FLIGHT; ++n)
      if (first + n * length < size) values[n] = x[first + n * length];
#pragma unroll
    for (int n = 0; n < IN_FLIGHT; ++n)
      if (const Real value = values[n]; isfinite(value))
        sum += (size == length ? 1 : weight(first + n * length)) * value;
  }
  return sum;
}

// Thread 0 gets both sums over the block.
__device__ double2 block_sum(double2 mine) {
  __shared__ double2 all[THREADS];
  for (int step = THREADS / 2; step > 0; step /= 2) {
    if (threadIdx.x >= step && threadIdx.x < 2 * step) all[threadIdx.x] = mine;
    __syncthreads();
    if (threadIdx.x < step) mine.x += all[threadIdx.x + step].x, mine.y += all[threadIdx.x + step].y;
  }
  return mine;
}

extern "C" __global__ void sketch(const T* x, i64 size, Real* sums, i64 length) {
  await_previous_kernel();
  if (thread_index() < length) sums[thread_index()] = weighted_sum(x, size, length);
}

// For each block, the squared distance to the earlier sketch, and that one's squared norm.
extern "C" __global__ void sketch_distance(const T* x, i64 size, const Real* before, i64 length,
                                           double2* squares) {
  await_previous_kernel();
  double old = 0, gap = 0;
  if (thread_index() < length)
    old = before[thread_index()], gap = weighted_sum(x, size, length) - old;
  const double2 sums = block_sum({gap * gap, old * old});
  if (threadIdx.x == 0) squares[blockIdx.x] = sums;
}

extern "C" __global__ void sketch_verdict(const double2* squares, i64 count, double tolerance,
                                          bool* is_near) {
  await_previous_kernel();
  double2 sums = {};
  for (i64 i = threadIdx.x; i < count; i += THREADS) sums.x += squares[i].x, sums.y += squares[i].y;
  sums = block_sum(sums);
  if (threadIdx.x == 0) *is_near = !(sums.x > tolerance * tolerance * sums.y);
}
