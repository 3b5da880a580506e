// Views of matrices in any dtype and layout, and their products.
#pragma once

#include <algorithm>
#include <vector>

#include "registers.h"

constexpr i64 ceil_div(i64 x, i64 step) { return (x + step - 1) / step; }
constexpr i64 round_up(i64 x, i64 step) { return ceil_div(x, step) * step; }

struct Range {
  i64 start, size;

  i64 end() const { return start + size; }

  // At most `most` values, from the one at `offset` on.
  Range from(i64 offset, i64 most) const { return {start + offset, std::min(most, size - offset)}; }

  // One of `count` nearly equal pieces, cut at multiples of `grain`.
  Range piece(i64 index, i64 count, i64 grain = 1) const {
    const auto cut = [&](i64 i) {
      return std::min(size, ceil_div(size, grain) * i / count * grain);
    };
    return {start + cut(index), cut(index + 1) - cut(index)};
  }
};

struct Axis {
  i64 size, stride;            // The stride is in bytes.
  const i64* picks = nullptr;  // If given, position i stands for picks[i].

  INLINE i64 offset(i64 i) const { return stride * (picks ? picks[i] : i); }
};

struct Matrix {
  char* data;
  Dtype dtype;
  Axis rows, columns;

  INLINE char* at(i64 row, i64 column = 0) const {
    return data + rows.offset(row) + columns.offset(column);
  }

  INLINE bool has_dense_rows() const { return !columns.picks && columns.stride == bytes(dtype); }

  Matrix T() const { return {data, dtype, columns, rows}; }

  Matrix some_rows(Range range) const {
    if (rows.picks)
      return {data, dtype, {range.size, rows.stride, rows.picks + range.start}, columns};
    return {data + range.start * rows.stride, dtype, {range.size, rows.stride}, columns};
  }

  Matrix some_columns(Range range) const { return T().some_rows(range).T(); }

  Matrix picked(const std::vector<i64>& picks) const {
    return {data, dtype, {i64(picks.size()), rows.stride, picks.data()}, columns};
  }
};

inline Matrix matrix(const void* data, Dtype dtype, i64 rows, i64 columns, i64 stride) {
  char* start = static_cast<char*>(const_cast<void*>(data));
  return {start, dtype, {rows, stride * bytes(dtype)}, {columns, bytes(dtype)}};
}

template <class Real> Matrix matrix(const Real* data, i64 rows, i64 columns, i64 stride) {
  return matrix(data, DTYPE<Real>, rows, columns, stride);
}

// A tensor [sets, count, rows, columns] as operands.py describes it. Strides are in elements.
struct Stack {
  char* data;  // Null if there is none.
  Dtype dtype;
  i64 shape[4], strides[4];

  Matrix operator()(i64 set = 0, i64 index = 0) const {
    const i64 size = bytes(dtype);
    char* start = data + size * (set * strides[0] + index * strides[1]);
    return {start, dtype, {shape[2], size * strides[2]}, {shape[3], size * strides[3]}};
  }
};

// Between a matrix and an array whose rows are padded to whole registers. Reading fills that
// padding with zeros, and further rows too, up to `count`.
template <class Real> void read_rows(Real* to, i64 stride, const Matrix& from, i64 count = 0);
template <class Real> void write_rows(const Matrix& to, const Real* from, i64 stride);

// The columns that a product takes at once. A result is best cut at its multiples.
template <class Real> constexpr i64 PANEL = 2 * WIDTH<Real>;

enum Mode { OVERWRITE, ADD };
enum Need : i64 { NOTHING, GRADIENT, SQUARES };

// Where a weight's gradient goes: its matrices one after another, or for each a double.
struct Gradient {
  Need need;
  void* data;
  Dtype dtype;
};

// Memory that will be wanted soon. A product asks for it bit by bit, while it has arithmetic to do.
class Lookahead {
 public:
  // Only the last few count, and only if they are compact. The latest is fetched first.
  void expect(const Matrix& m) {
    const i64 size = m.rows.size * m.columns.size * bytes(m.dtype);
    if (!size || size > MOST_BYTES) return;
    const char *first = m.at(0, 0), *last = m.at(m.rows.size - 1, m.columns.size - 1);
    if (last < first || last - first >= 2 * size) return;
    if (count == MOST) std::copy(spans + 1, spans + count--, spans);
    spans[count++] = {first, last};
  }

  // Where the next `size` bytes start, or null.
  INLINE const char* take(i64 size) {
    if (!count) return nullptr;
    auto& [next, last] = spans[count - 1];
    if (last - next < size) return --count, next;
    return (next += size) - size;
  }

 private:
  static constexpr i64 MOST = 3, MOST_BYTES = 1 << 17;
  struct {
    const char *next, *last;
  } spans[MOST];
  int count = 0;
};

// What a thread needs to multiply. The order of a result's sum depends only on its length, and on
// whether the product has few rows.
template <class Real> class Multiplier {
 public:
  // The rows of `c` must be dense. If they are one thread's share of more, `all_rows` says of how
  // many, so that the number of threads changes no bit.
  void multiply(const Matrix& c, Mode mode, const Matrix& a, const Matrix& b, i64 all_rows = 0);

  // Some rows and columns of a gradient's matrix, a.T() * b; or the sum of all its squares.
  void fill(const Gradient& gradient, i64 index, Range rows, Range columns, const Matrix& a,
            const Matrix& b);

  Lookahead ahead;

 private:
  static constexpr i64 DEPTH = 256, COLUMNS = 256, STRIP = 48, TILE = 256, FEW_ROWS = 6;

  void multiply_block(const Matrix& c, Mode mode, const Matrix& a, const Matrix& b);
  void multiply_few(const Matrix& c, Mode mode, const Matrix& a, const Matrix& b);
  void pack(const Matrix& b);
  double squares(const Matrix& a, const Matrix& b);

  static_assert(COLUMNS <= TILE && PANEL<Real> <= STRIP);
  alignas(64) Real panels[DEPTH * COLUMNS];
  alignas(64) Real strip[DEPTH * STRIP];
  alignas(64) Real tiles[2 * TILE * TILE];
};
