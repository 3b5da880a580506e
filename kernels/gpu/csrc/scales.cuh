// What a product of fp8 codes is multiplied by. All are powers of two.
#pragma once
#include "drain.cuh"
#include "schedule.cuh"

struct Scales {
  const float* rows;     // One for each row; in a weight gradient, for each of its matrices.
  const float* weights;  // With BY_COLUMN, one for each row of a weight; otherwise, for each group.
};

// A thread's share of them, asked for when a tile starts so that they are there when it ends.
template <int Parts, bool Dealt> struct Descaling {
  float of_rows[2], of_group = 1;
  const float* of_matrix;

  __device__ Descaling(const Scales& scales, const Problem& problem, const Tile& tile, int first) {
    for (int i = 0; i < 2; ++i) {
      const u32 inside = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * i;
      const int row = first + (Dealt ? dealt(inside / 4) * 4 + inside % 4 : inside);
      of_rows[i] = scales.rows[OUTER ? tile.group : min(row, tile.end - 1)];
    }
    if (!BY_COLUMN) of_group = scales.weights[tile.group];
    const int experts = problem.experts, width = problem.width;
    of_matrix = scales.weights + i64(tile.stack * experts + tile.group % experts) * Parts * width;
    if (BY_COLUMN)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(column(threadIdx.x % 32, tile.n, width)));
  }

  __device__ void apply(Sums& sums, int n, int width) const {
    const float factors[] = {of_rows[0] * of_group, of_rows[1] * of_group};
#pragma unroll
    for (int pack = 0; pack < 32; ++pack) {
      const float2 pair = BY_COLUMN ? column(pack, n, width)[threadIdx.x % 4] : float2{1, 1};
      for (int i = 0; i < 4; ++i) sums.at[4 * pack + i] *= factors[i / 2] * (i % 2 ? pair.y : pair.x);
    }
  }

 private:
  // Those of one of the tile's packs of eight columns. With two parts, their boxes alternate.
  __device__ const float2* column(int pack, int n, int width) const {
    const int unit = min(n + pack / 8 / Parts * BOX + pack % 8 * 8, width - 8);
    return (const float2*)(of_matrix + (pack / 8 % Parts * width + unit));
  }
};
