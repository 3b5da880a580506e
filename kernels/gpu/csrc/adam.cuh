// The optimizer's table and arithmetic. The CPU library compiles this file too.
#pragma once

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
#else
#include <math.h>
#define INLINE inline __attribute__((always_inline))
#endif

using i64 = long long;

enum Column { GRAD, PARAM, MU, NU, RESIDUAL, COLUMNS };

// A row of the table. A column that the optimizer does without holds null: SGD has no NU.
struct Leaf {
  i64 end;      // The sizes of this leaf and of all before it, added up.
  i64 size;     // Elements in one member of the batch.
  i64 setting;  // Twice its rate's number, plus 1 if it does not decay.
  i64 shared;   // Bit c: all members of the batch read the same input in column c.
  const char* inputs[COLUMNS];
  char* outputs[COLUMNS - 1];  // No GRAD.
};

// The work of one call: `chunks` pieces for each member of the batch.
struct Work {
  const Leaf* leaves;
  i64 count, chunks;
};

enum Hyper { B1, B2, EPS, EPS_ROOT, UNSCALE, MAX_NORM, DECAY, HYPERS };

struct Recipe {
  const double* hyper;    // For each member, HYPERS of them.
  const double* rates;    // For each member, `width` of them.
  const i64* steps;       // For each member, the steps taken before this one.
  const double* squares;  // For each member, the gradients' squared norm. It may be null.
  i64 width, decoupled, bias_correction, skip_nonfinite;
};

// One piece of one leaf, whose elements take `bytes` each.
struct Chunk {
  const Leaf& leaf;
  i64 member, start;
  int size;

  INLINE bool has(Column c) const { return leaf.inputs[c]; }

  INLINE const char* input(Column c, int bytes) const {
    return leaf.inputs[c] + bytes * (start + (leaf.shared >> c & 1 ? 0 : member * leaf.size));
  }

  INLINE char* output(Column c, int bytes) const {
    return leaf.outputs[c - 1] + bytes * (start + member * leaf.size);
  }
};

// Leaf i starts at chunk i + (the sizes before it) / chunk_size. That leaves it at most one chunk
// to spare, which is empty, and lets one table serve every chunk size.
INLINE Chunk locate(const Work& work, i64 index, unsigned chunk_size) {
  const i64 member = index < work.chunks ? 0 : index / work.chunks;
  const i64 chunk = index - member * work.chunks;
  int low = 0;
  for (int high = work.count - 1; low < high;) {
    const int middle = (low + high) / 2;
    if (work.leaves[middle].end >= (chunk - middle) * chunk_size) high = middle;
    else low = middle + 1;
  }
  const Leaf& leaf = work.leaves[low];
  const i64 start = (chunk - low - (leaf.end - leaf.size) / chunk_size) * chunk_size;
  const i64 rest = leaf.size - start;
  return {leaf, member, start, rest < 0 ? 0 : int(rest < chunk_size ? rest : chunk_size)};
}

// The step of one chunk, computed in Real.
template <class Real> struct Update {
  Real b1, a1, b2, a2, eps, eps_root, grad_scale, l2, rate, shrink;
  bool skip, has_mu, has_nu, has_residual, has_float16_state;

  INLINE Update(const Recipe& recipe, const Chunk& chunk, bool has_float16_state)
      : has_mu(chunk.has(MU)), has_nu(chunk.has(NU)), has_residual(chunk.has(RESIDUAL)),
        has_float16_state(has_float16_state) {
    const double* hyper = recipe.hyper + chunk.member * HYPERS;
    const double lr = recipe.rates[chunk.member * recipe.width + chunk.leaf.setting / 2];
    const double decay = chunk.leaf.setting % 2 ? 0 : hyper[DECAY];
    b1 = hyper[B1], a1 = 1 - hyper[B1], b2 = hyper[B2], a2 = 1 - hyper[B2];
    eps = hyper[EPS], eps_root = hyper[EPS_ROOT], grad_scale = hyper[UNSCALE];
    rate = lr, skip = false;
    if (recipe.squares) {
      const double squares = recipe.squares[chunk.member], norm = sqrt(squares) * hyper[UNSCALE];
      skip = recipe.skip_nonfinite && !isfinite(squares);
      if (norm > hyper[MAX_NORM]) grad_scale = hyper[UNSCALE] * hyper[MAX_NORM] / norm;
    }
    l2 = recipe.decoupled ? 0 : decay;
    shrink = recipe.decoupled ? lr * decay : 0;
    if (recipe.bias_correction) {
      // Both corrections fold into constants. Each is 1 - b^t, in a form that holds for b near 1.
      const Real t = recipe.steps[chunk.member] + 1;
      const Real of_mu = -expm1(t * log1p(-a1)), of_root = sqrt(-expm1(t * log1p(-a2)));
      rate *= of_root / of_mu, eps *= of_root, eps_root *= of_root * of_root;
    }
  }

  // Decay leaves an infinite parameter alone, such as an entry of a mask. It would become NaN.
  template <class Values> static INLINE Values finite_part(Values p) {
    return p * Real(0) == Real(0) ? p : Values{};
  }

  // Below 2^-14 float16 would round a step's share of the second moment away, and the steps would
  // grow without bound. Adding a little over half a unit in the last place rounds it up instead.
  template <class Values> static INLINE Values for_float16(Values v) {
    return v < Real(0x1p-14) ? v + Real(0x1.000004p-25) : v;
  }

  // Values is Real or a vector of them. `mad(a, x, y)` is a * x + y, and `round` gives the nearest
  // that a parameter can hold.
  template <class Values, class Mad, class Root, class Round>
  INLINE void apply(Values g, Values& p, Values& m, Values& v, Values& residual, Mad mad, Root root,
                    Round round) const {
    if (skip) return;
    // A residual that does not round back to its parameter is from before someone else wrote that.
    if (has_residual) p = round(p + residual) == p ? p + residual : p;
    g *= grad_scale;
    const Values decays = finite_part(p);
    if (l2) g += l2 * decays;
    Values direction = g;
    if (has_nu) {
      m = mad(b1, m, a1 * g);
      v = mad(b2, v, a2 * g * g);
      direction = m / (root(v + eps_root) + eps);
      if (has_float16_state) v = for_float16(v);
    } else if (has_mu) {
      direction = m = b1 * m + g;
    }
    p -= mad(rate, direction, shrink * decays);
    if (has_residual) residual = finite_part(p - round(p));
  }
};

// The backward pass of a step has a second table after the first. Its inputs are the cotangents
// of the step's results, and its PARAM output is the gradient's own.
INLINE Chunk beside(const Work& work, const Chunk& chunk) {
  return {(&chunk.leaf)[work.count], chunk.member, chunk.start, chunk.size};
}

// What is summed over the elements: the gradient of each Hyper, and then of the leaf's rate. That
// of UNSCALE is of the gradients' whole factor, and the caller works out MAX_NORM's from it.
constexpr int RATE = HYPERS, SUMS = HYPERS + 1;

// A chunk's row of partial sums has a place for each rate.
INLINE double sum_at(const double* sums, const Chunk& chunk, int place) {
  return place < HYPERS ? sums[place] : place - HYPERS == chunk.leaf.setting / 2 ? sums[RATE] : 0;
}

// The backward pass of one chunk. reference/adam_backward.py has the same in torch.
template <class Real> struct Pullback {
  const Update<Real> step;
  Real lr, eps, eps_root, decay, decays, is_decoupled, over_c1, over_c2, slope1, slope2;

  INLINE Pullback(const Recipe& recipe, const Chunk& chunk) : step(recipe, chunk, false) {
    const double* hyper = recipe.hyper + chunk.member * HYPERS;
    lr = recipe.rates[chunk.member * recipe.width + chunk.leaf.setting / 2];
    eps = hyper[EPS], eps_root = hyper[EPS_ROOT], is_decoupled = recipe.decoupled != 0;
    decays = chunk.leaf.setting % 2 == 0, decay = decays * hyper[DECAY];
    over_c1 = over_c2 = 1, slope1 = slope2 = 0;
    if (recipe.bias_correction) {
      const Real t = recipe.steps[chunk.member] + 1;
      correct(t, step.a1, over_c1, slope1), correct(t, step.a2, over_c2, slope2);
    }
  }

  // For b = 1 - a: the inverse of the correction 1 - b^t, and the slope of b^t over that.
  static INLINE void correct(Real t, Real a, Real& inverse, Real& slope) {
    const Real log_b = log1p(-a);
    inverse = -1 / expm1(t * log_b);
    slope = inverse * (t > 1 ? t * exp((t - 1) * log_b) : 1);
  }

  // `d` comes with the cotangents of the results, and leaves with those of the inputs `x`.
  template <class Values, class Root, class Round>
  INLINE void apply(const Values (&x)[COLUMNS], Values (&d)[COLUMNS], Values (&terms)[SUMS],
                    Root root, Round round) const {
    const Values zero = {};
    d[GRAD] = zero;
    for (Values& term : terms) term = zero;
    if (step.skip) return;
    Values p = x[PARAM], uses_residual = zero;
    if (step.has_residual) {
      uses_residual = round(p + x[RESIDUAL]) == p ? zero + 1 : zero;
      p = uses_residual != Real(0) ? p + x[RESIDUAL] : p;
    }
    const Values finite = step.finite_part(p), g = x[GRAD] * step.grad_scale + step.l2 * finite;
    const Values d_direction = -lr * d[PARAM];
    Values direction = g, d_g = d_direction;
    if (step.has_nu) {
      const Values m = (step.b1 * x[MU] + step.a1 * g) * over_c1;
      const Values v = (step.b2 * x[NU] + step.a2 * g * g) * over_c2;
      const Values r = root(v + eps_root), inverse = Real(1) / (r + eps);
      direction = m * inverse;
      const Values d_m = d_direction * inverse, d_r = -d_m * direction;
      const Values d_v = step.finite_part(r) > Real(0) ? d_r / (r + r) : zero;
      const Values d_mu = d[MU] + d_m * over_c1, d_nu = d[NU] + d_v * over_c2;
      terms[B1] = d_mu * (x[MU] - g) + d_m * m * slope1;
      terms[B2] = d_nu * (x[NU] - g * g) + d_v * v * slope2;
      terms[EPS] = d_r, terms[EPS_ROOT] = d_v;
      d_g = step.a1 * d_mu + 2 * step.a2 * g * d_nu;
      d[MU] = step.b1 * d_mu, d[NU] = step.b2 * d_nu;
    } else if (step.has_mu) {
      direction = step.b1 * x[MU] + g;
      d_g = d[MU] + d_direction;
      terms[B1] = d_g * x[MU];
      d[MU] = step.b1 * d_g;
    }
    const Values d_decayed = is_decoupled ? d_direction : d_g;
    terms[UNSCALE] = d_g * x[GRAD];
    terms[DECAY] = decays * d_decayed * finite;
    terms[RATE] = -d[PARAM] * (direction + is_decoupled * decay * finite);
    d[GRAD] = d_g * step.grad_scale;
    if (decay) d[PARAM] += finite == p ? decay * d_decayed : zero;
    d[RESIDUAL] = uses_residual * d[PARAM];
  }
};
