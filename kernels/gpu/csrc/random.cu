// Philox-4x32-10. kernels/reference/random.py gives the same bits.
#include "common.cuh"

extern "C" __global__ void philox(const i64* keys, Pack<int, 4>* out, i64 total, i64 blocks,
                                  i64 stream) {
  const i64 i = thread_index();
  if (i >= total) return;
  const u64 key = keys[i / blocks], block = i % blocks;
  u32 k0 = key, k1 = key >> 32;
  u32 c0 = block, c1 = block >> 32, c2 = stream, c3 = u64(stream) >> 32;
  for (int round = 0; round < 10; ++round) {
    const u64 p0 = u64(0xD2511F53u) * c0, p1 = u64(0xCD9E8D57u) * c2;
    c0 = u32(p1 >> 32) ^ c1 ^ k0;
    c2 = u32(p0 >> 32) ^ c3 ^ k1;
    c1 = p1;
    c3 = p0;
    k0 += 0x9E3779B9u;
    k1 += 0xBB67AE85u;
  }
  out[i] = {{int(c0), int(c1), int(c2), int(c3)}};
}
