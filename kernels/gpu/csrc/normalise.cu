// Dividing each matrix by its norm, from bfloat16 to float16. REAL is the type of eps.
#include "common.cuh"

constexpr int THREADS = 256, WIDTH = 8, BURST = 4;

// Each matrix has `packs` packs, which `chunks` blocks share.
struct Stack {
  const Pack<bfloat16, WIDTH>* values;
  i64 packs, chunks;

  __device__ u32 matrix() const { return blockIdx.x / u32(chunks); }

  template <class Work> __device__ void for_each_pack(Work work) const {
    const i64 start = matrix() * packs, end = start + packs;
    const i64 first = start + blockIdx.x % u32(chunks) * BURST * THREADS + threadIdx.x;
    for (i64 at = first; at < end; at += chunks * BURST * THREADS) {
      Pack<bfloat16, WIDTH> x[BURST];
#pragma unroll
      for (int i = 0; i < BURST; ++i) x[i] = values[min(at + i * THREADS, end - 1)];
#pragma unroll
      for (int i = 0; i < BURST; ++i)
        if (at + i * THREADS < end) work(at + i * THREADS, x[i]);
    }
  }
};

// In double, where no square of a bfloat16 overflows or vanishes.
extern "C" __global__ void __launch_bounds__(THREADS) matrix_squares(Stack stack, double* squares) {
  await_previous_kernel();
  double sum = 0;
  stack.for_each_pack([&](i64, const Pack<bfloat16, WIDTH>& pack) {
    for (const double x : pack.at) sum += x * x;
  });
  __shared__ double warps[THREADS / 32];
  sum = warp_sum(sum);
  if (lane() == 0) warps[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = warp_sum(lane() < THREADS / 32 ? warps[lane()] : 0);
  if (threadIdx.x == 0) squares[blockIdx.x] = sum;
}

// Each eps serves `sharers` matrices. The results are `scale` times too large.
extern "C" __global__ void __launch_bounds__(THREADS)
    normalise(Stack stack, const double* squares, const REAL* eps, i64 sharers, double scale,
              Pack<half, WIDTH>* out) {
  await_previous_kernel();
  double sum = 0;
  for (int i = lane(); i < stack.chunks; i += 32) sum += squares[stack.matrix() * stack.chunks + i];
  const double own = eps[stack.matrix() / u32(sharers)];
  sum = warp_sum(sum) + own * own;
  const float root = sum == 0 ? 1 : sqrt(scale * rsqrt(sum));  // The factor may not fit a float.
  stack.for_each_pack([&](i64 at, const Pack<bfloat16, WIDTH>& pack) {
    Pack<half, WIDTH> result;
    for (int i = 0; i < WIDTH; ++i) result.at[i] = half(pack.at[i] * root * root);
    out[at] = result;
  });
}
