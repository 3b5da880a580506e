// Finishing one tile while the tensor cores work on the next.
//
// A warpgroup rounds its 64 x 256 sums, which frees their registers at once. The left half waits in
// shared memory, and the right half in 32 registers until the left is gone. Between the next tile's
// steps, each warp passes its 16 rows to the epilogue in pieces of 4 rows by 64 columns.
#pragma once
#include "epilogues.cuh"

// Where a warpgroup's results go.
struct Patch {
  int row, end, column, group;
};

// Gathered rows are dealt to the four warps in fours, so that they share a short group's epilogue.
// This takes the number of four rows in the group to their number in the box, and back.
__device__ constexpr u32 dealt(u32 four) { return four % 4 * 4 + four / 4; }

template <class Epilogue, bool Transposed, bool Dealt> struct Drain {
  static constexpr u32 PARTS = Epilogue::PARTS, PIECES = 16 / PARTS;
  static constexpr u32 BURST = Epilogue::BURST, CALLS = PIECES / BURST;

  const Epilogue& epilogue;
  const u32 width;             // In packs.
  unsigned char* const boxes;  // Two of them.
  u32 piece = PIECES;
  Patch patch;
  u32 held[32];
  typename Epilogue::Inputs inputs;
  float row_sums[4];  // This lane's terms, with the current row's first.
  int span, credit;   // A step earns CALLS, and a burst of pieces costs the span.

  // The last tile must be gone.
  __device__ void take(Sums& sums, Patch where) {
    patch = where, piece = 0;
    epilogue.shift(sums, spot(0, 0, 0));
#pragma unroll
    for (int i = 0; i < 32; ++i) held[i] = round_pair(sums.at[2 * i], sums.at[2 * i + 1]);
    stage();
#pragma unroll
    for (int i = 0; i < 32; ++i) held[i] = round_pair(sums.at[64 + 2 * i], sums.at[65 + 2 * i]);
    for (float& sum : row_sums) sum = 0;
    fetch();
  }

  // Once the last tile is gone, its place can keep a part of this one's sums, in bfloat16.
  __device__ void park(const Sums& sums) {
    const auto pair = [&](int i) {
      u32 both;
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(sums.at[i + 1]), "f"(sums.at[i]));
      return both;
    };
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i)
      parked(i) = {pair(8 * i), pair(8 * i + 2), pair(8 * i + 4), pair(8 * i + 6)};
#pragma unroll
    for (int i = 0; i < 32; ++i) held[i] = pair(64 + 2 * i);
  }

  __device__ void add_parked(Sums& sums) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint4 four = parked(i);
      const u32 pairs[] = {four.x, four.y, four.z, four.w};
      for (int j = 0; j < 8; ++j) sums.at[8 * i + j] += bfloat16::from_pair(pairs[j / 2], j % 2);
    }
#pragma unroll
    for (int i = 0; i < 64; ++i) sums.at[64 + i] += bfloat16::from_pair(held[i / 2], i % 2);
  }

  // Spreads the pieces over the next `steps` calls of step. A piece can outlast a step, so the two
  // warpgroups take turns where there is room.
  __device__ void pace(int steps, int side) {
    span = min(steps, int(4 * PIECES));
    credit = side ? max(0, span / 2 - 1) : span - 1;
  }

  __device__ void step() {
#pragma unroll 1
    for (credit += CALLS; credit >= span && piece < PIECES; credit -= span) {
      if (piece == PIECES / 2) stage();
      __builtin_assume(piece % BURST == 0);
      Values results[BURST][PARTS];
#pragma unroll
      for (u32 i = 0; i < BURST; ++i) {
        const u32 pack = pack_in_box(first_row() + (piece | i) % 4 * 4 + lane() / 8, lane() % 8);
        const unsigned char* first = boxes + piece / 4 * PARTS % 2 * BOX_BYTES + pack;
        for (u32 part = 0; part < PARTS; ++part)
          results[i][part] = *(const Values*)(first + part * BOX_BYTES);
      }
#pragma unroll
      for (u32 i = 0; i < BURST; ++i) {
        const Spot at = spot(piece | i);
        if constexpr (Epilogue::SUMS) add_up(at.live ? epilogue.finish(at, results[i], inputs) : 0);
        else if (at.live) epilogue.finish(at, results[i], inputs);
      }
      piece += BURST;
      fetch();
    }
  }

 private:
  __device__ static u32 lane() { return threadIdx.x % 32; }
  __device__ static u32 first_row() { return threadIdx.x % 128 / 32 * 16; }

  // Within this warp's rows of the boxes.
  __device__ uint4& parked(int i) const {
    return ((uint4*)(boxes + i / 4 * BOX_BYTES + first_row() * 128))[i % 4 * 32 + lane()];
  }

  __device__ Spot spot(u32 piece) const { return spot(piece % 4, piece / 4, lane() % 8); }
  // For a warp's `four`th four rows.
  __device__ Spot spot(u32 four, u32 box, u32 pack) const {
    const u32 inside = Dealt ? 16 * four + first_row() / 4 : first_row() + 4 * four;
    const u32 row = patch.row + inside + lane() / 8 + (Transposed ? box * BOX : 0);
    const u32 column = u32(patch.column) / 8 + pack + (Transposed ? 0 : box * 8);
    return {row, column, width, u32(patch.group), row < patch.end && column < width};
  }

  __device__ void fetch() {
    if (const Spot at = spot(piece); piece < PIECES && at.live) epilogue.fetch(at, inputs);
    if (const Spot at = spot(piece + 2); piece + 2 < PIECES && at.live) epilogue.foresee(at);
  }

  __device__ void add_up(float term) {
    term += row_sums[0];
    for (int i = 0; i < 3; ++i) row_sums[i] = row_sums[i + 1];
    row_sums[3] = term;
    if (piece < PIECES - 4) return;
    for (int distance = 1; distance < 8; distance *= 2)
      term += __shfl_xor_sync(ALL_LANES, term, distance);
    const Spot at = spot(piece % 4, 0, 0);
    if (at.live && lane() % 8 == 0) epilogue.keep_sum(at, term);
  }

  // Only a transposed tile passes between warps.
  __device__ static void sync() { Transposed ? sync_warpgroup() : __syncwarp(); }

  __device__ void stage() {
    sync();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 down = first_row() / 8 + lane() / 8 % 2, across = i % 4 * 2 + lane() / 16;
      const u32 pack = Transposed ? pack_in_box(across * 8 + lane() % 8, down)
                                  : pack_in_box(down * 8 + lane() % 8, across);
      store_matrices<Transposed>(shared_address(boxes) + i / 4 * BOX_BYTES + pack, held + 4 * i);
    }
    sync();
  }
};
