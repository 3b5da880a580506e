// Stacks of float16 products on Hopper, where an operand or the result may be symmetric:
//
//   out = alpha * left @ right.T + beta * left + diagonal * identity
//
// Of a symmetric matrix, only the squares of 128 x 128 on and above the diagonal are computed and
// stored. The tensor cores read the others from their mirror images.
//
// A pair of blocks works on a tile of 256 x 256, and reads the right operand from memory once. Each
// block has two warpgroups that multiply, 64 rows apiece, and a thread that drives TMA.
#define PTX_TYPE "f16"
#include "hopper.cuh"

constexpr int STAGES = 4, BOXES = 4, TILE = BOXES * BOX, SQUARE = TILE / 2;

enum Layout : i64 { PLAIN, TRANSPOSED, TRIANGLE };

// Whether the box at this row and depth of an operand is stored transposed.
__device__ bool is_deep(Layout layout, int row, int depth) {
  return layout == TRANSPOSED || (layout == TRIANGLE && depth / SQUARE < row / SQUARE);
}

struct Tile {
  int matrix, row, column;

  // Each block has a warpgroup in both halves, so both gain where the lower one has less to do.
  __device__ int first_row(int side) const { return row + side * SQUARE + pair_rank() * BOX; }
};

struct Product {
  i64 matrices, height, width, depth;  // The last three count tiles.
  Layout left, right, out;
  i64 gives_bfloat16;
  double alpha, beta, diagonal;

  // Other products have only their first term.
  __device__ bool adds() const { return left == TRIANGLE && out == TRIANGLE; }

  template <class Work> __device__ void for_each_tile(Work work) const {
    const u32 down = height, across = width;
    const u32 tiles = out == TRIANGLE ? down * (down + 1) / 2 : down * across;
    for (u32 index = blockIdx.x / 2; index < u32(matrices) * tiles; index += gridDim.x / 2) {
      // Each matrix starts at another tile, or some pairs would get all the quick ones.
      const u32 matrix = index / tiles;
      u32 row = (index + matrix) % tiles, column = 0;
      if (out == TRIANGLE) while (row > column) row -= ++column;
      else if (down <= across) column = row / down, row %= down;  // Neighbours share the long side.
      else column = row % across, row /= across;
      work(Tile{int(matrix), int(row * TILE), int(column * TILE)});
    }
  }
};

struct Shared {
  struct {
    unsigned char left[2][BOX_BYTES], right[BOXES][BOX_BYTES];
  } stages[STAGES];
  unsigned char results[2][2][BOX_BYTES];
  Barrier full[STAGES], empty[STAGES];
};

static_assert(sizeof(Shared) <= 225 << 10, "symmetric.py asks for no more");
static_assert(STAGES == BOXES, "a step's place in a tile's depth names its stage");

__device__ void load_operands(Shared& shared, const Product& product, const TensorMap& left,
                              const TensorMap& right) {
  u32 turn = 0;
  product.for_each_tile([&](const Tile& tile) {
    for (int k = 0; k < int(product.depth) * TILE; k += BOX, ++turn) {
      const auto corner = [&](int row, bool deep) {
        return deep ? int4{row, k, tile.matrix, 0} : int4{k, row, tile.matrix, 0};
      };
      auto& stage = shared.stages[turn % STAGES];
      Barrier& full = shared.full[turn % STAGES];
      shared.empty[turn % STAGES].wait(turn / STAGES - 1);
      full.arrive_expecting(pair_rank(), sizeof(stage));
      for (int i = 0; i < 2; ++i) {
        const int row = tile.first_row(i), box = 2 * pair_rank() + i;
        left.load(shared_address(stage.left[i]), corner(row, is_deep(product.left, row, k)), full);
        // One instruction reads all four boxes, so they lie as the last one does.
        const bool deep = is_deep(product.right, tile.column + SQUARE, k);
        right.load_for_pair(shared_address(stage.right[box]),
                            corner(tile.column + box * BOX, deep), full);
      }
    }
  });
}

// As Sums::add, for only the last two of the four boxes of `b`.
template <bool Deep> __device__ void add_to_right_half(Sums& sums, u32 a, u32 b, bool from_zero) {
  constexpr u64 STRIDES = u64(1) << 62 | u64(1024 / 16) << 32 | BOX_BYTES / 16 << 16;
  float* const at = sums.at;
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int k = 0; k < BOX / 16; ++k) {
    const u32 along = k * (Deep ? 128 : 2);
    const auto describe = [&](u32 box) { return STRIDES | ((box & 0x3ffff) / 16 + along); };
    asm volatile(
        "{ .reg .pred keep; setp.ne.b32 keep, %66, 0;\n"
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
        PUREMOE_TEN() PUREMOE_TEN(1) PUREMOE_TEN(2) PUREMOE_TEN(3) PUREMOE_TEN(4) PUREMOE_TEN(5)
        "%60,%61,%62,%63}, %64, %65, keep, 1, 1, %67, %67; }"
        : PUREMOE_64(64)
        : "l"(describe(a)), "l"(describe(b + 2 * BOX_BYTES)), "r"(int(k > 0 || !from_zero)),
          "n"(int(Deep)));
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// A warpgroup's 64 x 256 values in 16 bits, laid out as its sums are. They are one tile's results
// until those have left, a box at each of the next tile's first steps. Then they are that tile's
// part of `left`, which passes through shared memory anyway.
struct Held {
  u32 pairs[BOXES * 16];
  int4 corner;
  int first_box = BOXES;  // Of the results that are to be stored.

  __device__ void read(int box, u32 from) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      u32* const four = pairs + 16 * box + 4 * i;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
                   : "r"(place(from, i)) : "memory");
    }
  }

  // Boxes go through two buffers in turn.
  __device__ void store(int box, u32 buffers, const TensorMap& out) {
    if (box < first_box) return;
    const u32 buffer = buffers + box % 2 * BOX_BYTES;
#pragma unroll
    for (int i = 0; i < 4; ++i) store_matrices<false>(place(buffer, i), pairs + 16 * box + 4 * i);
    show_copies_to_tensor_cores();  // TMA reads through the same proxy.
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");  // The other buffer is free.
    sync_warpgroup();
    if (threadIdx.x % 128 == 0)
      asm volatile(
          "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1,%2,%3,%4}], [%5];\n"
          "cp.async.bulk.commit_group;" ::"l"(&out), "r"(corner.x + box * BOX), "r"(corner.y),
          "r"(corner.z), "r"(0), "r"(buffer) : "memory");
    __syncwarp();
  }

  template <int FirstBox>
  __device__ void finish(Sums& sums, const Product& product, const Tile& tile, int row) {
    corner = {tile.column, row, tile.matrix, 0}, first_box = FirstBox;
    const float alpha = product.alpha, beta = product.beta, diagonal = product.diagonal;
    for_each_sum<FirstBox>([&](int i) { sums.at[i] *= alpha; });
    if (product.adds())
      for_each_sum<FirstBox>([&](int i) {
        sums.at[i] += beta * half::from_pair(pairs[i / 2], i % 2);
      });
    if (diagonal != 0 && tile.row == tile.column) {
      // This lane's first value lies so far to the left of the diagonal.
      const int gap = row + first_row() + lane() / 4 - tile.column - lane() % 4 * 2;
      for_each_sum<FirstBox>([&](int i) {
        if (gap == (i / 4 - i / 2 % 2) * 8 + i % 2) sums.at[i] += diagonal;
      });
    }
    if (product.gives_bfloat16)
      for_each_sum<FirstBox, 2>([&](int i) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pairs[i / 2])
            : "f"(sums.at[i + 1]), "f"(sums.at[i]));
      });
    else
      for_each_sum<FirstBox, 2>([&](int i) {
        pairs[i / 2] = round_pair(sums.at[i], sums.at[i + 1]);
      });
  }

 private:
  __device__ static int first_row() { return threadIdx.x % 128 / 32 * 16; }

  template <int FirstBox, int Stride = 1, class Work>
  __device__ static void for_each_sum(Work work) {
#pragma unroll
    for (int i = 32 * FirstBox; i < 32 * BOXES; i += Stride) work(i);
  }

  // The row that this lane names, of its warp's `i`th 16 x 16 values in a box.
  __device__ static u32 place(u32 box, int i) {
    return box + pack_in_box(first_row() + lane() % 16, 2 * i + lane() / 16);
  }
};

struct Multiplier {
  Shared& shared;
  const Product& product;
  const TensorMap& out;
  const int side;
  u32 round = 0;
  Held held;

  __device__ void run() {
    product.for_each_tile([&](const Tile& tile) {
      const bool is_low = tile.first_row(side) >= tile.column + SQUARE;
      if (product.out == TRIANGLE && is_low) multiply<2>(tile);
      else multiply<0>(tile);
    });
#pragma unroll
    for (int box = 0; box < BOXES; ++box) store(box);
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  }

 private:
  __device__ void store(int box) { held.store(box, shared_address(shared.results[side]), out); }

  __device__ void release(int stage) {
    if (lane() < 2) shared.empty[stage].arrive(lane());
  }

  // The boxes before `FirstBox` lie below the diagonal.
  template <int FirstBox> __device__ void multiply(const Tile& tile) {
    Sums sums = {};  // Or the compiler would keep the last tile's in their registers.
    const int row = tile.first_row(side);
#pragma unroll 1
    for (int start = 0; start < int(product.depth) * TILE; start += TILE, ++round) {
#pragma unroll
      for (int step = 0; step < BOXES; ++step) {
        const int k = start + step * BOX;
        const u32 a = shared_address(shared.stages[step].left[side]);
        const u32 b = shared_address(shared.stages[step].right);
        const bool deep_a = is_deep(product.left, row, k);
        const bool deep_b = is_deep(product.right, tile.column + SQUARE, k);
        shared.full[step].wait(round);
        if (FirstBox == 0) {
          if (deep_a) deep_b ? sums.add<1, 1>(a, b, k == 0) : sums.add<1, 0>(a, b, k == 0);
          else deep_b ? sums.add<0, 1>(a, b, k == 0) : sums.add<0, 0>(a, b, k == 0);
        } else {  // The factors of a symmetric result lie alike.
          if (deep_a) add_to_right_half<1>(sums, a, b, k == 0);
          else add_to_right_half<0>(sums, a, b, k == 0);
        }
        sums.wait<1>();
        if (k > 0) release((step + STAGES - 1) % STAGES);
        if (start == 0) store(step);
        if (start == tile.column && step >= FirstBox && product.adds()) held.read(step, a);
      }
    }
    sums.wait<0>();
    release(STAGES - 1);
    held.finish<FirstBox>(sums, product, tile, row);
  }
};

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
    symmetric_product(const __grid_constant__ TensorMap left,
                      const __grid_constant__ TensorMap right,
                      const __grid_constant__ TensorMap out,
                      const __grid_constant__ Product product) {
  extern __shared__ __align__(1024) unsigned char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(2 * 8);  // Both blocks' multiplying warps.
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncwarp();
  sync_pair();
  await_previous_kernel();

  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  if (warp >= 4) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Multiplier{shared, product, out, warp / 4 - 1}.run();
    sync_pair();
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == 0 && is_elected()) load_operands(shared, product, left, right);
    __syncwarp();
    sync_pair();  // A block's barriers must outlive the other's arrivals.
  }
}
