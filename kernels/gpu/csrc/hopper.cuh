// Hopper's instructions: barriers, TMA and the warpgroup product. Shared memory is
// named by 32-bit addresses, and every operand in it is made of boxes.
#pragma once
#include "common.cuh"

#ifndef FP8  // Then each 16-bit value of an operand is two codes.
#define FP8 0
#define BY_COLUMN 0
#endif

// A box is 64 rows of 64 16-bit values. Each row's eight 16-byte packs are shuffled by the row's
// number, so that neither a row nor a column of packs meets a bank twice.
constexpr int BOX = 64, BOX_BYTES = BOX * BOX * 2;

__device__ inline u32 pack_in_box(u32 row, u32 pack) { return row * 128 + (pack ^ row % 8) * 16; }

template <class Any> __device__ u32 shared_address(const Any* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// True on one lane of the warp. Unlike a test of its number, the compiler knows that it is one.
__device__ inline bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// Blocks run in pairs, which see each other's shared memory.
__device__ inline u32 pair_rank() { return blockIdx.x % 2; }

__device__ inline u32 in_block(u32 rank, u32 address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

__device__ inline void sync_pair() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

__device__ inline void sync_warpgroup() {
  asm volatile("bar.sync %0, 128;" ::"r"(1 + threadIdx.x / 128) : "memory");
}

struct Barrier {
  u64 state;

  __device__ u32 at() const { return shared_address(this); }
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(at()), "r"(arrivals));
  }
  __device__ void arrive(u32 rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(rank, at()))
                 : "memory");
  }
  __device__ void arrive_expecting(u32 rank, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(
                     in_block(rank, at())), "r"(bytes) : "memory");
  }
  // Arrives once this thread's copy_pack calls have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(at()) : "memory");
  }
  // Returns when the barrier has finished round `round`. Round -1 finished before the start.
  __device__ void wait(u32 round) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(at()), "r"(round % 2) : "memory");
  }
};

// Writes 16 bytes into a block of the pair, and counts them on its barrier.
__device__ inline void send(u32 rank, u32 to, int4 words, Barrier& sent) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1,%2,%3,%4}, [%5];"
      ::"r"(in_block(rank, to)), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w),
      "r"(in_block(rank, sent.at())) : "memory");
}

// A tensor of four axes, as the driver describes it to TMA.
struct alignas(64) TensorMap {
  u64 opaque[16];

#define PUREMOE_LOAD_BOX \
  "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
  // The box whose corner is `at`, innermost axis first. What lies outside the tensor is zero.
  __device__ void load(u32 to, int4 at, Barrier& landed) const {
    asm volatile(PUREMOE_LOAD_BOX " [%0], [%1, {%2,%3,%4,%5}], [%6];" ::"r"(to), "l"(this),
                 "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(landed.at()) : "memory");
  }
  // One read of memory, delivered to both blocks.
  __device__ void load_for_pair(u32 to, int4 at, Barrier& landed) const {
    asm volatile(PUREMOE_LOAD_BOX ".multicast::cluster [%0], [%1, {%2,%3,%4,%5}], [%6], %7;"
                 ::"r"(to), "l"(this), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w),
                 "r"(landed.at()), "h"((unsigned short)3) : "memory");
  }
};

// Copies 16 bytes in the background, or zeros without reading anything.
__device__ inline void copy_pack(u32 to, const void* from, bool live) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(live ? 16 : 0) : "memory");
}

// copy_pack writes through PTX's generic proxy and wgmma reads through its async one. A barrier
// does not order the two.
__device__ inline void show_copies_to_tensor_cores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Four 8 x 8 matrices from the layout of a product's result. Each lane names one row's address.
template <bool Transposed> __device__ void store_matrices(u32 to, const u32* pairs) {
#define PUREMOE_STORE(how)                                                                 \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" how ".shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(to), \
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory")
  if constexpr (Transposed) PUREMOE_STORE(".trans");
  else PUREMOE_STORE("");
}

// A warpgroup's 64 x 256 sums, in the registers of its 128 threads.
struct Sums {
  float at[128];

  // Starts adding the product of one box of `a` and four of `b`. A box's rows run along the sum if
  // it is `Deep`, and its columns otherwise.
  template <bool DeepA, bool DeepB> __device__ void add(u32 a, u32 b, bool from_zero) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int k = 0; k < BOX / 16; ++k)
      add_16<DeepA, DeepB>(describe<DeepA>(a, k), describe<DeepB>(b, k), k > 0 || !from_zero);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  // Waits for all but the latest `Running` calls of add.
  template <int Running> __device__ void wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Running) : "memory");
    if constexpr (Running == 0) {
#pragma unroll
      for (float& sum : at) asm volatile("" : "+f"(sum)::"memory");  // No read may move above.
    }
  }

 private:
  // The address, the strides between boxes and between groups of eight rows, and the shuffle.
  template <bool Deep> __device__ static u64 describe(u32 box, int k) {
    const u32 low = (box & 0x3ffff) / 16 + k * (Deep ? 128 : 2) + (BOX_BYTES / 16 << 16);
    return low | u64(1024 / 16) << 32 | u64(1) << 62;
  }

#if FP8  // No operand of these may be deep.
#define PUREMOE_SHAPE "m64n256k32.f32.e4m3.e4m3"
#define PUREMOE_ORDER ""
#else
#define PUREMOE_SHAPE "m64n256k16.f32." PTX_TYPE "." PTX_TYPE
#define PUREMOE_ORDER ", %131, %132"
#endif
#define PUREMOE_4(i) "+f"(at[i]), "+f"(at[i + 1]), "+f"(at[i + 2]), "+f"(at[i + 3])
#define PUREMOE_16(i) PUREMOE_4(i), PUREMOE_4(i + 4), PUREMOE_4(i + 8), PUREMOE_4(i + 12)
#define PUREMOE_64(i) PUREMOE_16(i), PUREMOE_16(i + 16), PUREMOE_16(i + 32), PUREMOE_16(i + 48)
#define PUREMOE_TEN(n) \
  "%" #n "0,%" #n "1,%" #n "2,%" #n "3,%" #n "4,%" #n "5,%" #n "6,%" #n "7,%" #n "8,%" #n "9,"
  template <bool DeepA, bool DeepB> __device__ void add_16(u64 a, u64 b, bool keep) {
    asm volatile(
        "{ .reg .pred keep; setp.ne.b32 keep, %130, 0;\n"
        "wgmma.mma_async.sync.aligned." PUREMOE_SHAPE " {"
        PUREMOE_TEN() PUREMOE_TEN(1) PUREMOE_TEN(2) PUREMOE_TEN(3) PUREMOE_TEN(4) PUREMOE_TEN(5)
        PUREMOE_TEN(6) PUREMOE_TEN(7) PUREMOE_TEN(8) PUREMOE_TEN(9) PUREMOE_TEN(10) PUREMOE_TEN(11)
        "%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129, keep, 1, 1" PUREMOE_ORDER "; }"
        : PUREMOE_64(0), PUREMOE_64(64)
        : "l"(a), "l"(b), "r"(int(keep)), "n"(int(DeepA)), "n"(int(DeepB)));
  }
};

// Two values rounded to VALUE, in one register.
__device__ inline u32 round_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn." PTX_TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
