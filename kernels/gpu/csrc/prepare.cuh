// What the products of one pass look up, made in one launch. sources and weights may be null.
#pragma once
#include "common.cuh"

extern "C" __global__ void prepare(const int* offsets, const int* sources, const float* weights,
                                   int* claimed, int* order, int* token_of_row, float* scales,
                                   i64 counters, i64 experts, i64 batches, i64 rows, i64 tokens,
                                   i64 choices) {
  await_previous_kernel();
  const i64 i = thread_index();
  if (i < counters) claimed[i] = 0;
  if (const i64 expert = i / 32; expert < experts) {  // The first batch stands for all.
    const int size = offsets[expert + 1] - offsets[expert];
    int larger = 0;
    for (int other = i % 32; other < experts; other += 32) {
      const int its = offsets[other + 1] - offsets[other];
      larger += its > size || (its == size && other < expert);
    }
    order[__reduce_add_sync(ALL_LANES, larger)] = expert;
  }
  if (sources && i < batches * rows) {
    const int batch = u32(i) / u32(rows), source = sources[i];
    const bool live = source >= 0 && source < tokens * choices;
    token_of_row[i] = batch * tokens + (live ? source / int(choices) : 0);
    if (weights) scales[i] = live ? weights[batch * tokens * choices + source] : 0;
  }
}
