// Copy a launch's own parameter into device memory. Defines: WORDS.
#include "common.cuh"

struct Parcel {
  i64 words[WORDS];
};

extern "C" __global__ void upload(i64* out, i64 count, const __grid_constant__ Parcel parcel) {
  const i64 i = thread_index();
  if (i < count) out[i] = parcel.words[i];
}
