// Grouped products of 16-bit values on Hopper.
//
// A pair of blocks works on a tile of 256 x 256. Each block has two warpgroups that multiply, 64
// rows apiece, and a third that feeds them: one warp claims tiles, one drives TMA, and
// two gather rows. The pair reads the right operand from memory once.
//
//   OUTER    The sum runs over a group's rows, as in a weight gradient; otherwise, along each row.
//   GATHER   The left operand's rows are picked out of the tokens.
//   FLIPPED  The weight is stored transposed: the one that is read, or for OUTER the result.
//   TERMS    One product, or the sum of two.
//   FP8      The operands are codes, with scales.cuh.
//   EPILOGUE From epilogues.cuh.
#include "drain.cuh"
#include "scales.cuh"
#include "schedule.cuh"
#if !OUTER && !FLIPPED && TERMS == 1 && !FP8
#include "thin.cuh"  // In the same module, so that a new token count compiles nothing.
#endif

using Epilogue = EPILOGUE;

constexpr int STAGES = 4;
// Loading runs at most STAGES tiles ahead of multiplying, and claiming one more, so a slot is free
// by the time that its turn comes again.
constexpr int SLOTS = 8;
// A tile is claimed this many steps before it is needed: a pair that is busy should not hoard.
constexpr int NOTICE = 3;
// In fp8 the tensor cores keep about 14 bits of a sum and cut off the rest, so a long one would stop
// growing. After at most this many steps it is set aside, and starts again from zero.
constexpr int LONGEST_RUN = 16;

struct Shared {
  struct {
    unsigned char left[2][BOX_BYTES], right[4][BOX_BYTES];
  } stages[STAGES];
  unsigned char results[2][2 * BOX_BYTES];
  Tile tiles[SLOTS];
  Barrier full[STAGES], empty[STAGES], published[SLOTS], wanted;

  template <class Work> __device__ void for_each_tile(Work work) {
    for (u32 count = 0;; ++count) {
      published[count % SLOTS].wait(count / SLOTS);
      const Tile tile = tiles[count % SLOTS];
      if (tile.steps == 0) return;
      work(tile);
    }
  }
};

static_assert(sizeof(Shared) <= 225 << 10, "hopper.py asks for no more");

// For GATHER. Where `of_row` is null, the values are the rows themselves.
struct Tokens {
  const Values* values;
  const int* of_row;
};

struct Term {
  const TensorMap &left, &right;
  Tokens tokens;
};

__device__ int steps_of(const Problem& problem, const Tile& tile, int term) {
  return OUTER || TERMS == 1 ? u32(tile.steps) / TERMS : cdiv(problem.depth_of(term), STEP);
}

// The first of a warpgroup's 64 rows of the result. A group's last rows go to both blocks' first
// warpgroups, which then have the tensor cores to themselves.
__device__ int first_row(const Tile& tile, int side) {
  return OUTER ? tile.m + (2 * pair_rank() + side) * BOX
               : tile.start + (2 * side + pair_rank()) * BOX;
}

__device__ bool has_rows(const Problem& problem, const Tile& tile, int side) {
  return first_row(tile, side) < (OUTER ? int(problem.depth) : tile.end);
}

// A corner in a map made by hopper.py's _rows, which gives zeros from the row `end` on.
__device__ int4 rows_until(int end, int row, int column) {
  constexpr int LENGTH = 1 << 30;
  return {column, LENGTH - (end - row), end, LENGTH};
}

// A corner in a weight gradient's operand, `k` values along its sum.
__device__ int4 along_group(const Tile& tile, int k, int column) {
  return FP8 ? int4{0, column, tile.start + k / STEP, 0} : rows_until(tile.end, tile.start + k, column);
}

__device__ void claim_tiles(Shared& shared, const Problem& problem) {
  const int lane = threadIdx.x % 32;
  u32 count = 0;
  const auto publish = [&](const Tile& tile) {
    if (lane < 2) {
      Barrier& published = shared.published[count % SLOTS];
      const u32 slot = shared_address(&shared.tiles[count % SLOTS]);
      published.arrive_expecting(lane, sizeof(Tile));
      for (int i = 0; i < 2; ++i) send(lane, slot + 16 * i, ((const int4*)&tile)[i], published);
    }
    if (tile.steps) shared.wanted.wait(count++);
    __syncwarp();
  };
#if OUTER
  WeightTiles tiles{problem};
#else
  RowTiles<TILE / Epilogue::PARTS> tiles{problem};
#endif
  for (int index = blockIdx.x / 2; tiles.visit(index, publish);) {
    if (lane == 0) index = gridDim.x / 2 + atomicAdd(problem.claimed + problem.product, 1);
    index = __shfl_sync(ALL_LANES, index, 0);
  }
  publish(Tile{});
}

__device__ void load_boxes(Shared& shared, const Problem& problem, const Term* terms) {
  u32 turn = 0;
  const auto load_step = [&](const Tile& tile, const Term& term, int expert, int stack, int k) {
    const int sides = GATHER ? 0 : has_rows(problem, tile, 0) + has_rows(problem, tile, 1);
    auto& stage = shared.stages[turn % STAGES];
    Barrier& full = shared.full[turn % STAGES];
    shared.empty[turn % STAGES].wait(turn / STAGES - 1);
    full.arrive_expecting(pair_rank(), (4 + sides) * BOX_BYTES);
    for (int side = 0; side < 2 && side < sides; ++side) {
      const int first = first_row(tile, side);
      const int4 at = OUTER ? along_group(tile, k, first) : rows_until(tile.end, first, k);
      term.left.load(shared_address(stage.left[side]), at, full);
    }
    for (int i = 0; i < 2; ++i) {
      // With two parts, boxes of gate and up alternate.
      const int box = 2 * pair_rank() + i, part = box % Epilogue::PARTS;
      const int n = tile.n + box / Epilogue::PARTS * BOX + part * int(problem.width);
      const int4 at = OUTER     ? along_group(tile, k, n)
                      : FLIPPED ? int4{n, k, expert, stack}
                                : int4{k, n, expert, stack};
      term.right.load_for_pair(shared_address(stage.right[box]), at, full);
    }
  };
  shared.for_each_tile([&](const Tile& tile) {
    const int experts = problem.experts, expert = tile.group % experts;
    const u32 notice = turn + max(0, tile.steps - NOTICE);
#pragma unroll
    for (int term = 0; term < TERMS; ++term) {
      const int sharers = problem.second.sharers, stacks = problem.second.stacks;
      const int stack = term ? tile.group / experts / sharers % stacks : tile.stack;
      for (int step = 0, steps = steps_of(problem, tile, term); step < steps; ++step, ++turn) {
        if (pair_rank() == 0 && turn == notice) shared.wanted.arrive(0);
        load_step(tile, terms[term], expert, stack, step * STEP);
      }
    }
  });
}

// Two warps fill the left operand's boxes, four rows at a time. Beside the tensor cores an
// instruction takes five cycles, so the addresses are few, and ready before their stage is.
__device__ void gather_rows(Shared& shared, const Problem& problem, const Term* terms, int warp) {
  // Along rows, a warp has one box, and its addresses serve several steps. In a weight gradient it
  // has half the rows of both boxes, which the same addresses serve.
  constexpr int BOXES = OUTER ? 2 : 1, COPIES = 16 / BOXES, RUN = OUTER ? 1 : 8;
  const u32 lane = threadIdx.x % 32;
  const u32 corner = (OUTER ? warp * 32 * 128 : warp * BOX_BYTES) + pack_in_box(lane / 8, lane % 8);
  u32 turn = 0;
  const auto gather_term = [&](const Tile& tile, int term) {
    const Tokens tokens = term ? terms[TERMS - 1].tokens : terms[0].tokens;
    const u32 packs = u32(problem.depth_of(term)) / 8;
    const int steps = steps_of(problem, tile, term);
    const bool is_read = tile.start < tile.end && has_rows(problem, tile, OUTER ? 0 : warp);
    // Past the group's end its last row stands in: another group's might be NaN.
    const auto look_up = [&](int first) {
      const int row = min(first + int(lane), tile.end - 1);
      return !is_read ? 0 : TERMS == 1 || tokens.of_row ? tokens.of_row[row] : row;
    };
    const int top = OUTER ? tile.start + warp * 32 : first_row(tile, warp);
    int token[] = {look_up(top), OUTER ? 0 : look_up(top + 32)};
#pragma unroll 1
    for (int first = 0; first < steps; first += RUN) {
      const u32 pack = u32(OUTER ? first_row(tile, 0) : first * STEP) / 8 + lane % 8;
      const char* column = (const char*)(tokens.values + pack);
      asm volatile("" : "+l"(column));  // Or it would be added to each address in parts.
      const Values* from[COPIES];
#pragma unroll
      for (int i = 0; i < COPIES; ++i) {
        const u32 its = __shfl_sync(ALL_LANES, token[i / 8], i % 8 * 4 + lane / 8);
        from[i] = (const Values*)(column + u64(its) * (16 * packs));
      }
      if (OUTER) token[0] = look_up(top + (first + 1) * STEP);
#pragma unroll
      for (int step = 0; step < RUN; ++step, ++turn) {
        if (first + step == steps) break;
        const u32 even = shared_address(shared.stages[turn % STAGES].left) + corner;
        shared.empty[turn % STAGES].wait(turn / STAGES - 1);
#pragma unroll
        for (int i = 0; i < COPIES; ++i) {
          // Results past the group's end are not kept, so a short group skips most of its box.
          if (!OUTER && (i == 0 || i == 4) && top + 4 * i >= tile.end) break;
          const int place = OUTER ? i : dealt(i);
          for (int box = 0; box < BOXES; ++box)
            copy_pack((even ^ place % 2 * 64) + place * 4 * 128 + box * BOX_BYTES,
                      from[i] + (step + box) * 8, is_read && pack + (step + box) * 8 < packs);
        }
        shared.full[turn % STAGES].arrive_after_copies();
      }
    }
  };
  shared.for_each_tile([&](const Tile& tile) {
#pragma unroll 1
    for (int term = 0; term < TERMS; ++term) gather_term(tile, term);
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

__device__ Patch patch_of(const Problem& problem, const Tile& tile, int side) {
  const int first = first_row(tile, side);
  if (!OUTER) return {first, tile.end, tile.n, tile.group};
  const int height = FLIPPED ? problem.width : problem.depth, top = tile.group * height;
  return {top + (FLIPPED ? tile.n : first), top + height, FLIPPED ? first : tile.n, tile.group};
}

__device__ void multiply(Shared& shared, const Problem& problem, const Scales& scales,
                         const Epilogue& epilogue, int side) {
  constexpr bool TRANSPOSES = OUTER && FLIPPED;
  const u32 width = TRANSPOSES ? problem.depth : problem.width;
  Drain<Epilogue, TRANSPOSES, GATHER && !OUTER> drain{epilogue, width / 8, shared.results[side]};
  Sums sums;
  u32 turn = 0;
  const auto release = [&](u32 turn) {
    if (threadIdx.x % 32 < 2) shared.empty[turn % STAGES].arrive(threadIdx.x % 32);
  };
  const auto add_up = [&](int steps, bool from_zero) {
    drain.pace(steps, side);
    for (int step = 0; step < steps; ++step, ++turn) {
      auto& stage = shared.stages[turn % STAGES];
      shared.full[turn % STAGES].wait(turn / STAGES);
      if (GATHER) show_copies_to_tensor_cores();
      sums.add<OUTER && !FP8, (OUTER && !FP8) || FLIPPED>(
          shared_address(stage.left[side]), shared_address(stage.right), from_zero && step == 0);
      sums.wait<1>();
      if (step > 0) release(turn - 1);
      drain.step();
    }
    sums.wait<0>();
    release(turn - 1);
  };
  shared.for_each_tile([&](const Tile& tile) {
    if (!has_rows(problem, tile, side)) {
      drain.pace(tile.steps, side);
      for (int step = 0; step < tile.steps; ++step, ++turn) {
        shared.full[turn % STAGES].wait(turn / STAGES);
        __syncwarp();
        release(turn);
        drain.step();
      }
      return;
    }
    if constexpr (FP8) {
      const Descaling<Epilogue::PARTS, GATHER> descaling(scales, problem, tile, first_row(tile, side));
      const int run = cdiv(tile.steps, cdiv(tile.steps, LONGEST_RUN));
      for (int first = 0; first < tile.steps; first += run) {
        add_up(min(run, tile.steps - first), true);
        if (first > 0 || !tile.opens) drain.add_parked(sums);
        if (first + run < tile.steps || !tile.closes) drain.park(sums);
      }
      if (tile.closes) descaling.apply(sums, tile.n, problem.width);
    } else {
      add_up(tile.steps, tile.opens);
    }
    if (!OUTER || tile.closes) drain.take(sums, patch_of(problem, tile, side));
  });
  drain.pace(1, side);
  drain.step();
}

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
    product(const __grid_constant__ TensorMap left, const __grid_constant__ TensorMap right,
            const Tokens tokens,
#if TERMS == 2
            const __grid_constant__ TensorMap left_2, const __grid_constant__ TensorMap right_2,
            const Tokens tokens_2,
#endif
            const __grid_constant__ Scales scales, const __grid_constant__ Problem problem,
            const __grid_constant__ Epilogue epilogue) {
#if TERMS == 2
  const Term terms[] = {{left, right, tokens}, {left_2, right_2, tokens_2}};
#else
  const Term terms[] = {{left, right, tokens}};
#endif
  extern __shared__ __align__(1024) unsigned char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    for (Barrier& full : shared.full) full.init(GATHER ? 1 + 64 : 1);
    for (Barrier& empty : shared.empty) empty.init(2 * 8);  // Both blocks' multiplying warps.
    for (Barrier& published : shared.published) published.init(1);
    shared.wanted.init(1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  sync_pair();
  await_previous_kernel();

  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    if (GATHER && warp >= 2) gather_rows(shared, problem, terms, warp - 2);
    else if (warp == 1 && is_elected()) load_boxes(shared, problem, terms);
    else if (warp == 0 && pair_rank() == 0) claim_tiles(shared, problem);
    __syncwarp();
    sync_pair();  // A block's barriers must outlive the other's arrivals.
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    multiply(shared, problem, scales, epilogue, warp / 4 - 1);
    sync_pair();
  }
}
