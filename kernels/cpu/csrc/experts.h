// What the experts' forward and backward pass share. Each has two stages. The first takes tiles of
// rows to their hidden units. In the second, each piece of a result has one owner, who adds its
// terms in order.
#pragma once

#include "formula.h"
#include "team.h"

// As experts.py lays it out. Tokens and rows are numbered across batches.
struct Experts {
  Threads threads;
  Formula formula;
  i64 batches, tokens, choices, rows;  // The last three are those of one batch.
  const void* weights;
  const int32_t *sources, *offsets;
  Stack x, up, up_bias, down, down_bias, pre;
  void* hidden;  // Room for each row's hidden units times its routing weight, if they are wanted.
};

// Rows of one expert, and some of its hidden units.
struct Tile {
  static constexpr i64 ROWS = 512, UNITS = 256;
  i64 set, expert;
  Range rows, units;
};

// Into how many pieces a set's tokens are cut, and their columns.
struct Cuts {
  i64 tokens, columns;
};

// A pass lists the rows by set of weights, then by expert, then by batch. So batches that share
// their weights make one group for each expert. Its matrices have their rows in that order.
template <class Real> struct Pass {
  struct Desk : Multiplier<Real> {
    Interpreter<Real> interpreter;
    std::vector<i64> rows, tokens;
    alignas(64) Real tile[Tile::ROWS * 2 * Tile::UNITS];
  };

  const Experts& a;
  const i64 sets = a.up.shape[0], experts = a.up.shape[1], units = a.down.shape[3];
  const i64 sharing = a.batches / sets;
  const Real one = 1;
  Team<Desk> team{a.threads, work()};
  std::vector<i64> starts, rows, tokens;
  std::vector<Real> scales;

  explicit Pass(const Experts& a) : a(a) {
    const i64 most = a.batches * a.rows;
    rows.reserve(most), tokens.reserve(most), scales.reserve(most);
    for (i64 group = 0; group < sets * experts; ++group)
      for (i64 i = 0; i < sharing; ++i) list(group / experts * sharing + i, group % experts);
    starts.push_back(rows.size());
  }

  // The rows that an expert has in some batches, which share their weights.
  Range group(Range batches, i64 expert) const {
    const i64 set = batches.start / sharing;
    const i64 first = (set * experts + expert) * sharing + batches.start % sharing;
    return {starts[first], starts[first + batches.size] - starts[first]};
  }

  Range group(i64 set, i64 expert) const { return group({set * sharing, sharing}, expert); }

  Matrix by_token(const Stack& m) const { return m().picked(tokens); }
  Matrix by_row(const Stack& m) const { return m().picked(rows); }
  Matrix hidden() const { return matrix(static_cast<Real*>(a.hidden), rows.size(), units, units); }
  Matrix scale() const { return matrix(scales.data(), rows.size(), 1, 1); }
  Matrix ones() const { return matrix(&one, rows.size(), 1, 0); }

  // The columns of a pre-activation that hold one part of some units.
  Matrix part(const Matrix& pre, i64 index, Range of) const {
    const i64 each = pre.columns.size / a.formula.parts;
    if (!a.formula.alternates) return pre.some_columns({index * each + of.start, of.size});
    Matrix every_other = pre.some_columns({2 * of.start + index, of.size});
    every_other.columns.stride *= 2;
    return every_other;
  }

  // The first stage, which reads `weight`. Only a tile's rows may depend on the number of threads,
  // and never so far as to make them few.
  template <class Task> void for_each_tile(const Stack& weight, Task task) {
    const i64 share = ceil_div(rows.size() * ceil_div(units, Tile::UNITS), 4 * team.size);
    const i64 most = team.size == 1 ? Tile::ROWS : std::clamp(share, Tile::ROWS / 8, Tile::ROWS);
    std::vector<Tile> tiles;
    for (i64 set = 0; set < sets; ++set) {
      for (i64 expert = 0; expert < experts; ++expert) {
        const Range all = group(set, expert), width = {0, units};
        for (i64 i = 0, pieces = ceil_div(all.size, most); i < pieces; ++i)
          for (i64 j = 0; j < units; j += Tile::UNITS)
            tiles.push_back({set, expert, all.piece(i, pieces), width.from(j, Tile::UNITS)});
      }
    }
    // A thread takes a run of tiles, so that it knows which weights come next.
    const i64 count = tiles.size(), runs = std::min(count, 16 * team.size);
    team.for_each(runs, [&](Desk& desk, i64 run) {
      const Range own = Range{0, count}.piece(run, runs);
      for (i64 i = own.start; i < own.end(); ++i) {
        if (i + 1 < own.end()) desk.ahead.expect(weight(tiles[i + 1].set, tiles[i + 1].expert));
        if (a.hidden) desk.ahead.expect(hidden().some_rows(tiles[i].rows));
        if (a.pre.data) desk.ahead.expect(by_row(a.pre).some_rows(tiles[i].rows));
        task(desk, tiles[i]);
      }
    });
  }

  // Run the formula on a few rows of a tile at a time, which the interpreter holds `span` apart.
  // `read(to, span, rows, index)` gives it a part, and `finish(rows, span)` may use its results.
  template <class Read, class Finish>
  void activate(Desk& desk, const Tile& tile, Read read, Finish finish) const {
    static_assert(Tile::UNITS <= Interpreter<Real>::BLOCK);
    Interpreter<Real>& interpreter = desk.interpreter;
    const i64 span = round_up(tile.units.size, WIDTH<Real>), step = interpreter.BLOCK / span;
    interpreter.prepare(a.formula);
    for (i64 i = 0; i < tile.rows.size; i += step) {
      const Range some = tile.rows.from(i, step);
      for (i64 index = 0; index < a.formula.parts; ++index)
        read(interpreter.value(index), span, some, index);
      interpreter.run(a.formula, some.size * span);
      const Real* value = interpreter.value(a.formula.results[0]);
      for (i64 row = some.start; a.hidden && row < some.end(); ++row, value += span) {
        Real* to = static_cast<Real*>(a.hidden) + row * units + tile.units.start;
        map(to, value, value, tile.units.size,
            [scale = scales[row]](auto x, auto) { return scale * x; });
      }
      finish(some, span);
    }
  }

  // A piece for each thread. Cutting the tokens reads the weights again, and cutting the columns
  // reads the rows again.
  Cuts cuts(i64 width) const {
    const i64 pieces = ceil_div(team.size, sets), mean = ceil_div(rows.size(), sets * experts);
    const auto cost = [&](Cuts c) { return c.tokens * width + c.columns * mean; };
    Cuts best = {pieces, 1};
    for (i64 n = 2; n <= pieces && n * PANEL<Real> <= width; ++n)
      if (pieces % n == 0 && cost({pieces / n, n}) < cost(best)) best = {pieces / n, n};
    return best;
  }

  // Fill one piece of `total`, which has a row for each token. `terms(add, set, expert)` calls
  // `add(listed rows, matrix)` for each product that an expert gives, chiefly with its `weight`.
  template <class Terms>
  void combine(Desk& desk, const Matrix& total, const Stack& weight, Cuts cuts, i64 piece,
               Terms terms) const {
    const i64 set = piece / (cuts.tokens * cuts.columns), count = sharing * a.tokens;
    const Range own =
        Range{set * count, count}.piece(piece / cuts.columns % cuts.tokens, cuts.tokens);
    const Range columns =
        Range{0, total.columns.size}.piece(piece % cuts.columns, cuts.columns, PANEL<Real>);
    for (i64 token = own.start; token < own.end(); ++token)
      std::memset(total.at(token, columns.start), 0, columns.size * sizeof(Real));
    for (i64 expert = 0; expert < experts; ++expert) {
      const Range all = group(set, expert);
      const auto add = [&](const Matrix& left, const Matrix& right) {
        desk.rows.clear(), desk.tokens.clear();
        for (i64 i = all.start; i < all.end(); ++i) {
          if (tokens[i] < own.start || tokens[i] >= own.end()) continue;
          desk.rows.push_back(left.rows.picks ? left.rows.picks[i] : i);
          desk.tokens.push_back(tokens[i]);
        }
        const Matrix sums = total.some_columns(columns).picked(desk.tokens);
        desk.multiply(sums, ADD, left.picked(desk.rows), right.some_columns(columns), all.size);
      };
      if (!all.size) continue;
      if (expert + 1 < experts) desk.ahead.expect(weight(set, expert + 1));
      terms(add, set, expert);
    }
  }

 private:
  // Reading an expert takes about as long as multiplying eight rows by it.
  double work() const {
    const double count = a.batches * a.rows, groups = sets * experts;
    return (count + 8 * std::min(count, groups)) * a.up.shape[2] * a.up.shape[3];
  }

  void list(i64 batch, i64 expert) {
    const int32_t* bounds = a.offsets + batch * (experts + 1) + expert;
    const Real* weights = static_cast<const Real*>(a.weights) + batch * a.tokens * a.choices;
    starts.push_back(rows.size());
    for (i64 row = batch * a.rows + bounds[0]; row < batch * a.rows + bounds[1]; ++row) {
      rows.push_back(row), scales.push_back(weights[a.sources[row]]);
      tokens.push_back(batch * a.tokens + a.sources[row] / int32_t(a.choices));
    }
  }
};

template <class Real> using DeskOf = typename Pass<Real>::Desk;
