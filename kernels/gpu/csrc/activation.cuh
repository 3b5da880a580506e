// An activation's formula (see activations.py), for results that are rounded to 16 bits.
//
//   FORMULA     Statements that go from the `first` and `last` part to a returned Unit.
//   UNIT_PARTS  How many parts there are; and ALTERNATES, whether they are neighbours.
//   CONSTANTS   How many it is given, and at least one.
#pragma once
#include "common.cuh"

#ifdef FORMULA
namespace step {
#define PUREMOE_STEP(name, result) \
  __device__ inline float name(float a, float b = 0, float c = 0) { return result; }

__device__ inline float exp(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.4426950408889634f));
  return x;
}
__device__ inline float div(float a, float b) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
  return a * b;
}
__device__ inline float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
__device__ inline float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
PUREMOE_STEP(add, a + b)
PUREMOE_STEP(sub, a - b)
PUREMOE_STEP(mul, a * b)
PUREMOE_STEP(neg, -a)
PUREMOE_STEP(expm1, expm1f(a))
PUREMOE_STEP(log, logf(a))
PUREMOE_STEP(log1p, log1pf(a))
PUREMOE_STEP(sqrt, sqrtf(a))
PUREMOE_STEP(tanh, tanhf(a))
PUREMOE_STEP(erf, erff(a))
PUREMOE_STEP(sin, sinf(a))
PUREMOE_STEP(cos, cosf(a))
PUREMOE_STEP(floor, floorf(a))
PUREMOE_STEP(pow, powf(a, b))
PUREMOE_STEP(lt, a < b)
PUREMOE_STEP(le, a <= b)
PUREMOE_STEP(eq, a == b)
PUREMOE_STEP(where, a != 0 ? b : c)
}  // namespace step

// Where a part lies among the packs of eight values that belong to eight units.
__device__ constexpr int place(int unit, int part) {
  return ALTERNATES ? 2 * unit + part : 8 * part + unit;
}

struct Unit {
  float value, slopes[UNIT_PARTS];
};

struct Activation {
  struct alignas(8) {
    float value;
  } constants[CONSTANTS];

  template <class Eight> __device__ Unit of(const Eight* packs, int unit) const {
    const int first = place(unit, 0), last = place(unit, UNIT_PARTS - 1);
    return of(packs[first / 8][first % 8], packs[last / 8][last % 8]);
  }
  __device__ Unit of(float first, float last) const { FORMULA }
};
#endif
