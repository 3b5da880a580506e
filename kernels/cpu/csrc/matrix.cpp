// A product is cut into blocks. A block of b is packed into panels, which stay in the second-level
// cache while a few rows of a at a time, in the first, pass over them.
#include "matrix.h"

#include <utility>

namespace {

// The rows of results that fit in the registers, two to a row.
constexpr int HEIGHT = LANES == 16 ? 12 : 6;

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
    if (dtype != FLOAT32) return write<uint16_t>(to, 0, LANES, dtype == FLOAT16 ? to_half(x) : to_bfloat(x));
  set(reinterpret_cast<Real*>(to), x);
}

template <class T> INLINE void move(char* to, i64 to_stride, const char* from, i64 stride, i64 count) {
  for (i64 i = 0; i < count; ++i) std::memcpy(to + i * to_stride, from + i * stride, sizeof(T));
}

// A row of a matrix, a register at a time. What lies beyond its end reads as zero.
template <class Real> class Row {
 public:
  INLINE Row(const Matrix& m, i64 row)
      : data(m.data + m.rows.offset(row)), dtype(m.dtype), stride(m.columns.stride),
        size(m.columns.size), last(m.has_dense_rows() ? size - WIDTH<Real> : -1) {}

  INLINE Register<Real> read(i64 column) const {
    if (__builtin_expect(column <= last, 1)) return read_register<Real>(data + column * stride, dtype);
    return gather(data + column * stride, dtype, stride, size - column);
  }

  INLINE void write(i64 column, Register<Real> x) const {
    if (__builtin_expect(column <= last, 1)) return write_register<Real>(data + column * stride, dtype, x);
    scatter(data + column * stride, dtype, stride, size - column, x);
  }

 private:
  __attribute__((noinline)) static Register<Real> gather(char* from, Dtype dtype, i64 stride, i64 count) {
    char values[sizeof(Floats)] = {};
    count = std::min<i64>(count, WIDTH<Real>);
    if (dtype == DTYPE<Real>) move<Real>(values, sizeof(Real), from, stride, count);
    else move<uint16_t>(values, 2, from, stride, count);
    return read_register<Real>(values, dtype);
  }

  __attribute__((noinline)) static void scatter(char* to, Dtype dtype, i64 stride, i64 count, Register<Real> x) {
    char values[sizeof(Floats)];
    write_register<Real>(values, dtype, x);
    count = std::min<i64>(count, WIDTH<Real>);
    if (dtype == DTYPE<Real>) move<Real>(to, stride, values, sizeof(Real), count);
    else move<uint16_t>(to, stride, values, 2, count);
  }

  char* data;
  Dtype dtype;
  i64 stride, size, last;
};

// Within every run of `Run` lanes, take `Step` lanes from x and from y in turn, from one half.
template <int Run, int Step, int Half, class Values, int... I>
INLINE Values zip(Values x, Values y, std::integer_sequence<int, I...>) {
#define LANE (I / Run * Run + Half * Run / 2 + I % Run / (2 * Step) * Step + I % Step + \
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
__attribute__((noinline)) void finish_edge(const Target<Real>& c, int rows, i64 column, const Real* sums) {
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
template <class Real, int Rows, int Down, int Along>
__attribute__((noinline)) void pass(const Target<Real>& c, int rows, const Real* a, const Real* b, i64 depth) {
  constexpr int N = WIDTH<Real>;
  for (i64 column = 0; column < c.columns; column += 2 * N) {
    Register<Real> sums[Rows][2];
#pragma GCC unroll 16
    for (int i = 0; i < Rows; ++i) {
      sums[i][0] = sums[i][1] = Register<Real>{};
      __builtin_prefetch(c.rows[i] + column), __builtin_prefetch(c.rows[i] + column + 2 * N - 1);
    }
#pragma GCC unroll 4
    for (const Real *x = a, *end = a + depth * Along; x != end; x += Along, b += 2 * N) {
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
void pass(const Matrix& c, Range rows, Mode mode, const Real* a, const Real* b, i64 depth) {
  Target<Real> target;
  target.columns = c.columns.size, target.mode = mode;
  for (int i = 0; i < HEIGHT; ++i)
    target.rows[i] = reinterpret_cast<Real*>(c.at(rows.start + std::min<i64>(i, rows.size - 1)));
  constexpr int THIRD = HEIGHT / 3;
  if (rows.size > 2 * THIRD) pass<Real, HEIGHT, Down, Along>(target, rows.size, a, b, depth);
  else if (rows.size > THIRD) pass<Real, 2 * THIRD, Down, Along>(target, rows.size, a, b, depth);
  else pass<Real, THIRD, Down, Along>(target, rows.size, a, b, depth);
}

// Whether to read a matrix by rows. Picked columns can only be read as its transpose's rows.
bool is_by_rows(const Matrix& m) {
  return m.rows.picks || !(m.columns.picks || (m.T().has_dense_rows() && !m.has_dense_rows()));
}

// Fill `count` rows of `to` with those of `from`, and then with zeros.
template <class Real> INLINE void unpack(Real* to, i64 stride, i64 count, const Matrix from) {
  for (i64 i = 0; i < from.rows.size; ++i) {
    const Row<Real> row(from, i);
    for (i64 j = 0; j < from.columns.size; j += WIDTH<Real>) set(to + i * stride + j, row.read(j));
  }
  for (i64 i = from.rows.size; i < count; ++i) std::fill_n(to + i * stride, from.columns.size, 0);
}

}  // namespace

template <class Real> void Multiplier<Real>::copy(const Matrix& to, const Matrix& from) {
  const i64 columns = from.columns.size;
  for (i64 i = 0; i < from.rows.size; ++i) {
    const Row<Real> source(from, i), target(to, i);
    for (i64 j = 0; j < columns; j += WIDTH<Real>) target.write(j, source.read(j));
  }
}

template <class Real> void Multiplier<Real>::pack(const Matrix& block) {
  constexpr int N = WIDTH<Real>;
  const Matrix b = block, turned = b.T();
  const i64 depth = b.rows.size, width = b.columns.size, padded = round_up(width, PANEL);
  const auto place = [&](i64 k, size_t j) { return panels + j / PANEL * PANEL * depth + k * PANEL + j % PANEL; };
  if (is_by_rows(b)) {
    for (i64 k = 0; k < depth; ++k) {
      const Row<Real> row(b, k);
      Real* to = place(k, 0);
      for (i64 j = 0; j < width; j += PANEL, to += PANEL * depth) set(to, row.read(j)), set(to + N, row.read(j + N));
    }
    return;
  }
  for (i64 j = 0; j < padded; j += N) {
    unpack(strip, DEPTH, N, turned.some_rows(Range{0, std::max(width, j)}.from(j, N)));
    for (i64 k = 0; k < depth; k += N) {
      Register<Real> x[N];
#pragma GCC unroll 16
      for (int i = 0; i < N; ++i) x[i] = get(strip + i * DEPTH + k);
      transpose<Real>(x);
#pragma GCC unroll 16
      for (int i = 0; i < N; ++i)
        if (k + i < depth) set(place(k, j) + i * PANEL, x[i]);
    }
  }
}

template <class Real>
void Multiplier<Real>::multiply_block(const Matrix& c, Mode mode, const Matrix& a, const Matrix& b) {
  const Range all = {0, a.rows.size};
  const i64 depth = a.columns.size;
  pack(b);
  if (is_by_rows(a)) {
    for (i64 i = 0; i < all.size; i += HEIGHT) {
      const Range rows = all.from(i, HEIGHT);
      unpack(strip, DEPTH, HEIGHT, a.some_rows(rows));
      pass<Real, DEPTH, 1>(c, rows, mode, strip, panels, depth);
    }
    return;
  }
  for (i64 i = 0; i < all.size; i += STRIP) {
    const Range rows = all.from(i, STRIP);
    unpack(strip, STRIP, depth, a.some_rows(rows).T());
    for (i64 j = 0; j < rows.size; j += HEIGHT)
      pass<Real, 1, STRIP>(c, rows.from(j, HEIGHT), mode, strip + j, panels, depth);
  }
}

template <class Real>
void Multiplier<Real>::multiply(const Matrix& c, Mode mode, const Matrix& a, const Matrix& b) {
  const Range height = {0, c.rows.size}, width = {0, c.columns.size}, depth = {0, a.columns.size};
  for (i64 j = 0; height.size && j < width.size; j += COLUMNS) {
    const Range columns = width.from(j, COLUMNS);
    const auto sum_into = [&](const Matrix& sums, const Matrix& left) {
      for (i64 k = 0; k == 0 || k < depth.size; k += DEPTH) {
        const Range terms = depth.from(k, DEPTH);
        multiply_block(sums, k ? ADD : mode, left.some_columns(terms), b.some_rows(terms).some_columns(columns));
      }
    };
    if (c.dtype == DTYPE<Real>) {
      sum_into(c.some_columns(columns), a);
      continue;
    }
    for (i64 i = 0; i < height.size; i += 2 * TILE) {  // Narrow results are rounded only once.
      const Range rows = height.from(i, 2 * TILE);
      const Matrix result = c.some_rows(rows).some_columns(columns);
      const Matrix sums = matrix(tiles[0], rows.size, columns.size, columns.size);
      if (mode == ADD) copy(sums, result);
      sum_into(sums, a.some_rows(rows));
      copy(result, sums);
    }
  }
}

template <class Real> double Multiplier<Real>::squares(const Matrix& a, const Matrix& b) {
  const i64 rows = a.rows.size, height = a.columns.size, width = b.columns.size;
  const bool is_by_gram = rows * (height + width) < height * width;  // See gram.py.
  const Range down = {0, is_by_gram ? rows : height}, across = {0, is_by_gram ? rows : width};
  double total = 0;
  for (i64 i = 0; i < down.size; i += TILE) {
    for (i64 j = 0; j < across.size; j += TILE) {
      const Range first = down.from(i, TILE), second = across.from(j, TILE);
      const auto product = [&](Real* to, const Matrix& x, const Matrix& y) {
        multiply(matrix(to, first.size, second.size, second.size), OVERWRITE, x.some_rows(first), y.some_columns(second));
      };
      if (is_by_gram) product(tiles[0], a, a.T()), product(tiles[1], b, b.T());
      else product(tiles[0], a.T(), b);
      for (i64 k = 0; k < first.size * second.size; ++k) total += double(tiles[0][k]) * tiles[is_by_gram][k];
    }
  }
  return fabs(total);
}

template class Multiplier<float>;
template class Multiplier<double>;
