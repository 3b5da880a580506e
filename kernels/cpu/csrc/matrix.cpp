// A product is cut into blocks. A block of b is packed into panels, which stay in the second-level
// cache while a few rows of a at a time, in the first, pass over them.
#include "matrix.h"

#include <utility>

namespace {

// The rows of results that fit in the registers, two to a row.
constexpr int HEIGHT = LANES == 16 ? 12 : 6;
constexpr int PREFETCH_BYTES = 32;  // For each term of their sums.

template <class Real> INLINE Register<Real> read_register(const char* from, Dtype dtype) {
  if constexpr (std::is_same_v<Real, float>) {
    if (dtype != FLOAT32) {
      Shorts x;
      std::memcpy(&x, from, sizeof x);
      return dtype == FLOAT16 ? from_half(x) : from_bfloat(x);
    }
  }
  return get(reinterpret_cast<const Real*>(from));
}

template <class Real> INLINE void write_register(char* to, Dtype dtype, Register<Real> x) {
  if constexpr (std::is_same_v<Real, float>)
    if (dtype != FLOAT32)
      return write<uint16_t>(to, 0, LANES, dtype == FLOAT16 ? to_half(x) : to_bfloat(x));
  set(reinterpret_cast<Real*>(to), x);
}

template <class T>
INLINE void move(char* to, i64 to_stride, const char* from, i64 stride, i64 count) {
  for (i64 i = 0; i < count; ++i) std::memcpy(to + i * to_stride, from + i * stride, sizeof(T));
}

// Up to a register of values with any stride. The other lanes read as zero, and are not written.
template <class Real>
__attribute__((noinline)) Register<Real> gather(const Matrix& m, i64 row, i64 column) {
  char values[sizeof(Floats)] = {};
  const i64 count = std::min<i64>(m.columns.size - column, WIDTH<Real>);
  if (m.dtype == DTYPE<Real>)
    move<Real>(values, sizeof(Real), m.at(row, column), m.columns.stride, count);
  else move<uint16_t>(values, 2, m.at(row, column), m.columns.stride, count);
  return read_register<Real>(values, m.dtype);
}

template <class Real>
__attribute__((noinline)) void scatter(const Matrix& m, i64 row, i64 column, Register<Real> x) {
  char values[sizeof(Floats)];
  write_register<Real>(values, m.dtype, x);
  const i64 count = std::min<i64>(m.columns.size - column, WIDTH<Real>);
  if (m.dtype == DTYPE<Real>)
    move<Real>(m.at(row, column), m.columns.stride, values, sizeof(Real), count);
  else move<uint16_t>(m.at(row, column), m.columns.stride, values, 2, count);
}

// Call `f` with a dtype as a constant, so that its loops have nothing left to test.
template <class Real, class F> INLINE void with_constant(Dtype dtype, F f) {
  if constexpr (std::is_same_v<Real, float>) {
    if (dtype == FLOAT16) return f(std::integral_constant<Dtype, FLOAT16>());
    if (dtype == BFLOAT16) return f(std::integral_constant<Dtype, BFLOAT16>());
  }
  f(std::integral_constant<Dtype, DTYPE<Real>>());
}

// Copy a matrix, a pair of registers at a time. Its rows go `down` apart, and their pairs `along`.
// Each row is padded with zeros to `width`.
template <class Real>
INLINE void spread(Real* to, i64 down, i64 along, i64 width, const Matrix& from) {
  constexpr int N = WIDTH<Real>;
  const char* data = from.data;
  const Axis rows = from.rows;
  const i64 pairs = from.has_dense_rows() ? from.columns.size / (2 * N) : 0;
  with_constant<Real>(from.dtype, [=](auto dtype) {
    for (i64 i = 0; i < rows.size; ++i) {
      const char* source = data + rows.offset(i);
      Real* target = to + i * down;
      for (i64 k = 0; k < pairs; ++k, source += 2 * N * bytes(dtype), target += along) {
        set(target, read_register<Real>(source, dtype));
        set(target + N, read_register<Real>(source + N * bytes(dtype), dtype));
      }
    }
  });
  for (i64 j = pairs * 2 * N; j < width; j += N) {
    Real* target = to + j / (2 * N) * along + j % (2 * N);
    const bool is_whole = from.has_dense_rows() && j + N <= from.columns.size;
    for (i64 i = 0; i < rows.size; ++i, target += down) {
      if (is_whole) set(target, read_register<Real>(from.at(i, j), from.dtype));
      else set(target, j < from.columns.size ? gather<Real>(from, i, j) : Register<Real>{});
    }
  }
}

// Within every run of `Run` lanes, take `Step` lanes from x and from y in turn, from one half.
template <int Run, int Step, int Half, class Values, int... I>
INLINE Values zip(Values x, Values y, std::integer_sequence<int, I...>) {
#define LANE                                                                 \
  (I / Run * Run + Half * Run / 2 + I % Run / (2 * Step) * Step + I % Step + \
   I / Step % 2 * int(sizeof...(I)))
#if defined(__clang__)
  return __builtin_shufflevector(x, y, LANE...);
#else
  return __builtin_shuffle(x, y, decltype(x < y){LANE...});
#endif
#undef LANE
}

// Shuffles within 16 bytes are the cheap ones, so such squares are turned first, and then swapped.
template <class Real, int Step = 1> INLINE void transpose(Register<Real>* x) {
  constexpr int N = WIDTH<Real>, SQUARE = 16 / sizeof(Real);
  if constexpr (Step < N) {
    constexpr int RUN = std::max(SQUARE, 2 * Step), TAKE = Step < SQUARE ? 1 : Step;
    constexpr auto lanes = std::make_integer_sequence<int, N>();
    Register<Real> y[N];
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) {
      const int first = i / RUN * RUN + i % RUN / (2 * TAKE) * TAKE + i % TAKE;
      y[i] = i / TAKE % 2 ? zip<RUN, TAKE, 1>(x[first], x[first + RUN / 2], lanes)
                          : zip<RUN, TAKE, 0>(x[first], x[first + RUN / 2], lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) x[i] = y[i];
    transpose<Real, 2 * Step>(x);
  }
}

// Where a few rows of results go.
template <class Real> struct Target {
  Real* rows[HEIGHT];
  i64 columns;
  Mode mode;
};

template <class Real>
__attribute__((noinline)) void finish_edge(const Target<Real>& c, int rows, i64 column,
                                           const Real* sums) {
  const int count = std::min<i64>(2 * WIDTH<Real>, c.columns - column);
  for (int i = 0; i < rows; ++i, sums += 2 * WIDTH<Real>) {
    Real* to = c.rows[i] + column;
    int j = 0;
    for (; j + WIDTH<Real> <= count; j += WIDTH<Real>)
      set(to + j, c.mode == ADD ? get(sums + j) + get(to + j) : get(sums + j));
    for (; j < count; ++j) to[j] = c.mode == ADD ? sums[j] + to[j] : sums[j];
  }
}

// `Rows` rows of a, whose strides are `Down` and `Along`, times every panel.
// Only the first `rows` are stored.
template <class Real, int Rows, int Down, int Along>
__attribute__((noinline)) void sweep(const Target<Real>& c, int rows, const Real* a, const Real* b,
                                     i64 depth, Lookahead& ahead) {
  constexpr int N = WIDTH<Real>;
  for (i64 column = 0; column < c.columns; column += 2 * N) {
    Register<Real> sums[Rows][2];
#pragma GCC unroll 16
    for (int i = 0; i < Rows; ++i) {
      sums[i][0] = sums[i][1] = Register<Real>{};
      __builtin_prefetch(c.rows[i] + column), __builtin_prefetch(c.rows[i] + column + 2 * N - 1);
    }
    // With nothing to fetch, it asks for what it has: a test in the loop would cost more.
    const char* wanted = ahead.take(depth * PREFETCH_BYTES);
    const i64 pace = wanted ? PREFETCH_BYTES : 0;
    if (!wanted) wanted = reinterpret_cast<const char*>(a);
#pragma GCC unroll 2
    for (const Real *x = a, *end = a + depth * Along; x != end; x += Along, b += 2 * N) {
      __builtin_prefetch(wanted, 0, 2), wanted += pace;
      const Register<Real> left = get(b), right = get(b + N);
#pragma GCC unroll 16
      for (int i = 0; i < Rows; ++i) {
        const Register<Real> factor = broadcast(x[i * Down]);
        sums[i][0] = fused(factor, left, sums[i][0]), sums[i][1] = fused(factor, right, sums[i][1]);
      }
    }
    if (rows == Rows && column + 2 * N <= c.columns) {
      const Mode mode = c.mode;
#pragma GCC unroll 16
      for (int i = 0; i < Rows; ++i) {
        Real* to = c.rows[i] + column;
        if (mode == ADD) sums[i][0] += get(to), sums[i][1] += get(to + N);
        set(to, sums[i][0]), set(to + N, sums[i][1]);
      }
    } else {
      Real edge[Rows][2 * N];
#pragma GCC unroll 16
      for (int i = 0; i < Rows; ++i) set(edge[i], sums[i][0]), set(edge[i] + N, sums[i][1]);
      finish_edge(c, rows, column, edge[0]);
    }
  }
}

template <class Real, int Down, int Along>
void sweep(const Matrix& c, Range rows, Mode mode, const Real* a, const Real* b, i64 depth,
           Lookahead& ahead) {
  Target<Real> target;
  target.columns = c.columns.size, target.mode = mode;
  for (int i = 0; i < HEIGHT; ++i)
    target.rows[i] = reinterpret_cast<Real*>(c.at(rows.start + std::min<i64>(i, rows.size - 1)));
  constexpr int THIRD = HEIGHT / 3;
  if (rows.size > 2 * THIRD)
    sweep<Real, HEIGHT, Down, Along>(target, rows.size, a, b, depth, ahead);
  else if (rows.size > THIRD)
    sweep<Real, 2 * THIRD, Down, Along>(target, rows.size, a, b, depth, ahead);
  else sweep<Real, THIRD, Down, Along>(target, rows.size, a, b, depth, ahead);
}

// Whether to read a matrix by rows. Picked columns can only be read as its transpose's rows.
bool is_by_rows(const Matrix& m) {
  return m.rows.picks || !(m.columns.picks || (m.T().has_dense_rows() && !m.has_dense_rows()));
}

// A row that is padded with zeros, times up to four columns of b: the dense rows of `turned`.
template <class Real, Dtype Stored>
void dots(Real* results, const Real* row, const Matrix& turned) {
  constexpr int N = WIDTH<Real>, RUNS = Sums<Real>::RUNS;
  const i64 depth = turned.columns.size, whole = depth / RUNS * RUNS;
  const char* columns[4];
  Sums<Real> sums[4];
  for (int j = 0; j < 4; ++j) columns[j] = turned.at(std::min<i64>(j, turned.rows.size - 1));
  for (i64 k = 0; k < whole; k += RUNS) {
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) {
      const char* at = columns[j] + k * bytes(Stored);
      for (int i = 0; i < RUNS / N; ++i, at += N * bytes(Stored))
        sums[j].add(i, get(row + k + i * N), read_register<Real>(at, Stored));
    }
  }
#pragma GCC unroll 4
  for (int j = 0; j < 4; ++j) results[j] = sums[j].total();
  for (int j = 0; whole < depth && j < turned.rows.size; ++j) {
    Sums<Real> rest;
    for (int i = 0; whole + i * N < depth; ++i)
      rest.add(i, get(row + whole + i * N), gather<Real>(turned, j, whole + i * N));
    results[j] += rest.total();
  }
}

}  // namespace

template <class Real> void read_rows(Real* to, i64 stride, const Matrix& from, i64 count) {
  spread(to, stride, 2 * WIDTH<Real>, from.columns.size, from);
  for (i64 i = from.rows.size; i < count; ++i)
    for (i64 j = 0; j < from.columns.size; j += WIDTH<Real>)
      set(to + i * stride + j, Register<Real>{});
}

template <class Real> void write_rows(const Matrix& to, const Real* from, i64 stride) {
  constexpr int N = WIDTH<Real>;
  char* data = to.data;
  const Axis rows = to.rows;
  const i64 whole = to.has_dense_rows() ? to.columns.size / N * N : 0;
  with_constant<Real>(to.dtype, [=](auto dtype) {
    for (i64 i = 0; i < rows.size; ++i) {
      char* target = data + rows.offset(i);
#pragma GCC unroll 2
      for (i64 j = 0; j < whole; j += N)
        write_register<Real>(target + j * bytes(dtype), dtype, get(from + i * stride + j));
    }
  });
  for (i64 j = whole; j < to.columns.size; j += N)
    for (i64 i = 0; i < rows.size; ++i) scatter<Real>(to, i, j, get(from + i * stride + j));
}

template <class Real> void Multiplier<Real>::pack(const Matrix& b) {
  constexpr int N = WIDTH<Real>, P = PANEL<Real>;
  const i64 depth = b.rows.size, width = b.columns.size, padded = round_up(width, P);
  if (is_by_rows(b)) return spread(panels, P, P * depth, padded, b);
  for (i64 j = 0; j < width; j += P) {
    read_rows(strip, DEPTH, b.some_columns(Range{0, width}.from(j, P)).T(), P);
    // This may write past the panel's end, where the next is yet to come.
    for (i64 k = 0; k < depth; k += N) {
      for (int half = 0; half < P; half += N) {
        Register<Real> x[N];
#pragma GCC unroll 16
        for (int i = 0; i < N; ++i) x[i] = get(strip + (half + i) * DEPTH + k);
        transpose<Real>(x);
#pragma GCC unroll 16
        for (int i = 0; i < N; ++i) set(panels + j * depth + (k + i) * P + half, x[i]);
      }
    }
  }
}

template <class Real>
void Multiplier<Real>::multiply_block(const Matrix& c, Mode mode, const Matrix& a,
                                      const Matrix& b) {
  const Range all = {0, a.rows.size};
  const i64 depth = a.columns.size;
  pack(b);
  if (is_by_rows(a)) {
    for (i64 i = 0; i < all.size; i += HEIGHT) {
      const Range rows = all.from(i, HEIGHT);
      read_rows(strip, DEPTH, a.some_rows(rows), HEIGHT);
      sweep<Real, DEPTH, 1>(c, rows, mode, strip, panels, depth, ahead);
    }
    return;
  }
  for (i64 i = 0; i < all.size; i += STRIP) {
    const Range rows = all.from(i, STRIP);
    read_rows(strip, STRIP, a.some_rows(rows).T());
    for (i64 j = 0; j < rows.size; j += HEIGHT)
      sweep<Real, 1, STRIP>(c, rows.from(j, HEIGHT), mode, strip + j, panels, depth, ahead);
  }
}

// With few rows, turning b into panels would take longer than the arithmetic.
template <class Real>
void Multiplier<Real>::multiply_few(const Matrix& c, Mode mode, const Matrix& a, const Matrix& b) {
  constexpr i64 LONGEST = DEPTH * COLUMNS / 8;
  decltype(&dots<Real, DTYPE<Real>>) four_dots;
  with_constant<Real>(b.dtype, [&](auto dtype) { four_dots = dots<Real, dtype.value>; });
  for (i64 k = 0; k == 0 || k < a.columns.size; k += LONGEST) {
    const Range terms = Range{0, a.columns.size}.from(k, LONGEST);
    const i64 stride = round_up(terms.size, WIDTH<Real>);
    const Matrix turned = b.some_rows(terms).T();
    read_rows(panels, stride, a.some_columns(terms));
    for (i64 j = 0; j < c.columns.size; j += 4) {
      const Matrix four = turned.some_rows(Range{0, c.columns.size}.from(j, 4));
      for (i64 i = 0; i < a.rows.size; ++i) {
        Real results[4], *to = reinterpret_cast<Real*>(c.at(i, j));
        four_dots(results, panels + i * stride, four);
        for (i64 n = 0; n < four.rows.size; ++n)
          to[n] = k || mode == ADD ? results[n] + to[n] : results[n];
      }
    }
  }
}

template <class Real>
void Multiplier<Real>::multiply(const Matrix& c, Mode mode, const Matrix& a, const Matrix& b,
                                i64 all_rows) {
  const Range height = {0, c.rows.size}, width = {0, c.columns.size}, depth = {0, a.columns.size};
  if (std::max(height.size, all_rows) <= FEW_ROWS && c.dtype == DTYPE<Real> && is_by_rows(a) &&
      b.T().has_dense_rows())
    return multiply_few(c, mode, a, b);
  for (i64 j = 0; height.size && j < width.size; j += COLUMNS) {
    const Range columns = width.from(j, COLUMNS);
    const auto sum_into = [&](const Matrix& sums, const Matrix& left) {
      for (i64 k = 0; k == 0 || k < depth.size; k += DEPTH) {
        const Range terms = depth.from(k, DEPTH);
        multiply_block(sums, k ? ADD : mode, left.some_columns(terms),
                       b.some_rows(terms).some_columns(columns));
      }
    };
    if (c.dtype == DTYPE<Real>) {
      sum_into(c.some_columns(columns), a);
      continue;
    }
    for (i64 i = 0; i < height.size; i += 2 * TILE) {  // Narrow results are rounded only once.
      const Range rows = height.from(i, 2 * TILE);
      const Matrix result = c.some_rows(rows).some_columns(columns);
      const Matrix sums = matrix(tiles, rows.size, columns.size, TILE);
      if (mode == ADD) read_rows(tiles, TILE, result);
      sum_into(sums, a.some_rows(rows));
      write_rows(result, tiles, TILE);
    }
  }
}

template <class Real> double Multiplier<Real>::squares(const Matrix& a, const Matrix& b) {
  const i64 rows = a.rows.size, height = a.columns.size, width = b.columns.size;
  const bool is_by_gram = rows * (height + width) < height * width;  // See gram.py.
  const Range down = {0, is_by_gram ? rows : height}, across = {0, is_by_gram ? rows : width};
  Real *left = tiles, *right = is_by_gram ? tiles + TILE * TILE : tiles;
  double total = 0;
  for (i64 i = 0; i < down.size; i += TILE) {
    for (i64 j = 0; j < across.size; j += TILE) {
      const Range first = down.from(i, TILE), second = across.from(j, TILE);
      const auto product = [&](Real* to, const Matrix& x, const Matrix& y) {
        multiply(matrix(to, first.size, second.size, second.size), OVERWRITE, x.some_rows(first),
                 y.some_columns(second));
      };
      if (is_by_gram) product(left, a, a.T()), product(right, b, b.T());
      else product(left, a.T(), b);
      for (i64 k = 0; k < first.size * second.size; ++k) total += double(left[k]) * right[k];
    }
  }
  return fabs(total);  // Rounding could make it negative.
}

template <class Real>
void Multiplier<Real>::fill(const Gradient& gradient, i64 index, Range rows, Range columns,
                            const Matrix& a, const Matrix& b) {
  if (gradient.need == SQUARES) {
    static_cast<double*>(gradient.data)[index] = squares(a, b);
    return;
  }
  const i64 height = a.columns.size, width = b.columns.size;
  const Matrix all = matrix(gradient.data, gradient.dtype, (index + 1) * height, width, width);
  const Matrix result =
      all.some_rows({index * height + rows.start, rows.size}).some_columns(columns);
  ahead.expect(result);
  multiply(result, OVERWRITE, a.T().some_rows(rows), b.some_columns(columns), height);
}

template class Multiplier<float>;
template class Multiplier<double>;
template void read_rows(float*, i64, const Matrix&, i64);
template void read_rows(double*, i64, const Matrix&, i64);
template void write_rows(const Matrix&, const float*, i64);
template void write_rows(const Matrix&, const double*, i64);
