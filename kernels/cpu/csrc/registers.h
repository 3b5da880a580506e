// Values as wide as a register, of the type `Real` that a kernel computes in: float or double.
#pragma once

#include <type_traits>

#include "lanes.h"

template <class Real> constexpr int WIDTH = sizeof(Floats) / sizeof(Real);
template <class Real, size_t Bytes> struct VectorOfBytes {
  typedef Real type __attribute__((vector_size(Bytes)));
};
template <class Real> using Register = typename VectorOfBytes<Real, sizeof(Floats)>::type;
template <class Real> constexpr Dtype DTYPE = std::is_same_v<Real, float> ? FLOAT32 : FLOAT64;

template <class Real> INLINE Register<Real> get(const Real* from) {
  Register<Real> x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

template <class Real> INLINE void set(Real* to, Register<Real> x) { std::memcpy(to, &x, sizeof x); }

template <class Real> INLINE Register<Real> broadcast(Real x) { return x - Register<Real>{}; }

// a * b + c, rounded once if the processor can.
template <class Values> INLINE Values fused(Values a, Values b, Values c) {
  [[maybe_unused]] constexpr bool is_float = sizeof a[0] == sizeof(float);
#if defined(__AVX512F__)
  if constexpr (is_float) return _mm512_fmadd_ps(a, b, c);
  else return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
  if constexpr (is_float) return _mm256_fmadd_ps(a, b, c);
  else return _mm256_fmadd_pd(a, b, c);
#elif defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
  for (size_t i = 0; i < sizeof a / sizeof a[0]; ++i) c[i] = fma(a[i], b[i], c[i]);
  return c;
#else
  return a * b + c;
#endif
}

// Sixteen running sums in every build, so that all add in the same order.
template <class Real> struct Sums {
  static constexpr int RUNS = 16, REGISTERS = RUNS / WIDTH<Real>;
  Register<Real> runs[REGISTERS] = {};

  INLINE void add(int k, Register<Real> x, Register<Real> y) { runs[k] = fused(x, y, runs[k]); }

  INLINE Real total() {
    for (int half = REGISTERS / 2; half; half /= 2)
      for (int k = 0; k < half; ++k) runs[k] += runs[k + half];
    return fold(runs[0]);
  }

  template <class Values> static INLINE Real fold(Values x) {
    if constexpr (sizeof x == 2 * sizeof(Real)) {
      return x[0] + x[1];
    } else {
      typename VectorOfBytes<Real, sizeof x / 2>::type halves[2];
      std::memcpy(halves, &x, sizeof x);
      return fold(halves[0] + halves[1]);
    }
  }
};

// to[i] = f(x[i], y[i]), a register at a time. Nothing beyond `count` is touched.
template <class Real, class F>
INLINE void map(Real* to, const Real* x, const Real* y, i64 count, F f) {
  i64 i = 0;
  for (; i + WIDTH<Real> <= count; i += WIDTH<Real>) set(to + i, f(get(x + i), get(y + i)));
  if (i == count) return;
  const size_t size = (count - i) * sizeof(Real);
  Register<Real> first = {}, second = {};
  std::memcpy(&first, x + i, size), std::memcpy(&second, y + i, size);
  first = f(first, second);
  std::memcpy(to + i, &first, size);
}
