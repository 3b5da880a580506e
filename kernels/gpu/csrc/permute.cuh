// Moving values between tokens and rows. VALUE is their type, and PACK how many move in one access.
// Every output has one writer, so there are no atomics, and every index is checked before use.
// No pointer is __restrict__: its loads could then take the read-only path, which PTX allows only
// for memory that stays constant from the kernel's start, and the previous kernel may still write.
#pragma once
#include "common.cuh"

using T = VALUE;

using Piece = Pack<T, PACK>;

constexpr int IN_FLIGHT = 4;  // Loads that a thread starts before it uses the first.

struct Plan {
  const int* targets;  // [batches][tokens][choices]
  const int* sources;  // [batches][rows]
  i64 batches, tokens, choices, rows, pieces;

  // The row of an assignment, both numbered across batches; -1 if it was dropped.
  __device__ i64 target(i64 batch, i64 assignment) const {
    const int row = targets[assignment];
    return row >= 0 && row < rows ? batch * rows + row : -1;
  }
};

// A warp to a row.
extern "C" __global__ void gather(Plan at, const Piece* x, const Wide<T>* scale, Piece* rows) {
  await_previous_kernel();
  const i64 row = thread_index() / 32;
  if (row >= at.batches * at.rows) return;
  const i64 assignments = at.tokens * at.choices, source = at.sources[row];
  const bool live = source >= 0 && source < assignments;
  const i64 assignment = row / at.rows * assignments + source;
  const i64 token = live ? assignment / at.choices : 0;
  const Wide<T> factor = live && scale ? scale[assignment] : 1;
  for (i64 first = threadIdx.x % 32; first < at.pieces; first += 32 * IN_FLIGHT) {
    Piece pieces[IN_FLIGHT] = {};
#pragma unroll
    for (int n = 0; n < IN_FLIGHT; ++n)
      if (live && first + 32 * n < at.pieces) pieces[n] = x[token * at.pieces + first + 32 * n];
#pragma unroll
    for (int n = 0; n < IN_FLIGHT; ++n) {
      if (first + 32 * n >= at.pieces) break;
      if (scale)
        for (int j = 0; j < PACK; ++j) pieces[n].at[j] = T(factor * pieces[n].at[j]);
      rows[row * at.pieces + first + 32 * n] = pieces[n];
    }
  }
}

// A thread to a piece of a token.
extern "C" __global__ void combine(Plan at, const Piece* rows, const Wide<T>* scale, Piece* y) {
  await_previous_kernel();
  const i64 index = thread_index(), token = index / at.pieces, i = index - token * at.pieces;
  if (token >= at.batches * at.tokens) return;
  const i64 batch = at.batches > 1 ? token / at.tokens : 0;
  Wide<T> sum[PACK] = {};
  for (int first = 0; first < at.choices; first += IN_FLIGHT) {
    Piece pieces[IN_FLIGHT] = {};
    Wide<T> factors[IN_FLIGHT] = {};
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; ++k) {
      const i64 assignment = token * at.choices + first + k;
      const i64 row = first + k < at.choices ? at.target(batch, assignment) : -1;
      if (row < 0) continue;
      pieces[k] = rows[row * at.pieces + i];
      factors[k] = scale ? scale[assignment] : 1;
    }
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; ++k)
      for (int j = 0; j < PACK; ++j) sum[j] += factors[k] * pieces[k].at[j];
  }
  Piece piece;
  for (int j = 0; j < PACK; ++j) piece.at[j] = T(sum[j]);
  y[index] = piece;
}

// A warp to an assignment.
extern "C" __global__ void row_dot(Plan at, const Piece* x, const Piece* rows, Wide<T>* dots) {
  await_previous_kernel();
  const i64 assignment = thread_index() / 32;
  if (assignment >= at.batches * at.tokens * at.choices) return;
  const i64 token = assignment / at.choices, row = at.target(token / at.tokens, assignment);
  Wide<T> sum = 0;
  for (i64 i = threadIdx.x % 32; row >= 0 && i < at.pieces; i += 32) {
    const Piece a = x[token * at.pieces + i], b = rows[row * at.pieces + i];
    for (int j = 0; j < PACK; ++j) sum += Wide<T>(a.at[j]) * b.at[j];
  }
  for (int distance = 16; distance > 0; distance /= 2)
    sum += __shfl_xor_sync(ALL_LANES, sum, distance);
  if (threadIdx.x % 32 == 0) dots[assignment] = sum;
}

// A block to LANES pieces of an expert's sum, which runs over `sharers` batches. Each piece has WAYS
// threads, which divide first those batches and then their rows.
extern "C" __global__ void __launch_bounds__(512)
    expert_sums(Plan at, const int* offsets, i64 experts, i64 sharers, const Piece* x,
                const Wide<T>* scale, Piece* sums) {
  await_previous_kernel();
  constexpr int LANES = 8, WAYS = 64;
  __shared__ Wide<T> parts[WAYS][LANES][PACK];
  const u32 chunks = (at.pieces + LANES - 1) / LANES;
  const int lane = threadIdx.x % LANES, way = threadIdx.x / LANES;
  const i64 group = blockIdx.x / chunks, i = blockIdx.x % chunks * LANES + lane;
  int row_ways = WAYS;
  while (row_ways > 1 && WAYS / row_ways * 2 <= sharers) row_ways /= 2;

  Wide<T> sum[PACK] = {};
  for (i64 sharer = way / row_ways; sharer < sharers && i < at.pieces; sharer += WAYS / row_ways) {
    const i64 batch = group / experts * sharers + sharer;
    const int* span = offsets + batch * (experts + 1) + group % experts;
#pragma unroll 4
    for (int row = span[0] + way % row_ways, end = span[1]; row < end; row += row_ways) {
      const u32 source = at.sources[batch * at.rows + row];
      const Piece piece = x[(batch * at.tokens + source / u32(at.choices)) * at.pieces + i];
      const Wide<T> factor = scale[batch * at.tokens * at.choices + source];
      for (int j = 0; j < PACK; ++j) sum[j] += factor * piece.at[j];
    }
  }
  for (int step = WAYS / 2; step > 0; step /= 2) {
    if (way >= step && way < 2 * step)
      for (int j = 0; j < PACK; ++j) parts[way][lane][j] = sum[j];
    __syncthreads();
    if (way < step)
      for (int j = 0; j < PACK; ++j) sum[j] += parts[way + step][lane][j];
  }
  if (way > 0 || i >= at.pieces) return;
  Piece piece;
  for (int j = 0; j < PACK; ++j) piece.at[j] = T(sum[j]);
  sums[group * at.pieces + i] = piece;
}

// A thread to an assignment. shares is [count][batches][rows].
extern "C" __global__ void sum_shares(Plan at, const Wide<T>* shares, i64 count, Wide<T>* sums) {
  await_previous_kernel();
  const i64 assignment = thread_index(), assignments = at.tokens * at.choices;
  if (assignment >= at.batches * assignments) return;
  const i64 row = at.target(assignment / assignments, assignment);
  Wide<T> sum = 0;
  for (i64 i = 0; row >= 0 && i < count; ++i) sum += shares[i * at.batches * at.rows + row];
  sums[assignment] = sum;
}

// A warp to a row. Rows past the last group become zero.
extern "C" __global__ void fill_spare(const int* offsets, Piece* out, i64 batches, i64 groups,
                                      i64 rows, i64 pieces) {
  await_previous_kernel();
  const i64 row = thread_index() / 32;
  if (row >= batches * rows) return;
  if (row % rows < offsets[row / rows * (groups + 1) + groups]) return;
  for (i64 i = threadIdx.x % 32; i < pieces; i += 32) out[row * pieces + i] = Piece{};
}
