// Muon's running mean, as `advanced` in reference/muon.py. The names in capitals are from muon.py.
#include "common.cuh"

// Each member of the batch has `packs` packs, which take `chunks` blocks. `mean` may be `mu`.
extern "C" __global__ void momentum(const Pack<GRAD, WIDTH>* grad, const Pack<STATE, WIDTH>* mu,
                                    const REAL* factors, const bool* skips,
                                    Pack<STATE, WIDTH>* mean, Pack<AHEAD, WIDTH>* ahead, i64 packs,
                                    i64 chunks, i64 nesterov) {
  await_previous_kernel();
  const u32 member = blockIdx.x / u32(chunks);
  const i64 pack = i64(blockIdx.x % u32(chunks)) * blockDim.x + threadIdx.x;
  if (pack >= packs) return;
  const i64 at = member * packs + pack;
  const auto g = grad[at];
  auto m = mu[at];
  const REAL scale = factors[3 * member], old = factors[3 * member + 1];
  const REAL fresh = factors[3 * member + 2];
  const bool skip = skips && skips[member];
  Pack<AHEAD, WIDTH> x;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) {
    const REAL share = fresh * ((skip ? 0 : REAL(g.at[i])) * scale);
    const REAL next = fma(old, REAL(m.at[i]), share);
    x.at[i] = AHEAD(nesterov ? fma(old, next, share) : next);
    if (!skip) m.at[i] = STATE(next);
  }
  mean[at] = m, ahead[at] = x;
}
