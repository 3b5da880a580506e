// The optimizer's step, its backward pass and the gradients' norm.
// A block takes one chunk of one leaf.
// The names in capitals are defined by adam.py.
#include "adam.cuh"
#include "common.cuh"

using Grad = GRAD_TYPE;
using Param = PARAM_TYPE;
using State = STATE_TYPE;
using Real = REAL_TYPE;

template <class T> constexpr bool IS_HALF = false;
template <> constexpr bool IS_HALF<half> = true;

// Elements in one access, which is 16 bytes for the widest type but double.
constexpr int WIDTH = sizeof(Grad) + sizeof(Param) + sizeof(State) == 6 ? 8 : 4;

// Data from the host, passed as a launch parameter. See _send in adam.py.
struct Parcel {
  i64 words[PARCEL_BYTES / 8];

  // No real address is as small as an offset into the parcel.
  template <class T> INLINE const T* resolve(const T* p) const {
    return u64(p) < PARCEL_BYTES ? reinterpret_cast<const T*>(words + u64(p) / 8) : p;
  }
};

extern "C" __global__ void upload(i64* out, i64 count, const __grid_constant__ Parcel parcel) {
  if (thread_index() < count) out[thread_index()] = parcel.words[thread_index()];
}

template <class T> INLINE u64 misalignment(const T* p) { return u64(p) % sizeof(Pack<T, WIDTH>); }

template <int N, class T> INLINE Pack<T, N> load(const T* p, int i) {
  return *reinterpret_cast<const Pack<T, N>*>(p + i);
}

template <int N, class T> INLINE void store(T* p, int i, const Pack<T, N>& values) {
  *reinterpret_cast<Pack<T, N>*>(p + i) = values;
}

template <class T> INLINE const T* input(const Chunk& chunk, Column c) {
  return reinterpret_cast<const T*>(chunk.input(c, sizeof(T)));
}

template <class T> INLINE T* output(const Chunk& chunk, Column c) {
  return reinterpret_cast<T*>(chunk.output(c, sizeof(T)));
}

struct Operands {
  const Grad* grad;
  const Param* param;
  const State *mu, *nu, *residual;
  Param* new_param;
  State *new_mu, *new_nu, *new_residual;

  // An absent column's pointer is never followed. It lines up whenever the output does.
  INLINE explicit Operands(const Chunk& c)
      : grad(input<Grad>(c, GRAD)), param(input<Param>(c, PARAM)), mu(input<State>(c, MU)),
        nu(input<State>(c, NU)), residual(input<State>(c, RESIDUAL)),
        new_param(output<Param>(c, PARAM)), new_mu(output<State>(c, MU)),
        new_nu(output<State>(c, NU)), new_residual(output<State>(c, RESIDUAL)) {}

  INLINE bool aligned() const {
    return !(misalignment(grad) | misalignment(param) | misalignment(mu) | misalignment(nu) |
             misalignment(residual) | misalignment(new_param) | misalignment(new_mu) |
             misalignment(new_nu) | misalignment(new_residual));
  }

  template <int N> INLINE void advance(const Update<Real>& step, int i) const {
    const auto g = load<N>(grad, i);
    auto p = load<N>(param, i);
    Pack<State, N> m = {}, v = {}, r = {};
    if (step.has_mu) m = load<N>(mu, i);
    if (step.has_nu) v = load<N>(nu, i);
    if (step.has_residual) r = load<N>(residual, i);
#pragma unroll
    for (int k = 0; k < N; ++k) {
      Real pk = p.at[k], mk = m.at[k], vk = v.at[k], rk = r.at[k];
      step.apply(Real(g.at[k]), pk, mk, vk, rk, [](Real a, Real x, Real y) { return fma(a, x, y); },
                 [](Real x) { return sqrt(x); }, [](Real x) { return Real(Param(x)); });
      p.at[k] = Param(pk), m.at[k] = State(mk), v.at[k] = State(vk), r.at[k] = State(rk);
    }
    store(new_param, i, p);
    if (step.has_mu) store(new_mu, i, m);
    if (step.has_nu) store(new_nu, i, v);
    if (step.has_residual) store(new_residual, i, r);
  }
};

INLINE void resolve(Work& work, Recipe& recipe, const Parcel& parcel) {
  work.leaves = parcel.resolve(work.leaves);
  recipe.hyper = parcel.resolve(recipe.hyper), recipe.rates = parcel.resolve(recipe.rates);
  recipe.steps = parcel.resolve(recipe.steps);
  if (recipe.squares) recipe.squares = parcel.resolve(recipe.squares);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    update(Work work, Recipe recipe, const __grid_constant__ Parcel parcel) {
  resolve(work, recipe, parcel);
  const Chunk chunk = locate(work, blockIdx.x, CHUNK);
  Update<Real> step(recipe, chunk, IS_HALF<State>);
  // As constants, these leave the loop nothing to test.
  step.has_mu = SLOTS & 1, step.has_nu = SLOTS & 2, step.has_residual = SLOTS & 4;
  const Operands operands(chunk);
  const int packed = operands.aligned() ? chunk.size / WIDTH * WIDTH : 0;
#pragma unroll 1
  for (int i = threadIdx.x * WIDTH; i < packed; i += THREADS * WIDTH)
    operands.advance<WIDTH>(step, i);
#pragma unroll 1
  for (int i = packed + threadIdx.x; i < chunk.size; i += THREADS) operands.advance<1>(step, i);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    pull_back(Work work, Recipe recipe, double* partial, const __grid_constant__ Parcel parcel) {
  resolve(work, recipe, parcel);
  const Chunk chunk = locate(work, blockIdx.x, CHUNK), other = beside(work, chunk);
  const Pullback<Real> back(recipe, chunk);
  Real sums[SUMS] = {};
#pragma unroll 4
  for (int i = threadIdx.x; i < chunk.size; i += THREADS) {
    Real x[COLUMNS] = {}, d[COLUMNS] = {}, terms[SUMS];
    x[GRAD] = input<Grad>(chunk, GRAD)[i];
    x[PARAM] = input<Param>(chunk, PARAM)[i], d[PARAM] = input<Param>(other, PARAM)[i];
#pragma unroll
    for (int c = MU; c < COLUMNS; ++c)
      if (SLOTS >> (c - MU) & 1)
        x[c] = input<State>(chunk, Column(c))[i], d[c] = input<State>(other, Column(c))[i];
    back.apply(x, d, terms, [](Real y) { return sqrt(y); }, [](Real y) { return Real(Param(y)); });
    output<Grad>(other, PARAM)[i] = Grad(d[GRAD]), output<Param>(chunk, PARAM)[i] = Param(d[PARAM]);
#pragma unroll
    for (int c = MU; c < COLUMNS; ++c)
      if (SLOTS >> (c - MU) & 1) output<State>(chunk, Column(c))[i] = State(d[c]);
#pragma unroll
    for (int k = 0; k < SUMS; ++k) sums[k] += terms[k];
  }

  __shared__ double warps[SUMS][THREADS / 32], totals[SUMS];
#pragma unroll
  for (int k = 0; k < SUMS; ++k) {
    double sum = sums[k];
    for (int gap = 16; gap; gap /= 2) sum += __shfl_down_sync(ALL_LANES, sum, gap);
    if (threadIdx.x % 32 == 0) warps[k][threadIdx.x / 32] = sum;
  }
  __syncthreads();
  if (threadIdx.x < SUMS) {
    double sum = 0;
    for (const double part : warps[threadIdx.x]) sum += part;
    totals[threadIdx.x] = sum;
  }
  __syncthreads();
  const i64 places = HYPERS + recipe.width;
  for (int place = threadIdx.x; place < places; place += THREADS)
    partial[blockIdx.x * places + place] = sum_at(totals, chunk, place);
}

// In double, so that the result is finite whenever the gradients are. No atomics: bits repeat.
extern "C" __global__ void __launch_bounds__(THREADS)
    sum_squares(Work work, double* partial, const __grid_constant__ Parcel parcel) {
  work.leaves = parcel.resolve(work.leaves);
  const Chunk chunk = locate(work, blockIdx.x, CHUNK);
  const Grad* grad = input<Grad>(chunk, GRAD);
  const int packed = misalignment(grad) ? 0 : chunk.size / WIDTH * WIDTH;
  double sum = 0;
#pragma unroll 4
  for (int i = threadIdx.x * WIDTH; i < packed; i += THREADS * WIDTH) {
    const auto values = load<WIDTH>(grad, i);
    for (const double g : values.at) sum += g * g;
  }
  for (int i = packed + threadIdx.x; i < chunk.size; i += THREADS) {
    const double g = grad[i];
    sum += g * g;
  }

  __shared__ double warps[THREADS / 32];
  for (int gap = 16; gap; gap /= 2) sum += __shfl_down_sync(ALL_LANES, sum, gap);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < THREADS / 32; ++warp) sum += warps[warp];
    partial[blockIdx.x] = sum;
  }
}
