// The experts' forward and backward pass. reference/experts.py defines both.
#include "experts.h"

struct ExpertsForward {
  Experts of;
  Stack y;
};

struct ExpertsBackward {
  Experts of;
  Stack d_y, d_pre, d_x;
  void* d_weights;
  i64 kept;  // The batches whose weights have gradients of their own.
  Gradient d_up, d_up_bias, d_down, d_down_bias;
};

namespace {

template <class Real> void go_up(const Pass<Real>& pass, DeskOf<Real>& desk, const Tile& tile) {
  const Experts& a = pass.a;
  const i64 parts = a.formula.parts, width = parts * tile.units.size;
  const Matrix pre = matrix(desk.tile, tile.rows.size, width, width);
  // The tile's columns of the pre-activation are one run, or one in each half.
  const i64 runs = a.formula.alternates || tile.units.size == pass.units ? 1 : parts;
  for (i64 run = 0; run < runs; ++run) {
    const Range columns = {run * pass.units + parts / runs * tile.units.start, width / runs};
    const Matrix sums = pre.some_columns({run * columns.size, columns.size});
    const auto multiply = [&](Mode mode, const Matrix& left, const Matrix& right) {
      desk.multiply(sums, mode, left.some_rows(tile.rows), right.some_columns(columns));
    };
    multiply(OVERWRITE, pass.by_token(a.x), a.up(tile.set, tile.expert).T());
    if (a.up_bias.data) multiply(ADD, pass.ones(), a.up_bias(tile.set, tile.expert));
  }

  const auto read = [&](Real* to, i64 span, Range some, i64 index) {
    const Matrix rows = pre.some_rows({some.start - tile.rows.start, some.size});
    read_rows(to, span, pass.part(rows, index, {0, tile.units.size}));
    if constexpr (std::is_same_v<Real, float>) {  // The backward pass will see them rounded.
      for (i64 i = 0; a.x.dtype != FLOAT32 && i < some.size * span; i += LANES)
        set(to + i, nearest<float>(a.x.dtype, get(to + i)));
    }
    if (!a.pre.data) return;
    write_rows(pass.part(pass.by_row(a.pre).some_rows(some), index, tile.units), to, span);
  };
  pass.activate(desk, tile, read, [](Range, i64) {});
}

template <class Real> void forward(const ExpertsForward& call) {
  const Experts& a = call.of;
  Pass<Real> pass(a);
  pass.for_each_tile(a.up, [&](auto& desk, const Tile& tile) { go_up(pass, desk, tile); });
  const Cuts cuts = pass.cuts(call.y.shape[3]);
  pass.team.for_each(pass.sets * cuts.tokens * cuts.columns, [&](auto& desk, i64 piece) {
    pass.combine(desk, call.y(), a.down, cuts, piece, [&](auto add, i64 set, i64 expert) {
      add(pass.hidden(), a.down(set, expert).T());
      if (a.down_bias.data) add(pass.scale(), a.down_bias(set, expert));
    });
  });
}

template <class Real> Real dot(const Real* x, const Real* y, i64 count) {
  constexpr int N = WIDTH<Real>, RUNS = Sums<Real>::RUNS;
  Sums<Real> sums;
  i64 i = 0;
  for (; i + RUNS <= count; i += RUNS)
    for (int k = 0; k < RUNS / N; ++k) sums.add(k, get(x + i + k * N), get(y + i + k * N));
  Real total = sums.total();
  for (; i < count; ++i) total += x[i] * y[i];
  return total;
}

// A row of `shares` has the terms of a routing weight's gradient: the bias's, and one for each
// tile.
template <class Real>
void pull_back(const Pass<Real>& pass, const ExpertsBackward& b, const Matrix& shares,
               DeskOf<Real>& desk, const Tile& tile) {
  const Experts& a = b.of;
  const i64 count = tile.units.size;
  const Matrix d_out = pass.by_token(b.d_y).some_rows(tile.rows);
  desk.multiply(matrix(desk.tile, tile.rows.size, count, round_up(count, WIDTH<Real>)), OVERWRITE,
                d_out, a.down(tile.set, tile.expert).some_columns(tile.units));
  if (b.d_weights && a.down_bias.data && tile.units.start == 0) {
    const Matrix share = shares.some_rows(tile.rows).some_columns({0, 1});
    desk.multiply(share, OVERWRITE, d_out, a.down_bias(tile.set, tile.expert).T());
  }

  const auto part = [&](const Stack& of, Range some, i64 index) {
    return pass.part(pass.by_row(of).some_rows(some), index, tile.units);
  };
  const auto read = [&](Real* to, i64 span, Range some, i64 index) {
    read_rows(to, span, part(a.pre, some, index));
  };
  pass.activate(desk, tile, read, [&](Range some, i64 span) {
    const auto result = [&](i64 i) { return desk.interpreter.value(a.formula.results[i]); };
    const Real* d_hidden = desk.tile + (some.start - tile.rows.start) * span;
    for (i64 i = 0; b.d_weights && i < some.size; ++i) {
      char* share = shares.at(some.start + i, 1 + tile.units.start / Tile::UNITS);
      *reinterpret_cast<Real*>(share) = dot(d_hidden + i * span, result(0) + i * span, count);
    }
    Real* d_part = desk.interpreter.spare(a.formula);
    for (i64 index = 0; b.d_pre.data && index < a.formula.parts; ++index) {
      for (i64 i = 0; i < some.size; ++i) {
        const Real scale = pass.scales[some.start + i];
        map(d_part + i * span, d_hidden + i * span, result(1 + index) + i * span, span,
            [=](auto g, auto slope) { return scale * g * slope; });
      }
      write_rows(part(b.d_pre, some, index), d_part, span);
    }
  });
}

// A weight's gradient is left.T() * right, over the rows of a group.
struct Factors {
  Gradient of;
  Matrix left, right;
};

struct Piece {
  const Factors& factors;
  i64 group;
  Range rows, columns;
};

void cut(const Factors& factors, i64 group, std::vector<Piece>& pieces) {
  constexpr i64 ROWS = 1024, COLUMNS = 256;
  const Range height = {0, factors.left.columns.size}, width = {0, factors.right.columns.size};
  if (factors.of.need == SQUARES) pieces.push_back({factors, group, height, width});
  for (i64 i = 0; factors.of.need == GRADIENT && i < height.size; i += ROWS)
    for (i64 j = 0; j < width.size; j += COLUMNS)
      pieces.push_back({factors, group, height.from(i, ROWS), width.from(j, COLUMNS)});
}

template <class Real> void backward(const ExpertsBackward& b) {
  const Experts& a = b.of;
  Pass<Real> pass(a);
  const i64 count = pass.rows.size(), terms = 1 + ceil_div(pass.units, Tile::UNITS);
  std::vector<Real> shares(count * terms);
  pass.for_each_tile(a.down, [&](auto& desk, const Tile& tile) {
    pull_back(pass, b, matrix(shares.data(), count, terms, terms), desk, tile);
  });
  if (Real* d_weights = static_cast<Real*>(b.d_weights)) {
    std::fill_n(d_weights, a.batches * a.tokens * a.choices, 0);
    for (i64 i = 0; i < count; ++i) {
      const i64 row = pass.rows[i],
                assignment = row / a.rows * a.tokens * a.choices + a.sources[row];
      for (i64 k = 0; k < terms; ++k) d_weights[assignment] += shares[i * terms + k];
    }
  }

  const Matrix d_y = pass.by_token(b.d_y), d_pre = pass.by_row(b.d_pre);
  const Factors gradients[] = {
      {b.d_up, d_pre, pass.by_token(a.x)},
      {b.d_up_bias, pass.ones(), d_pre},
      {b.d_down, d_y, pass.hidden()},
      {b.d_down_bias, pass.scale(), d_y},
  };
  std::vector<Piece> pieces;
  for (i64 group = 0; group < b.kept * pass.experts; ++group)
    for (const Factors& factors : gradients) cut(factors, group, pieces);

  // The tokens' gradient has the largest pieces, so it goes first.
  const Cuts cuts = pass.cuts(b.d_x.shape[3]);
  const i64 first = b.d_x.data ? pass.sets * cuts.tokens * cuts.columns : 0;
  pass.team.for_each(first + pieces.size(), [&](auto& desk, i64 i) {
    const auto terms = [&](auto add, i64 set, i64 expert) { add(d_pre, a.up(set, expert)); };
    if (i < first) return pass.combine(desk, b.d_x(), a.up, cuts, i, terms);
    const auto& [factors, group, rows, columns] = pieces[i - first];
    const i64 summed = a.batches / b.kept;
    const Range own = pass.group({group / pass.experts * summed, summed}, group % pass.experts);
    desk.fill(factors.of, group, rows, columns, factors.left.some_rows(own),
              factors.right.some_rows(own));
  });
}

}  // namespace

extern "C" bool puremoe_experts_forward(const ExpertsForward& call) {
  return has_memory_for(call.of.x.dtype == FLOAT64 ? forward<double> : forward<float>, call);
}

extern "C" bool puremoe_experts_backward(const ExpertsBackward& call) {
  return has_memory_for(call.of.x.dtype == FLOAT64 ? backward<double> : backward<float>, call);
}
