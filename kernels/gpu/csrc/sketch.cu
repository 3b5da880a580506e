// Sketches, as in reference/sketch.py. The tensor is cut into rows as long as the sketch. A block
// takes COLUMNS of them, and each of its warps some of the rows.
#include "common.cuh"

using T = VALUE;
using Real = Wide<T>;

constexpr int PACK = 8, COLUMNS = 32 * PACK, DEPTH = 128;  // A block has COLUMNS threads.
constexpr int WARPS = COLUMNS / 32;

struct Sketch {
  Real* sums;  // One for each thread, then two words for each block, then a counter.

  __device__ Real* squares() const { return sums + i64(gridDim.x) * COLUMNS; }
  __device__ u32* finished() const { return (u32*)(squares() + 2 * gridDim.x); }
};

// Between -1 and 1, and as good as random.
__device__ inline float weight(u32 index) {
  index = (index ^ index >> 15) * 0x9e3779b1u + 0x7f4a7c15u;
  return int((index ^ index >> 13) * 0x85ebca6bu) * 0x1p-31f;
}

// The sketch's entry for this thread.
__device__ Real column_sum(const T* x, i64 size) {
  __shared__ Real parts[WARPS][COLUMNS];
  using Piece = Pack<T, PACK>;
  constexpr int ROWS = DEPTH / WARPS, IN_FLIGHT = 2 * ROWS / sizeof(T);
  const i64 length = i64(gridDim.x) * COLUMNS, stride = WARPS * length;
  const i64 first = threadIdx.x / 32 * length + i64(blockIdx.x) * COLUMNS + threadIdx.x % 32 * PACK;
  const i64 whole = u64(x) % sizeof(Piece) ? 0 : size / PACK * PACK;
  Real sums[PACK] = {};
  const auto add = [&](i64 at, const Piece& piece) {
    const Real factor = size <= length ? 1 : weight(at / PACK);
    for (int j = 0; j < PACK; ++j)
      if (const Real value = piece.at[j]; isfinite(value)) sums[j] += factor * value;
  };
  i64 at = first;
  while (at < whole) {
    Piece pieces[IN_FLIGHT];
#pragma unroll
    for (int n = 0; n < IN_FLIGHT; ++n)
      if (at + n * stride < whole) pieces[n] = *(const Piece*)(x + at + n * stride);
#pragma unroll
    for (int n = 0; n < IN_FLIGHT; ++n)
      if (at < whole) add(at, pieces[n]), at += stride;
  }
  for (; at < size; at += stride) {
    Piece piece = {};
#pragma unroll
    for (int j = 0; j < PACK; ++j)
      if (at + j < size) piece.at[j] = x[at + j];
    add(at, piece);
  }
  for (int j = 0; j < PACK; ++j) parts[threadIdx.x / 32][threadIdx.x % 32 * PACK + j] = sums[j];
  __syncthreads();
  Real sum = 0;
  for (int warp = 0; warp < WARPS; ++warp) sum += parts[warp][threadIdx.x];
  return sum;
}

__device__ inline Real warp_sum(Real x) {
  for (int distance = 16; distance > 0; distance /= 2) x += __shfl_xor_sync(ALL_LANES, x, distance);
  return x;
}

extern "C" __global__ void __launch_bounds__(COLUMNS) sketch(const T* x, i64 size, Sketch out) {
  await_previous_kernel();
  out.sums[thread_index()] = column_sum(x, size);
  if (thread_index() <= 2 * gridDim.x) out.squares()[thread_index()] = 0;
}

// The block that finishes last adds up all blocks' squares.
extern "C" __global__ void __launch_bounds__(COLUMNS)
    compare_with_sketch(const T* x, i64 size, Sketch before, double tolerance) {
  await_previous_kernel();
  __shared__ Real gaps[WARPS], norms[WARPS];
  const int lane = threadIdx.x % 32;
  const Real old = before.sums[thread_index()], change = column_sum(x, size) - old;
  Real gap = warp_sum(change * change), norm = warp_sum(old * old);
  if (lane == 0) gaps[threadIdx.x / 32] = gap, norms[threadIdx.x / 32] = norm;
  __syncthreads();
  if (threadIdx.x >= 32) return;

  gap = warp_sum(lane < WARPS ? gaps[lane] : 0), norm = warp_sum(lane < WARPS ? norms[lane] : 0);
  u32 earlier = 0;
  if (lane == 0) {
    before.squares()[2 * blockIdx.x] = gap, before.squares()[2 * blockIdx.x + 1] = norm;
    __threadfence();
    earlier = atomicInc(before.finished(), gridDim.x - 1);  // The last one leaves it at zero.
    __threadfence();
  }
  if (__shfl_sync(ALL_LANES, earlier, 0) != gridDim.x - 1) return;
  gap = norm = 0;
#pragma unroll 8
  for (u32 block = lane; block < gridDim.x; block += 32)
    gap += __ldcg(before.squares() + 2 * block), norm += __ldcg(before.squares() + 2 * block + 1);
  gap = warp_sum(gap), norm = warp_sum(norm);
  const bool differs = lane == 0 && gap > tolerance * tolerance * norm;
  assert(!differs && "puremoe: remat's second run gave another result than its first. The function "
                     "reads something that has since changed; pass that as an argument");
}
