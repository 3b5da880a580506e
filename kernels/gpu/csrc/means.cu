// Means over real tokens. Blocks sum chunks of the tokens, and then one block sums a batch's chunks.
#include "common.cuh"

using Real = VALUE;

// A chunk's sums are its tokens, its choices, each counted expert's choices, and then the values:
// a column for each expert or, if none is counted, the squared logsumexp.
struct Sizes {
  i64 tokens, experts, counted, chunks;

  __device__ int width() const { return 2 + counted + (counted ? counted : 1); }
};

__device__ Real logsumexp(const Real* row, int experts) {
  Real top = -__int_as_float(0x7f800000), sum = 0;
  for (int e = lane(); e < experts; e += 32) top = fmax(top, row[e]);
  for (int distance = 16; distance > 0; distance /= 2)
    top = fmax(top, __shfl_xor_sync(ALL_LANES, top, distance));
  top = isinf(top) ? 0 : top;
  for (int e = lane(); e < experts; e += 32) sum += exp(row[e] - top);
  return top + log(warp_sum(sum));
}

// Calls keep(column, the sum of term(row, column) over the rows). A warp's lanes share a row.
template <class Term, class Keep>
__device__ void sum_columns(i64 rows, int columns, Term term, Keep keep) {
  __shared__ Real of_warp[32][32];
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32;
  for (int column = lane(); column - lane() < columns; column += 32) {
    Real sum = 0;
#pragma unroll 4
    for (i64 row = warp; row < rows; row += warps) sum += term(row, min(column, columns - 1));
    of_warp[warp][lane()] = sum;
    __syncthreads();
    if (warp == 0 && column < columns) {
      for (int other = 1; other < warps; ++other) sum += of_warp[other][lane()];
      keep(column, sum);
    }
    __syncthreads();
  }
}

extern "C" __global__ void sum_chunks(Sizes size, const Real* x, const bool* mask,
                                      const i64* experts, const bool* chosen, i64 k, Real* parts) {
  await_previous_kernel();
  extern __shared__ int counts[];
  __shared__ int totals[2];
  const i64 length = (size.tokens + size.chunks - 1) / size.chunks;
  const i64 start = blockIdx.x % size.chunks * length, rows = min(length, size.tokens - start);
  const i64 first = blockIdx.x / size.chunks * size.tokens + start;
  x += first * size.experts, mask += first, parts += i64(blockIdx.x) * size.width();

  for (int e = threadIdx.x; e < size.counted; e += blockDim.x) counts[e] = 0;
  if (threadIdx.x < 2) totals[threadIdx.x] = 0;
  __syncthreads();
  int tokens = 0, choices = 0;
  for (i64 row = threadIdx.x; row < rows; row += blockDim.x) tokens += mask[row];
  for (i64 i = threadIdx.x; i < rows * k; i += blockDim.x)
    if (const i64 e = experts[first * k + i]; chosen[first * k + i] && mask[i / k])
      if (e >= 0 && e < size.counted) atomicAdd(counts + e, 1), ++choices;
  if (tokens) atomicAdd(totals, tokens);
  if (choices) atomicAdd(totals + 1, choices);
  __syncthreads();
  for (int i = threadIdx.x; i < 2 + size.counted; i += blockDim.x)
    parts[i] = i < 2 ? totals[i] : counts[i - 2];

  const auto term = [&](i64 row, int e) -> Real {
    if (!mask[row]) return 0;
    if (size.counted) return x[row * size.experts + e];
    const Real z = logsumexp(x + row * size.experts, size.experts);
    return z * z;
  };
  Real* values = parts + 2 + size.counted;
  sum_columns(rows, size.counted ? size.counted : 1, term, [&](int e, Real s) { values[e] = s; });
}

extern "C" __global__ void __launch_bounds__(1024)
    finish_means(Sizes size, const Real* parts, Real* mean, Real* demand, Real* tokens,
                 Real* choices) {
  await_previous_kernel();
  __shared__ Real totals[2];
  const i64 batch = blockIdx.x, width = size.width(), values = width - 2 - size.counted;
  parts += batch * size.chunks * width;
  sum_columns(size.chunks, 2, [&](i64 row, int i) { return parts[row * width + i]; },
              [&](int i, Real sum) { (i ? choices : tokens)[batch] = totals[i] = sum; });
  sum_columns(size.chunks, width - 2, [&](i64 row, int i) { return parts[row * width + 2 + i]; },
              [&](int i, Real sum) {
                const Real over = fmax(totals[i < size.counted], Real(1));
                if (i < size.counted) demand[batch * size.counted + i] = sum * size.counted / over;
                else mean[batch * values + i - size.counted] = sum / over;
              });
}

// A warp to a token.
extern "C" __global__ void mean_gradient(Sizes size, i64 all_tokens, const Real* x,
                                         const bool* mask, const Real* d_mean, const Real* tokens,
                                         Real* dx) {
  await_previous_kernel();
  const i64 token = thread_index() / 32, batch = token / size.tokens;
  if (token >= all_tokens) return;
  x += token * size.experts, dx += token * size.experts;
  const Real z = size.counted ? 0 : logsumexp(x, size.experts);
  for (int e = lane(); e < size.experts; e += 32) {
    const Real g =
        size.counted ? d_mean[batch * size.experts + e] : 2 * d_mean[batch] * z * exp(x[e] - z);
    dx[e] = mask[token] ? g / tokens[batch] : 0;
  }
}
