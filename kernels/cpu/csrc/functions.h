// Elementary functions of a register. Those of floats are within a few units in the last place.
#pragma once

#include <initializer_list>

#include "registers.h"

INLINE Floats polynomial(Floats x, std::initializer_list<float> highest_first) {
  Floats y = broadcast(*highest_first.begin());
#pragma GCC unroll 16
  for (size_t i = 1; i < highest_first.size(); ++i)
    y = fused(y, x, broadcast(highest_first.begin()[i]));
  return y;
}

// These keep NaN.
INLINE Floats at_most(float limit, Floats x) { return broadcast(limit) < x ? broadcast(limit) : x; }
INLINE Floats at_least(float limit, Floats x) {
  return broadcast(limit) > x ? broadcast(limit) : x;
}

INLINE Floats magnitude(Floats x) { return Floats(Words(x) & 0x7fffffff); }
INLINE Floats with_sign(Floats x, Floats of) {
  return Floats(Words(magnitude(x)) | (Words(of) & 0x80000000));
}

// The first is short, so that its product with an exponent is exact.
constexpr float LOG_2_HIGH = 0x1.62e4p-1f, LOG_2_LOW = 1.42860677e-6f;

// exp(x) as (1 + fraction) * low * high. Two powers of two reach further than one could.
struct Exponential {
  Floats fraction, low, high;

  INLINE explicit Exponential(Floats x) {
    constexpr float WHOLE = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
    const Floats shifted = fused(x, broadcast(1.44269504f), broadcast(WHOLE)), n = shifted - WHOLE;
    const Floats r = fused(n, broadcast(-LOG_2_LOW), fused(n, broadcast(-LOG_2_HIGH), x));
    const Floats series =
        polynomial(r, {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2});
    fraction = fused(series, r * r, r);
    const Words biased = Words(shifted) + 2 * 127, half = biased >> 1;
    low = Floats(half << 23), high = Floats((biased - half) << 23);
  }
};

INLINE Floats exp(Floats x) {
  const Exponential e(at_most(89, at_least(-104, x)));
  return fused(e.fraction, e.low, e.low) * e.high;
}

INLINE Floats expm1(Floats x) {
  const Exponential e(at_most(89, at_least(-18, x)));
  const Floats inverse = Floats((2 * 127 << 23) - Words(e.high));
  return fused(e.fraction, e.low, e.low - inverse) * e.high;
}

// x is a power of two times 1 + f, with f near zero. Then log(1 + f) is 2 atanh(f / (2 + f)).
INLINE Floats log(Floats x) {
  using Ints = Vector<int32_t>;
  const Ints is_subnormal = x < 0x1p-126f, bits = Ints(is_subnormal ? x * 0x1p24f : x);
  const Ints power = Ints(Words(bits) - Words(broadcast(0.70710678f))) >> 23;
  const Floats f = Floats(Words(bits) - (Words(power) << 23)) - 1, s = f / (2 + f);
  const Floats series = s * s * polynomial(s * s, {2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3});
  const Floats n = convert<float>(power - (is_subnormal & 24));
  const Floats small = fused(n, broadcast(LOG_2_LOW), fused(s, series - f, f));
  const Floats y = x < INFINITY ? fused(n, broadcast(LOG_2_HIGH), small) : x;
  return x == 0 ? broadcast(-INFINITY) : x < 0 ? broadcast(NAN) : y;
}

INLINE Floats log1p(Floats x) {
  const Floats sum = 1 + x, lost = (x - (sum - 1)) / sum;
  return log(sum) + (lost == lost ? lost : Floats{});
}

INLINE Floats tanh(Floats x) {
  const Floats e = expm1(2 * at_most(10, magnitude(x)));
  return with_sign(e / (e + 2), x);
}

// The polynomial is a fit of -log(erfc(x)) / x, which is smooth where erf is not.
INLINE Floats erf(Floats x) {
  const Floats t = at_most(4, magnitude(x));
  const Floats rate =
      polynomial(t, {-9.25694557e-6f, 1.17647606e-4f, -6.32860511e-4f, 1.66707308e-3f,
                     -1.60444758e-4f, -1.91530353e-2f, 0.102777822f, 0.636619383f, 1.12837917f});
  return with_sign(expm1(-t * rate), x);
}

// Doubles go through libm.
using Doubles = Register<double>;

INLINE Doubles each_lane(double (*f)(double), Doubles x) {
  for (int i = 0; i < WIDTH<double>; ++i) x[i] = f(x[i]);
  return x;
}

INLINE Doubles exp(Doubles x) { return each_lane(exp, x); }
INLINE Doubles expm1(Doubles x) { return each_lane(expm1, x); }
INLINE Doubles log(Doubles x) { return each_lane(log, x); }
INLINE Doubles log1p(Doubles x) { return each_lane(log1p, x); }
INLINE Doubles tanh(Doubles x) { return each_lane(tanh, x); }
INLINE Doubles erf(Doubles x) { return each_lane(erf, x); }
