// A small gate's product and its two gradients, for 16-bit values in packs of eight. At this size
// cuBLAS saves the GPU a few microseconds, and costs the host far more to call.
#pragma once
#include "strip.cuh"

using Eight = Pack<VALUE, 8>;

constexpr u32 GATE_LOADS = 4;  // In flight together.

struct Gate {
  i64 tokens, experts, packs;
};

extern "C" __global__ void __launch_bounds__(32 * STRIP_WARPS, STRIP_BLOCKS)
    gate_logits(Gate size, const uint4* x, const uint4* gate, float* logits, i64 split) {
  await_previous_kernel();
  __shared__ StripSums sums;
  const u32 tokens = size.tokens, experts = size.experts, packs = size.packs;
  const u32 lane = threadIdx.x % 32, warp = thread_index() / 32, tile = warp / u32(split);
  const u32 across = (experts + 15) / 16, top = tile / across * STRIP, left = tile % across * 16;
  const auto weights = [&](u32 first) { return gate + min(first + lane / 4, experts - 1) * packs; };
  const uint4* row = top + lane / 4 < tokens ? x + (top + lane / 4) * packs : nullptr;
  sums.multiply(weights(left), weights(left + 8), row, packs, split);

  const u32 token = top + lane / 2, first = left + lane % 2 * 8;
  if (warp % u32(split) || lane >= 2 * STRIP || token >= tokens) return;
  float totals[8];
  sums.add_up(lane / 2, lane % 2, split, totals);
  for (u32 i = 0; i < 8; ++i)
    if (first + i < experts) logits[token * experts + first + i] = totals[i];
}

// dx = addend + g @ gate, where addend may be null or dx. A thread to a pack of a token.
extern "C" __global__ void __launch_bounds__(256, 4)
    gate_input_gradient(Gate size, const VALUE* g, const Eight* gate, const Eight* addend,
                        Eight* dx) {
  await_previous_kernel();
  const u32 experts = size.experts, packs = size.packs, index = thread_index();
  if (index / packs >= size.tokens) return;
  g += index / packs * experts, gate += index % packs;
  Eight pack = addend ? addend[index] : Eight{};
  float sums[8] = {};
  for (u32 first = 0; first < experts; first += GATE_LOADS) {
    Eight weights[GATE_LOADS] = {};
    VALUE factors[GATE_LOADS] = {};
#pragma unroll
    for (u32 k = 0, expert = first; k < GATE_LOADS; ++k, ++expert)
      if (expert < experts) weights[k] = gate[expert * packs], factors[k] = g[expert];
#pragma unroll
    for (u32 k = 0; k < GATE_LOADS; ++k)
      for (int i = 0; i < 8; ++i) sums[i] += float(factors[k]) * weights[k].at[i];
  }
  for (int i = 0; i < 8; ++i) pack.at[i] = VALUE(pack.at[i] + sums[i]);
  dx[index] = pack;
}

// d_gate = g.T @ x. A block has four experts by two packs, and its pairs of lanes share the tokens.
extern "C" __global__ void __launch_bounds__(512, 1)
    gate_gradient(Gate size, const VALUE* g, const Eight* x, VALUE* d_gate) {
  await_previous_kernel();
  __shared__ float of_warp[16][4][16];
  const u32 experts = size.experts, packs = size.packs, across = (packs + 1) / 2;
  const u32 top = blockIdx.x / across * 4, left = blockIdx.x % across * 2, side = threadIdx.x % 2;
  float sums[4][8] = {};
  const u32 tokens = size.tokens, pairs = blockDim.x / 2;
  for (u32 first = threadIdx.x / 2; first < tokens; first += GATE_LOADS * pairs) {
    Eight values[GATE_LOADS] = {};
    VALUE factors[GATE_LOADS][4] = {};
#pragma unroll
    for (u32 k = 0, token = first; k < GATE_LOADS; ++k, token += pairs) {
      if (token >= tokens) continue;
      values[k] = x[token * packs + min(left + side, packs - 1)];
      for (u32 e = 0; e < 4; ++e) factors[k][e] = g[token * experts + min(top + e, experts - 1)];
    }
#pragma unroll
    for (u32 k = 0; k < GATE_LOADS; ++k)
      for (u32 e = 0; e < 4; ++e)
        for (int i = 0; i < 8; ++i) sums[e][i] += float(factors[k][e]) * values[k].at[i];
  }
#pragma unroll
  for (u32 i = 0; i < 32; ++i) {
    float sum = sums[i / 8][i % 8];
    for (int distance = 16; distance > 1; distance /= 2)
      sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    if (threadIdx.x % 32 < 2) of_warp[threadIdx.x / 32][i / 8][8 * side + i % 8] = sum;
  }
  __syncthreads();
  for (u32 i = threadIdx.x; i < 64; i += blockDim.x) {
    float sum = 0;
    for (u32 warp = 0; warp < blockDim.x / 32; ++warp) sum += of_warp[warp][i / 16][i % 16];
    const u32 expert = top + i / 16, column = 8 * left + i % 16;
    if (expert < experts && column < 8 * packs) d_gate[expert * 8 * packs + column] = VALUE(sum);
  }
}
