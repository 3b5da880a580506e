// The twin of packing.unpack. FORMAT is one of the three structs; SCALE and VALUE are the types of
// the scales and of the result.
#include "common.cuh"

// A small float's bits, placed among a float's, are short of its value by a power of two.
struct fp8 {
  using Eight = u64;
  __device__ static float at(Eight codes, int i) {
    const u32 code = codes >> 8 * i;
    const float value = __uint_as_float((code & 128) << 24 | (code & 127) << 20) * 0x1p120f;
    return (code & 127) == 127 ? __uint_as_float(~0u) : value;
  }
};

struct mxfp4 {
  using Eight = u32;
  __device__ static float at(Eight codes, int i) {
    const u32 code = codes >> 4 * i;
    return __uint_as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126f;
  }
};

struct int4s {
  using Eight = u32;
  __device__ static float at(Eight codes, int i) {
    return __uint_as_float(0x4b000000 | (codes >> 4 * i & 15)) - (0x1p23f + 8);
  }
};

struct exponent {
  unsigned char bits;
  __device__ operator float() const {
    return __uint_as_float(bits == 255 ? ~0u : bits == 0 ? 1 << 22 : bits << 23);
  }
};

constexpr int IN_FLIGHT = 4;

// A thread to a few packs of eight values, of which `run` share a scale.
extern "C" __global__ void __launch_bounds__(256)
    unpack(const FORMAT::Eight* codes, const SCALE* scales, Pack<VALUE, 8>* out, i64 packs, i64 run) {
  await_previous_kernel();
  const u32 first = blockIdx.x * (256 * IN_FLIGHT) + threadIdx.x;
  FORMAT::Eight eights[IN_FLIGHT];
  SCALE factors[IN_FLIGHT];
#pragma unroll
  for (u32 n = 0, i = first; n < IN_FLIGHT; ++n, i += 256)
    if (i < packs) eights[n] = codes[i], factors[n] = scales[i / u32(run)];
#pragma unroll
  for (u32 n = 0, i = first; n < IN_FLIGHT && i < packs; ++n, i += 256) {
    Pack<VALUE, 8> pack;
    for (int j = 0; j < 8; ++j) pack.at[j] = VALUE(Wide<VALUE>(FORMAT::at(eights[n], j)) * Wide<VALUE>(factors[n]));
    out[i] = pack;
  }
}
