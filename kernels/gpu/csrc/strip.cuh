// Sixteen rows of a weight times a strip of eight rows of values, straight from memory into the
// tensor cores. `split` neighbouring warps share such a tile, and take turns along its sums.
#pragma once
#include "common.cuh"

constexpr int STRIP = 8, STRIP_WARPS = 8;
constexpr int STRIP_BLOCKS = 3;  // On a multiprocessor.

// In shared memory.
struct alignas(16) StripSums {
  float of_warp[STRIP_WARPS][STRIP][16];

  // Lanes 4i to 4i + 3 name the weight's rows i and 8 + i, and the strip's row i or null.
  __device__ void multiply(const uint4* upper, const uint4* lower, const uint4* row, u32 packs,
                           u32 split) {
    constexpr int AHEAD = 4;
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, stride = split * 4 * AHEAD;
    const u32 first = warp % split * 4 * AHEAD + lane % 4;
    const bool has_row = row;
    upper += first, lower += first, row += first;
    float sums[4] = {};
    for (int left = packs - first; left + int(lane % 4) > 0; left -= stride) {
      uint4 uppers[AHEAD], lowers[AHEAD], rows[AHEAD];
#pragma unroll
      for (int i = 0; i < AHEAD; ++i) {
        uppers[i] = read<true>(upper + 4 * i, 4 * i < left);
        lowers[i] = read<true>(lower + 4 * i, 4 * i < left);
        rows[i] = read<false>(row + 4 * i, 4 * i < left && has_row);
      }
      upper += stride, lower += stride, row += stride;
      __syncwarp();  // Or the last loads would wait for the first product.
#pragma unroll
      for (int i = 0; i < AHEAD; ++i) {  // Both operands' values come in the same, mixed order.
        const uint4 a = uppers[i], b = lowers[i];
        add_16(VALUE(), sums, {a.x, b.x, a.y, b.y}, {rows[i].x, rows[i].y});
        add_16(VALUE(), sums, {a.z, b.z, a.w, b.w}, {rows[i].z, rows[i].w});
      }
    }
    for (u32 i = 0; i < 4; ++i) of_warp[warp][lane % 4 * 2 + i % 2][i / 2 * 8 + lane / 4] = sums[i];
    __syncthreads();
  }

  // Eight of a row's 16 results, for the first of a tile's warps.
  __device__ void add_up(u32 row, u32 half, u32 split, float (&totals)[8]) const {
    for (float& total : totals) total = 0;
#pragma unroll 2
    for (u32 warp = threadIdx.x / 32; warp < threadIdx.x / 32 + split; ++warp)
      for (u32 i = 0; i < 8; ++i) totals[i] += of_warp[warp][row][8 * half + i];
  }

 private:
  // Or zeros. What is read only `Once` passes by L1, and asks L2 for its neighbours too.
  template <bool Once> __device__ static uint4 read(const uint4* at, bool live) {
    uint4 x = {};
#define PUREMOE_READ(how)                                                        \
  asm volatile("{ .reg .pred live; setp.ne.b32 live, %5, 0;\n"                   \
               "@live ld.global" how ".v4.u32 {%0,%1,%2,%3}, [%4]; }"            \
               : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w) : "l"(at), "r"(int(live)) : "memory")
    if constexpr (Once) PUREMOE_READ(".L1::no_allocate.L2::256B");
    else PUREMOE_READ("");
    return x;
  }

#define PUREMOE_ADD_16(Value, type)                                                         \
  __device__ static void add_16(Value, float (&sums)[4], uint4 a, uint2 b) {                \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                      \
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                             \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                        \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));                      \
  }
  PUREMOE_ADD_16(half, "f16")
  PUREMOE_ADD_16(bfloat16, "bf16")
};
