// The experts' forward and backward pass, each in two stages. The first takes tiles of rows to their
// hidden units. In the second, each tile of a result has one owner, who adds its terms in order.
#include "formula.h"

// As experts.py lays them out. Tokens and rows are numbered across batches.
struct Experts {
  Threads threads;
  Formula formula;
  i64 batches, tokens, choices, rows;  // The last three are those of one batch.
  const void* weights;
  const int32_t *sources, *offsets;
  Stack x, up, up_bias, down, down_bias, pre;
  void* hidden;  // Room for each row's hidden units, times its routing weight.
};

struct ExpertsForward {
  Experts of;
  Stack y;
};

struct ExpertsBackward {
  Experts of;
  Stack d_y, d_pre, d_x;
  void* d_weights;
  i64 kept;  // The batches that have gradients of their own.
  struct {
    Need need;
    void* data;
  } d_up, d_up_bias, d_down, d_down_bias;
};

namespace {

constexpr i64 TILE_ROWS = 512, TILE_UNITS = 256;

template <class Real> struct Desk : Multiplier<Real> {
  Interpreter<Real> interpreter;
  std::vector<i64> rows, tokens;
  alignas(64) Real tile[TILE_ROWS * 2 * TILE_UNITS];
};

// Rows of one expert, and some of its hidden units.
struct Tile {
  i64 set, expert;
  Range rows, units;
};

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

// What both passes share. It lists the rows by set of weights, then expert, then batch, so that
// batches which share their weights make one group for each expert. `hidden` is in that order.
template <class Real> class Pass {
 protected:
  explicit Pass(const Experts& a)
      : a(a), sets(a.up.shape[0]), experts(a.up.shape[1]), sharing(a.batches / sets), units(a.down.shape[3]),
        team(a.threads, work(a)) {
    rows.reserve(a.batches * a.rows), tokens.reserve(rows.capacity()), scales.reserve(rows.capacity());
    for (i64 group = 0; group < sets * experts; ++group)
      for (i64 member = 0; member < sharing; ++member) list(group / experts * sharing + member, group % experts);
    starts.push_back(rows.size());
  }

  // The rows that an expert has in some batches, which share their weights.
  Range group(Range batches, i64 expert) const {
    const i64 first = (batches.start / sharing * experts + expert) * sharing + batches.start % sharing;
    return {starts[first], starts[first + batches.size] - starts[first]};
  }

  Range group(i64 set, i64 expert) const { return group({set * sharing, sharing}, expert); }

  // In the list's order.
  Matrix by_token(const Stack& m) const { return m().picked(tokens.data(), tokens.size()); }
  Matrix by_row(const Stack& m) const { return m().picked(rows.data(), rows.size()); }
  Matrix hidden() const { return matrix(static_cast<Real*>(a.hidden), rows.size(), units, units); }
  Matrix scale() const { return matrix(scales.data(), rows.size(), 1, 1); }
  Matrix ones() const { return matrix(&one, rows.size(), 1, 0); }

  // The columns of a pre-activation that hold one part of some units.
  Matrix part(const Matrix& pre, i64 index, Range of) const {
    if (!a.formula.alternates)
      return pre.some_columns({index * (pre.columns.size / a.formula.parts) + of.start, of.size});
    Matrix every_other = pre.some_columns({2 * of.start + index, of.size});
    every_other.columns.stride *= 2;
    return every_other;
  }

  // The first stage. A tile's units never depend on the number of threads, since some sums span them.
  template <class Task> void for_each_tile(const Stack& weight, Task task) {
    const i64 slabs = ceil_div(units, TILE_UNITS);
    const i64 share = ceil_div(rows.size() * slabs, 4 * team.size);
    const i64 most = team.size == 1 ? TILE_ROWS : std::clamp(share, TILE_ROWS / 8, TILE_ROWS);
    std::vector<Tile> tiles;
    for (i64 set = 0; set < sets; ++set) {
      for (i64 expert = 0; expert < experts; ++expert) {
        const Range all = group(set, expert);
        for (i64 i = 0, pieces = ceil_div(all.size, most); i < pieces; ++i)
          for (i64 j = 0; j < units; j += TILE_UNITS)
            tiles.push_back({set, expert, all.piece(i, pieces), Range{0, units}.from(j, TILE_UNITS)});
      }
    }
    // A thread takes a run of tiles, so that it knows which weights come next.
    const i64 runs = std::min<i64>(tiles.size(), 16 * team.size);
    team.for_each(runs, [&](Desk<Real>& desk, i64 run) {
      const Range own = Range{0, i64(tiles.size())}.piece(run, runs);
      for (i64 i = own.start; i < own.end(); ++i) {
        if (i + 1 < own.end()) desk.ahead.expect(weight(tiles[i + 1].set, tiles[i + 1].expert));
        if (a.hidden) desk.ahead.expect(hidden().some_rows(tiles[i].rows));
        if (a.pre.data) desk.ahead.expect(by_row(a.pre).some_rows(tiles[i].rows));
        task(desk, tiles[i]);
      }
    });
  }

  // Run the formula on a few rows of a tile at a time. `read_part(to, span, rows, p)` gives its operands, and
  // `finish(rows, span)` finds its results, whose rows are `span` apart.
  template <class Read, class Finish> void activate(Desk<Real>& desk, const Tile& tile, Read read_part, Finish finish) {
    const i64 span = round_up(tile.units.size, WIDTH<Real>), step = Interpreter<Real>::BLOCK / span;
    desk.interpreter.prepare(a.formula);
    for (i64 i = 0; i < tile.rows.size; i += step) {
      const Range some = tile.rows.from(i, step);
      for (i64 p = 0; p < a.formula.parts; ++p) read_part(desk.interpreter.value(p), span, some, p);
      desk.interpreter.run(a.formula, some.size * span);
      finish(some, span);
    }
  }

  void keep_hidden(Desk<Real>& desk, const Tile& tile, Range some, i64 span) const {
    const Real* value = desk.interpreter.value(a.formula.results[0]);
    for (i64 row = some.start; row < some.end(); ++row, value += span) {
      Real* to = static_cast<Real*>(a.hidden) + row * units + tile.units.start;
      const Real scale = scales[row];
      i64 j = 0;
      for (; j + WIDTH<Real> <= tile.units.size; j += WIDTH<Real>) set(to + j, scale * get(value + j));
      for (; j < tile.units.size; ++j) to[j] = scale * value[j];
    }
  }

  // How a result for each token is cut. Cutting its tokens reads the weights again, and cutting its
  // columns reads the rows again.
  struct Cuts {
    i64 tokens, columns;
  };

  Cuts cuts(i64 width) const {
    const i64 pieces = ceil_div(team.size, sets), mean = ceil_div(rows.size(), sets * experts);
    const auto cost = [&](Cuts c) { return c.tokens * width + c.columns * mean; };
    Cuts best = {pieces, 1};
    for (i64 n = 2; n <= pieces && n * Multiplier<Real>::PANEL <= width; ++n)
      if (pieces % n == 0 && cost({pieces / n, n}) < cost(best)) best = {pieces / n, n};
    return best;
  }

  // Fill one piece of `total`. `terms(add, set, expert)` calls `add(left, right)` for each product
  // of the listed rows and an expert's matrix that belongs in it.
  template <class Terms> void combine(Desk<Real>& desk, const Matrix& total, const Stack& weight, Cuts cuts, i64 index, Terms terms) const {
    const i64 set = index / (cuts.tokens * cuts.columns), count = sharing * a.tokens;
    const Range own = Range{set * count, count}.piece(index / cuts.columns % cuts.tokens, cuts.tokens);
    const Range columns = Range{0, total.columns.size}.piece(index % cuts.columns, cuts.columns, desk.PANEL);
    for (i64 token = own.start; token < own.end(); ++token)
      std::memset(total.at(token, columns.start), 0, columns.size * sizeof(Real));
    for (i64 expert = 0; expert < experts; ++expert) {
      const Range all = group(set, expert);
      const auto add = [&](const Matrix& left, const Matrix& right) {
        desk.rows.clear(), desk.tokens.clear();
        for (i64 i = all.start; i < all.end(); ++i) {
          if (tokens[i] < own.start || tokens[i] >= own.end()) continue;
          desk.rows.push_back(left.rows.picks ? left.rows.picks[i] : i), desk.tokens.push_back(tokens[i]);
        }
        const Matrix sums = total.some_columns(columns).picked(desk.tokens.data(), desk.tokens.size());
        desk.multiply(sums, ADD, left.picked(desk.rows.data(), desk.rows.size()), right.some_columns(columns), all.size);
      };
      if (expert + 1 < experts) desk.ahead.expect(weight(set, expert + 1));
      if (all.size) terms(add, set, expert);
    }
  }

  const Experts& a;
  const i64 sets, experts, sharing, units;
  const Real one = 1;
  Team<Desk<Real>> team;
  std::vector<i64> starts, rows, tokens;
  std::vector<Real> scales;

 private:
  // Reading an expert takes about as long as multiplying eight rows by it.
  static double work(const Experts& a) {
    const double rows = a.batches * a.rows, groups = a.up.shape[0] * a.up.shape[1];
    return (rows + 8 * std::min(rows, groups)) * a.up.shape[2] * a.up.shape[3];
  }

  void list(i64 batch, i64 expert) {
    const int32_t* bounds = a.offsets + batch * (experts + 1) + expert;
    const Real* weights = static_cast<const Real*>(a.weights) + batch * a.tokens * a.choices;
    starts.push_back(rows.size());
    for (i64 row = batch * a.rows + bounds[0]; row < batch * a.rows + bounds[1]; ++row) {
      rows.push_back(row), scales.push_back(weights[a.sources[row]]);
      tokens.push_back(batch * a.tokens + uint32_t(a.sources[row]) / uint32_t(a.choices));
    }
  }
};

template <class Real> struct Forward : Pass<Real> {
  using Pass<Real>::a, Pass<Real>::team;

  explicit Forward(const ExpertsForward& call) : Pass<Real>(call.of) {
    this->for_each_tile(a.up, [&](Desk<Real>& desk, const Tile& tile) { go_up(desk, tile); });
    const auto cuts = this->cuts(call.y.shape[3]);
    team.for_each(this->sets * cuts.tokens * cuts.columns, [&](Desk<Real>& desk, i64 i) {
      this->combine(desk, call.y(), a.down, cuts, i, [&](auto add, i64 set, i64 expert) {
        add(this->hidden(), a.down(set, expert).T());
        if (a.down_bias.data) add(this->scale(), a.down_bias(set, expert));
      });
    });
  }

  void go_up(Desk<Real>& desk, const Tile& tile) {
    const i64 parts = a.formula.parts, width = parts * tile.units.size;
    const Matrix pre = matrix(desk.tile, tile.rows.size, width, width);
    // The tile's columns of the pre-activation are one run, or one in each half.
    const i64 runs = a.formula.alternates || tile.units.size == this->units ? 1 : parts;
    for (i64 run = 0; run < runs; ++run) {
      const Range columns = {run * this->units + parts / runs * tile.units.start, width / runs};
      const Matrix sums = pre.some_columns({run * columns.size, columns.size});
      const auto multiply = [&](Mode mode, const Matrix& left, const Matrix& right) {
        desk.multiply(sums, mode, left.some_rows(tile.rows), right.some_columns(columns));
      };
      multiply(OVERWRITE, this->by_token(a.x), a.up(tile.set, tile.expert).T());
      if (a.up_bias.data) multiply(ADD, this->ones(), a.up_bias(tile.set, tile.expert));
    }
    const auto operand = [&](Real* to, i64 span, Range some, i64 index) {
      const Matrix rows = pre.some_rows({some.start - tile.rows.start, some.size});
      read_rows(to, span, this->part(rows, index, {0, tile.units.size}));
      if constexpr (std::is_same_v<Real, float>) {  // The backward pass will see them rounded.
        for (i64 i = 0; a.x.dtype != FLOAT32 && i < some.size * span; i += LANES)
          set(to + i, nearest<float>(a.x.dtype, get(to + i)));
      }
      if (a.pre.data) write_rows(this->part(this->by_row(a.pre).some_rows(some), index, tile.units), to, span);
    };
    this->activate(desk, tile, operand, [&](Range some, i64 span) { this->keep_hidden(desk, tile, some, span); });
  }
};

template <class Real> struct Backward : Pass<Real> {
  using Pass<Real>::a, Pass<Real>::team, Pass<Real>::rows;

  // A weight's gradient is left.T() * right, over the rows of its group.
  struct Gradient {
    Need need;
    void* data;
    Matrix left, right;
  };

  struct Piece {
    const Gradient& of;
    i64 group;
    Range rows, columns;
  };

  const ExpertsBackward& b;
  const i64 shares;
  std::vector<Real> dots;  // Each row's shares of its routing weight's gradient: the bias's is last.

  explicit Backward(const ExpertsBackward& b)
      : Pass<Real>(b.of), b(b), shares(ceil_div(this->units, TILE_UNITS) + 1), dots(rows.size() * shares) {
    this->for_each_tile(a.down, [&](Desk<Real>& desk, const Tile& tile) { pull_back(desk, tile); });
    if (b.d_weights) add_up_dots();

    const Matrix d_y = this->by_token(b.d_y), d_pre = this->by_row(b.d_pre);
    const Gradient gradients[] = {
        {b.d_up.need, b.d_up.data, d_pre, this->by_token(a.x)},
        {b.d_down.need, b.d_down.data, d_y, this->hidden()},
        {b.d_up_bias.need, b.d_up_bias.data, this->ones(), d_pre},
        {b.d_down_bias.need, b.d_down_bias.data, this->scale(), d_y},
    };
    std::vector<Piece> pieces;
    for (i64 group = 0; group < b.kept * this->experts; ++group)
      for (const Gradient& gradient : gradients) cut(gradient, group, pieces);

    // The tokens' gradient has the largest pieces, so it goes first.
    const auto cuts = this->cuts(b.d_x.shape[3]);
    const i64 first = b.d_x.data ? this->sets * cuts.tokens * cuts.columns : 0;
    team.for_each(first + pieces.size(), [&](Desk<Real>& desk, i64 i) {
      if (i >= first) return fill(desk, pieces[i - first]);
      this->combine(desk, b.d_x(), a.up, cuts, i, [&](auto add, i64 set, i64 expert) { add(d_pre, a.up(set, expert)); });
    });
  }

  void pull_back(Desk<Real>& desk, const Tile& tile) {
    const i64 count = tile.units.size, stride = round_up(count, WIDTH<Real>);
    const Matrix d_out = this->by_token(b.d_y).some_rows(tile.rows);
    const Matrix down = a.down(tile.set, tile.expert).some_columns(tile.units);
    desk.multiply(matrix(desk.tile, tile.rows.size, count, stride), OVERWRITE, d_out, down);
    if (b.d_weights && a.down_bias.data && tile.units.start == 0) {
      const Matrix share = matrix(&dots[shares - 1], rows.size(), 1, shares).some_rows(tile.rows);
      desk.multiply(share, OVERWRITE, d_out, a.down_bias(tile.set, tile.expert).T());
    }
    const auto part = [&](const Stack& of, Range some, i64 index) {
      return this->part(this->by_row(of).some_rows(some), index, tile.units);
    };
    const auto operand = [&](Real* to, i64 span, Range some, i64 index) { read_rows(to, span, part(a.pre, some, index)); };
    this->activate(desk, tile, operand, [&](Range some, i64 span) {
      const auto result = [&](i64 index) { return desk.interpreter.value(a.formula.results[index]); };
      const Real* d_hidden = desk.tile + (some.start - tile.rows.start) * span;
      if (a.hidden) this->keep_hidden(desk, tile, some, span);
      for (i64 i = 0; b.d_weights && i < some.size; ++i)
        dots[(some.start + i) * shares + tile.units.start / TILE_UNITS] = dot(d_hidden + i * span, result(0) + i * span, count);
      Real* d_part = desk.interpreter.value(a.formula.parts + a.formula.count);
      for (i64 index = 0; b.d_pre.data && index < a.formula.parts; ++index) {
        const Real* slope = result(1 + index);
        for (i64 i = 0; i < some.size; ++i) {
          const Real scale = this->scales[some.start + i];
          for (i64 j = i * span; j < (i + 1) * span; j += WIDTH<Real>) set(d_part + j, scale * get(d_hidden + j) * get(slope + j));
        }
        write_rows(part(b.d_pre, some, index), d_part, span);
      }
    });
  }

  void add_up_dots() const {
    Real* d_weights = static_cast<Real*>(b.d_weights);
    std::fill_n(d_weights, a.batches * a.tokens * a.choices, 0);
    for (size_t i = 0; i < rows.size(); ++i) {
      const i64 assignment = rows[i] / a.rows * a.tokens * a.choices + a.sources[rows[i]];
      for (i64 k = 0; k < shares; ++k) d_weights[assignment] += dots[i * shares + k];
    }
  }

  static void cut(const Gradient& gradient, i64 group, std::vector<Piece>& pieces) {
    constexpr i64 TILE = Multiplier<Real>::TILE;
    const Range height = {0, gradient.left.columns.size}, width = {0, gradient.right.columns.size};
    if (gradient.need == SQUARES) pieces.push_back({gradient, group, height, width});
    for (i64 i = 0; gradient.need == GRADIENT && i < height.size; i += 4 * TILE)
      for (i64 j = 0; j < width.size; j += TILE) pieces.push_back({gradient, group, height.from(i, 4 * TILE), width.from(j, TILE)});
  }

  void fill(Desk<Real>& desk, const Piece& piece) const {
    const i64 summed = a.batches / b.kept;
    const Range own = this->group({piece.group / this->experts * summed, summed}, piece.group % this->experts);
    const Matrix left = piece.of.left.some_rows(own), right = piece.of.right.some_rows(own);
    if (piece.of.need == SQUARES) {
      static_cast<double*>(piece.of.data)[piece.group] = desk.squares(left, right);
      return;
    }
    const i64 height = left.columns.size, width = right.columns.size;
    const Matrix all = matrix(piece.of.data, a.x.dtype, b.kept * this->experts * height, width, width);
    const Matrix result = all.some_rows({piece.group * height + piece.rows.start, piece.rows.size});
    desk.ahead.expect(result);
    desk.multiply(result.some_columns(piece.columns), OVERWRITE, left.T().some_rows(piece.rows), right.some_columns(piece.columns));
  }
};

}  // namespace

extern "C" bool puremoe_experts_forward(const ExpertsForward& call) {
  return computing_in(call.of.x.dtype, [&](auto zero) { Forward<decltype(zero)>{call}; });
}

extern "C" bool puremoe_experts_backward(const ExpertsBackward& call) {
  return computing_in(call.of.x.dtype, [&](auto zero) { Backward<decltype(zero)>{call}; });
}
