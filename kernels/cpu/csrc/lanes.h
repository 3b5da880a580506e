// Vectors as wide as this build's instruction set, and their conversions to each dtype.
// Every build rounds alike, so all give the same bits.
#pragma once

#include <cstdint>
#include <cstring>

#include "../../gpu/csrc/adam.cuh"

#if defined(__AVX512F__)
#include <cpuid.h>
#include <immintrin.h>
constexpr int LANES = 16;
#elif defined(__AVX2__)
#include <immintrin.h>
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

INLINE bool is_intel_avx512() {
#if defined(__AVX512F__)
  unsigned vendor = 0;
  __get_cpuid_max(0, &vendor);
  return vendor == signature_INTEL_ebx;
#else
  return false;
#endif
}

enum Dtype : i64 { FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };

INLINE int bytes(Dtype dtype) { return dtype == FLOAT64 ? 8 : dtype == FLOAT32 ? 4 : 2; }

template <class T> struct VectorOf {
  typedef T type __attribute__((vector_size(LANES * sizeof(T))));
};
template <class T> using Vector = typename VectorOf<T>::type;
using Floats = Vector<float>;
using Words = Vector<uint32_t>;
using Shorts = Vector<uint16_t>;

template <class To, class From> INLINE Vector<To> convert(From x) {
  return __builtin_convertvector(x, Vector<To>);
}

#if defined(__AVX512F__)
INLINE Words widen(Shorts x) { return Words(_mm512_cvtepu16_epi32(__m256i(x))); }
INLINE Floats from_half(Shorts x) { return _mm512_cvtph_ps(__m256i(x)); }
INLINE Shorts to_half(Floats x) { return Shorts(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Floats root(Floats x) { return _mm512_sqrt_ps(x); }
#elif defined(__AVX2__)
INLINE Words widen(Shorts x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }
INLINE Floats from_half(Shorts x) { return _mm256_cvtph_ps(__m128i(x)); }
INLINE Floats root(Floats x) { return _mm256_sqrt_ps(x); }

INLINE Shorts to_half(Floats x) {
  __m128i half = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
  asm("" : "+x"(half));  // Keep it in a register: converting into memory takes Zen twice as long.
  return Shorts(half);
}
#else
INLINE Words widen(Shorts x) { return convert<uint32_t>(x); }

INLINE Floats from_half(Shorts x) {
  const Words bits = widen(x), magnitude = bits & 0x7fff;
  const Words normal = (magnitude << 13) + (112 << 23);  // The exponents' biases differ by 112.
  const Words subnormal = Words(convert<float>(Vector<int32_t>(magnitude)) * 0x1p-24f);
  const Words finite = magnitude < 0x400 ? subnormal : normal;
  return Floats((magnitude < 0x7c00 ? finite : normal | 0x7f800000) | (bits & 0x8000) << 16);
}

INLINE Shorts to_half(Floats x) {
  const Words bits = Words(x), magnitude = bits & 0x7fffffff;
  const Words normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Floats just above 0.5 are 2^-24 apart, as subnormal halves are: adding it does the rounding.
  const Words subnormal = Words(Floats(magnitude) + 0.5f) & 0x7ff;
  const Words finite = magnitude < (113 << 23) ? subnormal : normal;
  const Words infinite_or_nan = 0x7c00 | (Words(x != x) & 0x200);
  const Words rounded = magnitude < (143 << 23) ? finite : infinite_or_nan;
  return convert<uint16_t>(rounded | (bits >> 16 & 0x8000));
}
#endif

// a * x + y. Floats are rounded once, which saves the 16-bit steps a seventh of their arithmetic.
INLINE Vector<double> mad(double a, Vector<double> x, Vector<double> y) { return a * x + y; }

INLINE Floats mad(float a, Floats x, Floats y) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(_mm512_set1_ps(a), x, y);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(_mm256_set1_ps(a), x, y);
#elif defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
  for (int lane = 0; lane < LANES; ++lane) y[lane] = fmaf(a, x[lane], y[lane]);
  return y;
#else
  // The product is exact in a double. An inexact sum goes to its odd neighbour, which is never a
  // tie between floats, so that rounding it again does no harm.
  using Longs = Vector<int64_t>;
  const auto product = double(a) * convert<double>(x), addend = convert<double>(y);
  const auto sum = product + addend, added = sum - product;
  const auto lost = (product - (sum - added)) + (addend - added);
  const Longs inexact = Longs((lost < 0) | (lost > 0)), overshot = (Longs(lost) ^ Longs(sum)) >> 63;
  return convert<float>(Vector<double>((Longs(sum) + (inexact & overshot)) | (inexact & 1)));
#endif
}

template <class Values> INLINE Values root(Values x) {
  for (int lane = 0; lane < LANES; ++lane) x[lane] = sqrt(x[lane]);
  return x;
}

// The same bits as root. With AVX-512 it leaves the divider free.
INLINE Floats root_by_multiplying(Floats x) {
#if defined(__AVX512F__)
  // The residual of a tiny value would underflow. Zeros are too common to branch on.
  constexpr uint32_t TINY = (127 - 64) << 23, INFINITE = 255 << 23;
  const __mmask16 nonzero = _mm512_test_epi32_mask(__m512i(x), __m512i(x));
  const __m512i above = __m512i(Words(x) - TINY), range = _mm512_set1_epi32(INFINITE - TINY);
  if (__builtin_expect(_mm512_mask_cmpge_epu32_mask(nonzero, above, range), 0)) return root(x);

  // Markstein's iteration. It rounds correctly from any estimate that has 14 good bits.
  const Floats estimate = _mm512_maskz_rsqrt14_ps(nonzero, x);
  Floats y = x * estimate, slope = 0.5f * estimate;
  const Floats error = _mm512_fnmadd_ps(y, slope, _mm512_set1_ps(0.5f));
  y = _mm512_fmadd_ps(y, error, y), slope = _mm512_fmadd_ps(slope, error, slope);
  return _mm512_fmadd_ps(_mm512_fnmadd_ps(y, y, x), slope, y);
#else
  return root(x);
#endif
}

// Update::finite_part, which AVX-512 has as one instruction: its table maps NaN and infinity to zero.
INLINE Floats finite_part(Floats x) {
#if defined(__AVX512F__)
  return _mm512_fixupimm_ps(x, x, _mm512_set1_epi32(0x00880088), 0);
#else
  return Update<float>::finite_part(x);
#endif
}

INLINE Floats from_bfloat(Shorts x) { return Floats(widen(x) << 16); }

// The nearest bfloat16, ties to even, in each word's high half. A NaN's low half must be zero.
INLINE Words round_to_high_half(Floats x) { return Words(x) + 0x7fff + (Words(x) >> 16 & 1); }

INLINE Shorts to_bfloat(Floats x) {
  return convert<uint16_t>((round_to_high_half(x) | Words(x != x)) >> 16);
}

// Ask for what comes a little later: the processor's own prefetcher stops at the end of each page.
INLINE void prefetch(const void* now) { __builtin_prefetch(static_cast<const char*>(now) + 512); }

// Memory may have any alignment. Lanes from `count` on read as zero, and are not written.
template <class T> INLINE Vector<T> read(const void* base, i64 i, int count) {
  Vector<T> x = {};
  const T* source = static_cast<const T*>(base) + i;
  prefetch(source);
  std::memcpy(&x, source, count * sizeof(T));
  return x;
}

template <class T> INLINE void write(void* base, i64 i, int count, Vector<T> x) {
  std::memcpy(static_cast<T*>(base) + i, &x, count * sizeof(T));
}

template <class Real> INLINE Vector<Real> load(Dtype dtype, const void* base, i64 i, int count) {
  if (dtype == FLOAT32) return convert<Real>(read<float>(base, i, count));
  if (dtype == FLOAT64) return convert<Real>(read<double>(base, i, count));
  const Shorts x = read<uint16_t>(base, i, count);
  return convert<Real>(dtype == FLOAT16 ? from_half(x) : from_bfloat(x));
}

template <class Values> INLINE void store(Dtype dtype, void* base, i64 i, int count, Values x) {
  const Floats y = convert<float>(x);
  if (dtype == FLOAT32) write<float>(base, i, count, y);
  else if (dtype == FLOAT64) write<double>(base, i, count, convert<double>(x));
  else write<uint16_t>(base, i, count, dtype == FLOAT16 ? to_half(y) : to_bfloat(y));
}

// The nearest values that a 16-bit dtype can hold.
template <class Real> INLINE Vector<Real> nearest(Dtype dtype, Vector<Real> x) {
  const Floats y = convert<float>(x);
  return convert<Real>(dtype == FLOAT16 ? from_half(to_half(y)) : from_bfloat(to_bfloat(y)));
}

// A cache line of 16-bit values is LINE vectors. Those of bfloat16 take the low and the high halves
// of words in turn, which needs no shuffles.
constexpr int LINE_BYTES = 64, LINE_VALUES = LINE_BYTES / 2, LINE = LINE_VALUES / LANES;

template <Dtype Stored> INLINE Floats from_line(const char* line, int k) {
  if constexpr (Stored == FLOAT16) {
    Shorts x;
    std::memcpy(&x, line + k * sizeof x, sizeof x);
    return from_half(x);
  }
  Words pairs;
  std::memcpy(&pairs, line + k / 2 * sizeof pairs, sizeof pairs);
  return Floats(k % 2 ? pairs & 0xffff0000 : pairs << 16);
}

// Whether a line needs finite_part. Only AVX2 can find out in less time than it takes to apply it.
template <Dtype Stored> INLINE bool may_be_nonfinite(const char* line) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i exponent = _mm256_set1_epi16(Stored == FLOAT16 ? 0x7c00 : 0x7f80);
  const auto half = [&](int k) { return _mm256_loadu_si256((const __m256i*)line + k) & exponent; };
  const __m256i full = _mm256_cmpeq_epi16(_mm256_max_epu16(half(0), half(1)), exponent);
  return __builtin_expect(_mm256_movemask_epi8(full), 0);
#else
  return true;
#endif
}

template <Dtype Stored> INLINE void to_line(char* line, const Floats* x) {
  if constexpr (Stored == FLOAT16) {
    for (int k = 0; k < LINE; ++k) write<uint16_t>(line, k * LANES, LANES, to_half(x[k]));
  } else {
    for (int k = 0; k < LINE; k += 2) {
      const Words low = round_to_high_half(x[k]), high = round_to_high_half(x[k + 1]);
      write<uint32_t>(line, k / 2 * LANES, LANES, low >> 16 | (high & 0xffff0000));
    }
  }
}
