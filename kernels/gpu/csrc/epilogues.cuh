// What becomes of a product's results. An epilogue sees them eight at a time, already rounded, and
// may fetch what else it needs one call ahead. Widths and columns count packs of eight values.
#pragma once
#include "activation.cuh"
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

#ifdef FORMULA
// pre = results + bias, and hidden = activate(pre). pre may be null. If a unit's parts lie in two
// halves, the results' boxes come from each in turn.
struct Activate : Biased<ALTERNATES ? 1 : UNIT_PARTS> {
  Values *pre, *hidden;
  Activation activation;

  __device__ void finish(Spot at, const Values* results, Inputs) const {
    for (int part = 0; pre && part < PARTS; ++part) *at.in(pre, part, PARTS) = results[part];
    float x[8] = {};
    for (int i = 0; i < (ALTERNATES ? 4 : 8); ++i) x[i] = activation.of(results, i).value;
    if (ALTERNATES) *at.in((uint2*)hidden) = {round_pair(x[0], x[1]), round_pair(x[2], x[3])};
    else *at.in(hidden) = Values(x);
  }
};

// Everything that depends on the hidden units' cotangent, so that it is never written. The routing
// weight's gradient is its dot with the hidden units, which are recomputed; each column of tiles
// writes its share. d_pre may be pre itself.
struct PullBack : Defaults {
  static constexpr bool SUMS = true;
  struct Inputs {
    Values pre[UNIT_PARTS];
    float scale;
  };
  const float* scales;  // Each row's routing weight.
  const Values* pre;
  Values *d_pre, *scaled_hidden;
  float* shares;
  i64 all_rows;
  Activation activation;

  // One of the packs of pre-activations that belong to a pack of hidden units.
  template <class Any> __device__ static Any* pack_of(Any* pre, Spot at, int pack) {
    return ALTERNATES ? at.in(pre, 0, 2) + (at.column + pack) : at.in(pre, pack, UNIT_PARTS);
  }
  // Two pieces ahead, to L2: a fetch from memory would outlast its step. A whole tile at once would
  // hold up the product's own loads.
  __device__ void foresee(Spot at) const {
    for (int pack = 0; pack < (ALTERNATES ? 1 : UNIT_PARTS); ++pack)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(pack_of(pre, at, pack)));
  }
  __device__ void fetch(Spot at, Inputs& inputs) const {
    for (int pack = 0; pack < UNIT_PARTS; ++pack) inputs.pre[pack] = *pack_of(pre, at, pack);
    inputs.scale = scales[at.row];
  }
  __device__ float finish(Spot at, const Values* d_hidden, const Inputs& inputs) const {
    float pulled[UNIT_PARTS][8], scaled[8], dot = 0;
    for (int i = 0; i < 8; ++i) {
      const Unit unit = activation.of(inputs.pre, i);
      const float g = (*d_hidden)[i] * inputs.scale;
      for (int part = 0; part < UNIT_PARTS; ++part)
        pulled[place(i, part) / 8][place(i, part) % 8] = g * unit.slopes[part];
      scaled[i] = unit.value * inputs.scale, dot += (*d_hidden)[i] * unit.value;
    }
    for (int pack = 0; pack < UNIT_PARTS; ++pack) *pack_of(d_pre, at, pack) = Values(pulled[pack]);
    *at.in(scaled_hidden) = Values(scaled);
    return dot;
  }
  __device__ void keep_sum(Spot at, float dot) const {
    shares[at.column / 32 * all_rows + at.row] = dot;
  }
};
#endif
