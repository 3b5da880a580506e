// Making one plan of a batch's plans. Its rows go by expert, then by batch, then as they did.
#pragma once
#include "common.cuh"

struct Plans {
  const int *targets, *sources, *offsets;
  i64 batches, experts, rows, assignments;

  __device__ const int* offsets_of(int batch) const { return offsets + batch * (experts + 1); }
};

// A warp to an expert, and one more for the end. spans [batches][experts] places each group.
extern "C" __global__ void merge_groups(Plans plans, int2* spans, int* offsets) {
  await_previous_kernel();
  const int expert = thread_index() / 32, lane = threadIdx.x % 32, batches = plans.batches;
  if (expert > plans.experts) return;
  int start = 0;
  for (int batch = lane; batch < batches; batch += 32) start += plans.offsets_of(batch)[expert];
  start = __reduce_add_sync(ALL_LANES, start);
  if (lane == 0) offsets[expert] = start;
  if (expert == plans.experts) return;
  for (int batch = lane; batch - lane < batches; batch += 32) {
    const int* own = plans.offsets_of(batch) + expert;
    const int size = batch < batches ? own[1] - own[0] : 0, end = start + running_sum(size);
    if (batch < batches) spans[batch * plans.experts + expert] = {end - size, end};
    start = __shfl_sync(ALL_LANES, end, 31);
  }
}

// A thread to a row and to an assignment. `places` has each old row's new number, and `origins`
// each new row's old one; both are -1 for a spare row.
extern "C" __global__ void merge_rows(Plans plans, const int2* spans, const int* offsets,
                                      int* targets, int* sources, int* places, int* origins) {
  await_previous_kernel();
  const u32 i = thread_index(), rows = plans.rows, assignments = plans.assignments;
  const auto place_of = [&](int batch, int row) {
    const int* own = plans.offsets_of(batch);
    int expert = 0, after = plans.experts;
    if (row < own[expert] || row >= own[after]) return -1;
    while (after - expert > 1) {
      const int middle = (expert + after) / 2;
      (own[middle] <= row ? expert : after) = middle;
    }
    return spans[batch * plans.experts + expert].x + row - own[expert];
  };
  if (i < plans.batches * assignments) targets[i] = place_of(i / assignments, plans.targets[i]);
  if (i >= plans.batches * rows) return;
  if (i >= offsets[plans.experts]) sources[i] = origins[i] = -1;
  const int place = places[i] = place_of(i / rows, i % rows);
  if (place < 0) return;
  const u32 source = plans.sources[i];
  sources[place] = source < assignments ? i / rows * assignments + source : -1;
  origins[place] = i;
}
