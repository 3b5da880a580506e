// The product along rows for groups that have only a few, as in decoding. It takes as long as
// reading the weights, so its tiles are small enough for every multiprocessor to read some.
#pragma once
#include "epilogues.cuh"
#include "schedule.cuh"
#include "strip.cuh"

struct Thin {
  const uint4* rows;
  const int* sources;  // With the next two, for GATHER.
  i64 tokens, choices;
  const uint4* weights;
  i64 stack_stride, expert_stride, row_stride;  // In packs.
  i64 slots, across, split;                     // A batch has `slots` times `across` blocks.
};

struct Strip {
  int expert, start, end;
};

// Slots outnumber strips, so that finding one takes no running sum. An expert has a slot for each
// row or, if that makes fewer in all, one for each STRIP rows and one to spare.
__device__ Strip strip_in(const Problem& problem, const Thin& thin, int batch, int slot) {
  const int experts = problem.experts, *offsets = problem.offsets + batch * (experts + 1);
  const auto first_slot = [&](int expert) {
    return thin.slots == problem.rows ? offsets[expert] : offsets[expert] / STRIP + expert;
  };
  int expert = 0;
#pragma unroll 4
  for (int other = 1 + threadIdx.x % 32; other < experts; other += 32)
    expert += first_slot(other) <= slot;
  expert = __reduce_add_sync(ALL_LANES, expert);
  const int2 span = problem.span(batch, expert);
  return {expert, span.x + STRIP * max(0, slot - first_slot(expert)), span.y};
}

__device__ const uint4* row_at(const Problem& problem, const Thin& thin, int batch, int row) {
  if (GATHER) {
    const u32 token = u32(thin.sources[row]) / u32(thin.choices);
    row = batch * thin.tokens + (token < thin.tokens ? token : 0);
  }
  return thin.rows + row * (problem.depth / 8);
}

extern "C" __global__ void __launch_bounds__(32 * STRIP_WARPS, STRIP_BLOCKS)
    thin_product(const Problem problem, const Thin thin, const EPILOGUE epilogue) {
  await_previous_kernel();
  constexpr u32 PARTS = EPILOGUE::PARTS;
  __shared__ StripSums sums;
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, split = thin.split;
  const u32 slot = blockIdx.x / u32(thin.across), batch = slot / u32(thin.slots);
  const u32 stack = batch / u32(problem.sharers) % u32(problem.stacks), width = problem.width / 8;
  const u32 tile = (blockIdx.x % u32(thin.across) * STRIP_WARPS + warp) / split;
  // A tile's halves are two packs of columns, or the two parts of one.
  const auto column = [&](u32 half) { return PARTS == 2 ? tile : 2 * tile + half; };
  const auto weight_row = [&](u32 half) {
    const u32 row = (half % PARTS * width + min(column(half), width - 1)) * 8 + lane / 4;
    return thin.weights + stack * thin.stack_stride + row * thin.row_stride;
  };
  const uint4 *upper = weight_row(0), *lower = weight_row(1);
  const Strip strip = strip_in(problem, thin, batch, slot % u32(thin.slots));
  if (strip.start >= strip.end) return;
  const int row = strip.start + lane / 4;
  const i64 matrix = strip.expert * thin.expert_stride;
  sums.multiply(upper + matrix, lower + matrix,
                row < strip.end ? row_at(problem, thin, batch, row) : nullptr, problem.depth / 8,
                split);

  const u32 group = batch * problem.experts + strip.expert;
  const Spot at{strip.start + lane % STRIP, column(lane / STRIP), width, group};
  const bool finishes = warp % split == 0 && lane < 2 * STRIP / PARTS;
  if (!finishes || at.row >= strip.end || at.column >= width) return;
  Values results[PARTS];
  for (u32 part = 0; part < PARTS; ++part) {
    float totals[8];
    sums.add_up(lane % STRIP, lane / STRIP + part, split, totals);
    epilogue.shift(totals, at, part);
    results[part] = Values(totals);
  }
  epilogue.finish(at, results, {});
}
