#include "common.cuh"

// Clearing is rare, so it need not be quick.
extern "C" __global__ void clear_unless(const bool* keeps, char* bytes, i64 count) {
  await_previous_kernel();
  if (*keeps) return;
  for (i64 i = thread_index(); i < count; i += gridDim.x * blockDim.x) bytes[i] = 0;
}
