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

// Terms [count][batches][rows], and where each assignment's sum of them goes, unless that is null.
struct Shares {
  const Wide<T>* terms;
  i64 count;
  Wide<T>* sums;
};

// A warp to 32 pieces of a token. Its lanes look up 32 choices at a time, so a token that lists many
// and keeps few costs no more than the few. The first warp also sums the shares,
// which saves a launch.
extern "C" __global__ void combine(Plan at, const Piece* rows, const Wide<T>* scale, Piece* y,
                                   Shares shares) {
  await_previous_kernel();
  const u32 lane = threadIdx.x % 32, spans = max(1, int(at.pieces + 31) / 32);
  const i64 warp = thread_index() / 32, token = warp / spans, i = warp % spans * 32 + lane;
  if (token >= at.batches * at.tokens) return;
  const i64 first_row = at.batches > 1 ? token / at.tokens * at.rows : 0;
  rows += first_row * at.pieces + i;
  Wide<T> sum[PACK] = {};
  for (int choice = lane; choice - lane < at.choices; choice += 32) {
    const i64 assignment = token * at.choices + choice;
    const int row = choice < at.choices ? at.target(0, assignment) : -1;
    const Wide<T> factor = scale && choice < at.choices ? scale[assignment] : 1;
    const bool sums_shares = shares.sums && i < 32 && choice < at.choices;
    Wide<T> share = 0;
    for (i64 n = 0; sums_shares && row >= 0 && n < shares.count; ++n)
      share += shares.terms[n * at.batches * at.rows + first_row + row];
    for (u32 left = __ballot_sync(ALL_LANES, row >= 0); left;) {
      Piece pieces[IN_FLIGHT] = {};
      Wide<T> factors[IN_FLIGHT] = {};
#pragma unroll
      for (int k = 0; k < IN_FLIGHT; ++k, left &= left - 1) {
        const int its_row = __shfl_sync(ALL_LANES, row, __ffs(left) - 1);
        const Wide<T> its_factor = __shfl_sync(ALL_LANES, factor, __ffs(left) - 1);
        if (left && i < at.pieces) pieces[k] = rows[its_row * at.pieces], factors[k] = its_factor;
      }
#pragma unroll
      for (int k = 0; k < IN_FLIGHT; ++k)
        for (int j = 0; j < PACK; ++j) sum[j] += factors[k] * pieces[k].at[j];
    }
    if (sums_shares) shares.sums[assignment] = share;
  }
  Piece piece;
  for (int j = 0; j < PACK; ++j) piece.at[j] = T(sum[j]);
  if (i < at.pieces) y[token * at.pieces + i] = piece;
}

// The same on every lane.
__device__ Wide<T> warp_dot(const Piece* x, const Piece* y, i64 pieces) {
  Wide<T> sum = 0;
#pragma unroll 4
  for (i64 i = threadIdx.x % 32; i < pieces; i += 32) {
    const Piece a = x[i], b = y[i];
    for (int j = 0; j < PACK; ++j) sum += Wide<T>(a.at[j]) * b.at[j];
  }
  return warp_sum(sum);
}

// A warp to an assignment.
extern "C" __global__ void row_dot(Plan at, const Piece* x, const Piece* rows, Wide<T>* dots) {
  await_previous_kernel();
  const i64 assignment = thread_index() / 32;
  if (assignment >= at.batches * at.tokens * at.choices) return;
  const i64 token = assignment / at.choices, row = at.target(token / at.tokens, assignment);
  const auto dot = row < 0 ? 0 : warp_dot(x + token * at.pieces, rows + row * at.pieces, at.pieces);
  if (threadIdx.x % 32 == 0) dots[assignment] = dot;
}

// A warp to an assignment.
extern "C" __global__ void add_bias_dots(Plan at, const int* offsets, i64 experts, const Piece* x,
                                         const Piece* bias, Wide<T>* dots) {
  await_previous_kernel();
  const i64 assignment = thread_index() / 32;
  if (assignment >= at.batches * at.tokens * at.choices) return;
  const i64 token = assignment / at.choices, batch = token / at.tokens;
  const int row = at.target(0, assignment);
  if (row < 0) return;
  int earlier = 0;
  for (int expert = 1 + threadIdx.x % 32; expert < experts; expert += 32)
    earlier += offsets[batch * (experts + 1) + expert] <= row;
  const i64 group = batch * experts + __reduce_add_sync(ALL_LANES, earlier);
  const Wide<T> dot = warp_dot(x + token * at.pieces, bias + group * at.pieces, at.pieces);
  if (threadIdx.x % 32 == 0) dots[assignment] += dot;
}

// A block to LANES pieces of an expert's sum, which runs over `sharers` batches. Each piece has WAYS
// threads, which divide first those batches and then their rows. Neighbouring blocks read the same
// columns, which keeps those in the cache. With no scale, x holds rows and not tokens.
extern "C" __global__ void __launch_bounds__(512)
    expert_sums(Plan at, const int* offsets, i64 experts, i64 sharers, const Piece* x,
                const Wide<T>* scale, Piece* sums) {
  await_previous_kernel();
  constexpr int LANES = 8, WAYS = 64;
  __shared__ Wide<T> parts[WAYS][LANES][PACK];
  const u32 groups = gridDim.x / ((at.pieces + LANES - 1) / LANES);
  const int lane = threadIdx.x % LANES, way = threadIdx.x / LANES;
  const i64 group = blockIdx.x % groups, i = blockIdx.x / groups * LANES + lane;
  int row_ways = WAYS;
  while (row_ways > 1 && WAYS / row_ways * 2 <= sharers) row_ways /= 2;

  Wide<T> sum[PACK] = {};
  for (i64 sharer = way / row_ways; sharer < sharers && i < at.pieces; sharer += WAYS / row_ways) {
    const i64 batch = group / experts * sharers + sharer;
    const int* span = offsets + batch * (experts + 1) + group % experts;
#pragma unroll 4
    for (int row = span[0] + way % row_ways, end = span[1]; row < end; row += row_ways) {
      const u32 source = at.sources[batch * at.rows + row];
      const i64 from = scale ? batch * at.tokens + source / u32(at.choices) : batch * at.rows + row;
      const Piece piece = x[from * at.pieces + i];
      const Wide<T> factor = scale ? scale[batch * at.tokens * at.choices + source] : 1;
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

// A warp to a row. Rows past the last group become zero.
extern "C" __global__ void fill_spare(const int* offsets, Piece* out, i64 batches, i64 groups,
                                      i64 rows, i64 pieces) {
  await_previous_kernel();
  const i64 row = thread_index() / 32;
  if (row >= batches * rows) return;
  if (row % rows < offsets[row / rows * (groups + 1) + groups]) return;
  for (i64 i = threadIdx.x % 32; i < pieces; i += 32) out[row * pieces + i] = Piece{};
}
