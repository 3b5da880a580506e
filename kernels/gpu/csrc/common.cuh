// Types that all kernels share. No toolkit header is included, so NVRTC alone is enough.
#pragma once

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned int;

constexpr u32 ALL_LANES = 0xffffffffu;

// The 16-bit types only store: arithmetic converts them to float.
struct half {
  unsigned short bits;
  half() = default;
  __device__ explicit half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  __device__ operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
  __device__ static float from_pair(u32 pair, bool high) {
    half one;
    one.bits = high ? pair >> 16 : pair;
    return one;
  }
};

struct bfloat16 {
  unsigned short bits;
  bfloat16() = default;
  __device__ explicit bfloat16(float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  __device__ operator float() const { return __uint_as_float(u32(bits) << 16); }
  __device__ static float from_pair(u32 pair, bool high) {
    return __uint_as_float(high ? pair & 0xffff0000u : pair << 16);
  }
};

// The type in which to compute with T: float, or double for double.
template <class Stored> struct Widen { using type = float; };
template <> struct Widen<double> { using type = double; };
template <class Stored> using Wide = typename Widen<Stored>::type;

// Values that move in one aligned access.
template <class Stored, int Count> struct alignas(sizeof(Stored) * Count) Pack {
  Stored at[Count];
};

// From Hopper on, a program's kernel starts while the one before it still runs, which hides the
// time that starting takes. So it must call this before it touches memory. By then all earlier
// kernels have finished, and the next may start.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline i64 thread_index() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

__device__ inline int lane() { return threadIdx.x % 32; }

// The same on every lane.
template <class Real> __device__ Real warp_sum(Real x) {
  for (int distance = 16; distance > 0; distance /= 2) x += __shfl_xor_sync(ALL_LANES, x, distance);
  return x;
}

// The sum of x over this lane and those before it.
template <class Integer> __device__ Integer running_sum(Integer x) {
  for (int distance = 1; distance < 32; distance *= 2) {
    const Integer lower = __shfl_up_sync(ALL_LANES, x, distance);
    if (threadIdx.x % 32 >= distance) x += lower;
  }
  return x;
}
