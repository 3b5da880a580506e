// Cutting a grouped product into tiles of 256 x 256, on the device, since only it knows the groups.
#pragma once
#include "hopper.cuh"

constexpr int TILE = 256, STEP = 64;

__device__ inline int cdiv(int a, int b) { return (u32(a) + b - 1) / b; }

struct Problem {
  const int* offsets;  // [batches][experts + 1]
  i64 batches, experts, rows;
  i64 depth;            // The width of the left operand's rows.
  i64 width;            // The width of the result's rows, or of the right operand's.
  i64 sharers, stacks;  // Batch b uses the weights b / sharers % stacks.
  const int* order;     // [experts], largest first; not read if there is only one
  int* claimed;         // [product]: the tiles that have been taken, after each pair's first
  i64 product;
  struct {
    i64 depth, sharers, stacks;
  } second;  // The same for a second term, whose steps follow the first's.

  __device__ int depth_of(int term) const { return term ? second.depth : depth; }

  // A group's first row and its end, numbered across batches.
  __device__ int2 span(int batch, int expert) const {
    const int* at = offsets + batch * int(experts + 1) + expert;
    return {batch * int(rows) + at[0], batch * int(rows) + max(at[0], at[1])};
  }
};

struct alignas(16) Tile {
  int start, end;  // The rows to read.
  int group, stack;
  int m, n;   // The corner in the result; m only for a weight gradient.
  int steps;  // Zero when no tile is left.
  short opens, closes;  // Whether a sum starts here, and whether it ends here.
};

// The row and column of a grid's index-th tile. Tiles that run together form a patch about as high
// as it is wide, so that they share both operands in L2.
__device__ inline int2 in_bands(int index, int down, int across) {
  const int band = cdiv(down, cdiv(down, 12)), top = index / (band * across) * band;
  const int height = min(band, down - top), inside = index - top * across;
  return {top + inside % height, inside / height};
}

// Rows times their expert's weight. The warp looks at 32 groups at a time, and only ever forward.
template <int Columns> struct RowTiles {
  const Problem& problem;
  int window = -32, passed = 0;  // The first of these groups, and the tiles up to their end.
  int2 span;
  int last = 0;  // The tiles up to the end of this lane's group.

  template <class Publish> __device__ bool visit(int index, Publish publish) {
    const int lane = threadIdx.x % 32, experts = problem.experts;
    const int groups = problem.batches * experts, across = cdiv(problem.width, Columns);
    while (index >= passed) {
      if ((window += 32) >= groups) return false;
      const int group = window + lane;
      span = group < groups ? problem.span(group / experts, group % experts) : int2{};
      last = passed + running_sum(cdiv(span.y - span.x, TILE) * across);
      passed = __shfl_sync(ALL_LANES, last, 31);
    }
    const int owner = __ffs(__ballot_sync(ALL_LANES, index < last)) - 1, group = window + owner;
    const int start = __shfl_sync(ALL_LANES, span.x, owner);
    const int end = __shfl_sync(ALL_LANES, span.y, owner), down = cdiv(end - start, TILE);
    const int first = __shfl_sync(ALL_LANES, last, owner) - down * across;
    const int2 at = in_bands(index - first, down, across);
    const int stack = group / experts / int(problem.sharers) % int(problem.stacks);
    const int steps = cdiv(problem.depth, STEP) + (TERMS - 1) * cdiv(problem.second.depth, STEP);
    publish(Tile{start + at.x * TILE, end, group, stack, 0, at.y * Columns, steps, true, true});
    return true;
  }
};

// The weight gradient. One pair sums all of a tile's rows in order, so the bits repeat: batch after
// batch, over the `sharers` that have the same weights. Long sums start first, to end in time.
struct WeightTiles {
  const Problem& problem;

  template <class Publish> __device__ bool visit(int index, Publish publish) {
    const int down = cdiv(problem.depth, TILE), across = cdiv(problem.width, TILE);
    const int experts = problem.experts, sharers = problem.sharers, stacks = problem.stacks;
    const int matrix = index / (down * across), stack = matrix / experts;
    if (stack >= stacks) return false;
    const int expert = experts > 1 ? problem.order[matrix % experts] : 0;
    const int2 at = in_bands(index % (down * across), down, across);
    for (int i = 0; i < sharers; ++i) {
      const int2 span = problem.span(stack * sharers + i, expert);
      // No rows: a step of zeros. In fp8 a step is a chunk, as chunks.cu lays them out.
      const int steps = TERMS * max(1, cdiv(span.y - span.x, FP8 ? 2 * STEP : STEP));
      const int start = FP8 ? span.x / (2 * STEP) + (stack * sharers + i) * experts + expert : span.x;
      publish(Tile{start, span.y, stack * experts + expert, stack, at.x * TILE, at.y * TILE, steps,
                   i == 0, i == sharers - 1});
    }
    return true;
  }
};
