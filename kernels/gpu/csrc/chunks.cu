// Rows of fp8 codes, transposed for a weight's gradient and multiplied by a power of two each.
#include "common.cuh"

constexpr int CHUNK = 128;  // Rows.

struct Groups {
  const int* offsets;       // [batches][experts + 1]
  const int* token_of_row;  // Null if the codes are rows already.
  i64 experts, rows;
};

// Four codes times four factors, which come as two pairs of float16.
__device__ u32 times(u32 codes, u32 first, u32 second) {
  asm("{ .reg .b16 low, high; .reg .b32 a, b;\n"
      "mov.b32 {low, high}, %0;\n"
      "cvt.rn.f16x2.e4m3x2 a, low; mul.f16x2 a, a, %1; cvt.rn.satfinite.e4m3x2.f16x2 low, a;\n"
      "cvt.rn.f16x2.e4m3x2 b, high; mul.f16x2 b, b, %2; cvt.rn.satfinite.e4m3x2.f16x2 high, b;\n"
      "mov.b32 %0, {low, high}; }"
      : "+r"(codes) : "r"(first), "r"(second));
  return codes;
}

// chunks is [_][width][CHUNK]. Group g starts at chunk start / CHUNK + g, has at least one, and ends
// with zeros. A thread turns 16 rows by 16 columns in its registers, and `ways` blocks take turns
// along a group. Both operands list a chunk's rows in the same order, which is all that matters.
extern "C" __global__ void __launch_bounds__(128, 4)
    transpose_rows(Groups groups, const uint4* codes, const float* factors, uint4* chunks, i64 packs,
                   i64 ways) {
  await_previous_kernel();
  const u32 across = (packs + 15) / 16, pack = blockIdx.x % across * 16 + threadIdx.x / 8;
  const u32 group = blockIdx.x / across / u32(ways), batch = group / u32(groups.experts);
  const int start = batch * groups.rows + groups.offsets[group + batch];
  const int end = batch * groups.rows + groups.offsets[group + batch + 1];
  if (pack >= packs) return;
  for (int chunk = blockIdx.x / across % u32(ways); chunk == 0 || start + chunk * CHUNK < end; chunk += ways) {
    const int first = start + chunk * CHUNK + threadIdx.x % 8;
    int picked[16];
    Pack<u32, 4> values[16] = {};
    half scales[16];
#pragma unroll
    for (int i = 0, row = first; i < 16; ++i, row += 8) {
      picked[i] = row >= end ? -1 : groups.token_of_row ? groups.token_of_row[row] : row;
      scales[i] = half(row < end ? factors[row] : 0);
    }
#pragma unroll
    for (int i = 0; i < 16; ++i)
      if (picked[i] >= 0) values[i] = ((const Pack<u32, 4>*)codes)[picked[i] * packs + pack];
    uint4* out = chunks + ((start / CHUNK + group + chunk) * packs + pack) * CHUNK + threadIdx.x % 8;
#pragma unroll
    for (int column = 0; column < 16; ++column) {
      u32 words[4];
      for (int i = 0; i < 16; i += 4) {
        const auto two = [&](int i) {
          return __byte_perm(values[i].at[column / 4], values[i + 1].at[column / 4], 0x40 + 0x11 * (column % 4));
        };
        const auto factor = [&](int i) { return scales[i].bits | u32(scales[i + 1].bits) << 16; };
        words[i / 4] = times(__byte_perm(two(i), two(i + 2), 0x5410), factor(i), factor(i + 2));
      }
      out[column * 8] = {words[0], words[1], words[2], words[3]};
    }
  }
}
