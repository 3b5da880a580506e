// What becomes of a product's results. An epilogue sees them eight at a time, already rounded, and
// may fetch what else it needs one call ahead. Widths and columns count packs of eight values.
#pragma once
#include "hopper.cuh"

// Eight values, kept in whole registers: splitting them early would wait for their load.
struct Values {
  uint4 pairs;

  Values() = default;
  __device__ explicit Values(const float (&x)[8])
      : pairs{round_pair(x[0], x[1]), round_pair(x[2], x[3]), round_pair(x[4], x[5]),
              round_pair(x[6], x[7])} {}
  __device__ float operator[](int i) const {
    const u32 pair = i < 2 ? pairs.x : i < 4 ? pairs.y : i < 6 ? pairs.z : pairs.w;
    return VALUE::from_pair(pair, i % 2);
  }
};

// Where a lane's results belong. Eight neighbouring lanes have 64 values of one row.
struct Spot {
  u32 row, column, width, group;
  bool live;

  // In a matrix whose rows have `parts` times the width.
  template <class Any> __device__ Any* in(Any* matrix, u32 part = 0, u32 parts = 1) const {
    return matrix + (u64(row) * (parts * width) + (part * width + column));
  }
};

// The twins of activations.ACTIVATIONS: the value, and the slope.
__device__ inline float2 silu(float x) {
  float odds, sigmoid;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(odds) : "f"(x * -1.4426950408889634f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + odds));
  const float value = x * sigmoid;
  return {value, sigmoid + value * (1 - sigmoid)};
}
__device__ inline float2 gelu(float x) {
  const float cdf = 0.5f + 0.5f * erff(x * 0.7071067811865476f);
  return {x * cdf, cdf + x * __expf(-0.5f * x * x) * 0.3989422804014327f};
}
__device__ inline float2 relu(float x) { return {x < 0 ? 0 : x, float(x > 0)}; }  // Keeps NaN.
__device__ inline float2 relu2(float x) { return {relu(x).x * relu(x).x, 2 * relu(x).x}; }

struct Defaults {
  static constexpr int PARTS = 1;      // How many results make one column.
  static constexpr bool SUMS = false;  // Whether finish returns a term of a sum along the row.
  static constexpr int BURST = 1;      // How many pieces to finish at once, if they need no inputs.
  struct Inputs {};
  // Before rounding: a warpgroup's sums, or eight of one part.
  __device__ void shift(Sums&, Spot) const {}
  __device__ void shift(float (&)[8], Spot, u32) const {}
  __device__ void foresee(Spot) const {}
  __device__ void fetch(Spot, Inputs&) const {}
};

struct Store : Defaults {
  static constexpr int BURST = 4;
  Values* out;

  __device__ void finish(Spot at, const Values* results, Inputs) const { *at.in(out) = *results; }
};

// Adds the group's bias, unless that is null.
template <int Parts> struct Biased : Defaults {
  static constexpr int PARTS = Parts;
  const u32* bias;  // In pairs.

  __device__ void shift(Sums& sums, Spot corner) const {
    if (!bias) return;
    const u32* first = bias + (u64(corner.group) * PARTS * corner.width) * 4 + threadIdx.x % 4;
#pragma unroll
    for (int pack = 0; pack < 32; ++pack) {
      const u32 column = corner.column + pack / 8 / PARTS * 8 + pack % 8, part = pack / 8 % PARTS;
      const u32 pair = first[(part * corner.width + min(column, corner.width - 1)) * 4];
      for (int i = 0; i < 4; ++i) sums.at[4 * pack + i] += VALUE::from_pair(pair, i % 2);
    }
  }
  __device__ void shift(float (&sums)[8], Spot at, u32 part) const {
    if (!bias) return;
    const Values its = *Spot{at.group, at.column, at.width}.in((const Values*)bias, part, PARTS);
    for (int i = 0; i < 8; ++i) sums[i] += its[i];
  }
};

struct StoreBiased : Biased<1> {
  static constexpr int BURST = 4;
  Values* out;

  __device__ void finish(Spot at, const Values* results, Inputs) const { *at.in(out) = *results; }
};

// pre = results + bias, and hidden = activate(pre). pre may be null. With a gate, the results'
// boxes alternate between it and the other half.
template <float2 Activation(float), bool Gated> struct Activate : Biased<Gated ? 2 : 1> {
  static constexpr int PARTS = Gated ? 2 : 1;
  Values *pre, *hidden;

  __device__ void finish(Spot at, const Values* results, Defaults::Inputs) const {
    float x[8];
    for (int part = 0; pre && part < PARTS; ++part) *at.in(pre, part, PARTS) = results[part];
    for (int i = 0; i < 8; ++i)
      x[i] = Activation(results[0][i]).x * (Gated ? results[PARTS - 1][i] : 1);
    *at.in(hidden) = Values(x);
  }
};

// Everything that depends on the hidden units' cotangent, so that it is never written. The routing
// weight's gradient is its dot with the hidden units, which are recomputed; each column of tiles
// writes its share. d_pre may be pre itself.
template <float2 Activation(float), bool Gated> struct PullBack : Defaults {
  static constexpr bool SUMS = true;
  static constexpr int HALVES = Gated ? 2 : 1;
  struct Inputs {
    Values pre[HALVES];
    float scale;
  };
  const float* scales;  // Each row's routing weight.
  const Values* pre;
  Values *d_pre, *scaled_hidden;
  float* shares;
  i64 all_rows;

  // Two pieces ahead, to L2: a fetch from memory would outlast its step. A whole tile at once would
  // hold up the product's own loads.
  __device__ void foresee(Spot at) const {
    for (int half = 0; half < HALVES; ++half)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(at.in(pre, half, HALVES)));
  }
  __device__ void fetch(Spot at, Inputs& inputs) const {
    for (int half = 0; half < HALVES; ++half) inputs.pre[half] = *at.in(pre, half, HALVES);
    inputs.scale = scales[at.row];
  }
  __device__ float finish(Spot at, const Values* d_hidden, const Inputs& inputs) const {
    float d_gate[8], d_up[8], scaled[8], dot = 0;
    for (int i = 0; i < 8; ++i) {
      const float2 f = Activation(inputs.pre[0][i]);
      const float up = Gated ? inputs.pre[HALVES - 1][i] : 1, hidden = f.x * up;
      const float pulled = (*d_hidden)[i] * inputs.scale;
      d_gate[i] = pulled * f.y * up, d_up[i] = pulled * f.x;
      scaled[i] = hidden * inputs.scale, dot += (*d_hidden)[i] * hidden;
    }
    *at.in(d_pre, 0, HALVES) = Values(d_gate);
    if (Gated) *at.in(d_pre, 1, HALVES) = Values(d_up);
    *at.in(scaled_hidden) = Values(scaled);
    return dot;
  }
  __device__ void keep_sum(Spot at, float dot) const {
    shares[at.column / 32 * all_rows + at.row] = dot;
  }
};
