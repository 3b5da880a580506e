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
    constexpr u32 AHEAD = 4;
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    float sums[4] = {};
    for (u32 first = warp % split * 4 * AHEAD; first < packs; first += split * 4 * AHEAD) {
      uint4 uppers[AHEAD] = {}, lowers[AHEAD] = {}, rows[AHEAD] = {};
#pragma unroll
      for (u32 i = 0, pack = first + lane % 4; i < AHEAD; ++i, pack += 4)
        if (pack < packs) uppers[i] = read_once(upper + pack), lowers[i] = read_once(lower + pack);
#pragma unroll
      for (u32 i = 0, pack = first + lane % 4; i < AHEAD; ++i, pack += 4)
        if (pack < packs && row) rows[i] = row[pack];
#pragma unroll
      for (u32 i = 0; i < AHEAD; ++i) {  // Both operands' values come in the same, mixed order.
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
  __device__ static uint4 read_once(const uint4* at) {
    uint4 x;
    asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "l"(at));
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
