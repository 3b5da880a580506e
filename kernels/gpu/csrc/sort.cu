// The stable counting sort that gives each assignment its row, and the row where a group starts.
#include "common.cuh"

// Assignments queue choice by choice, then token by token. A block takes one chunk of a batch's
// queue, and each of its warps one run of that chunk.
struct Queue {
  const i64* chosen;
  const bool* kept;
  i64 tokens, choices, experts, chunks, run;

  __device__ i64 batch() const { return blockIdx.x / u32(chunks); }
  __device__ int chunk() const { return blockIdx.x % u32(chunks); }
  __device__ i64 size() const { return tokens * choices; }

  // Calls visit(assignment, expert) on all 32 lanes together. The expert is -1 if the assignment
  // is dropped, and both are -1 past the end of the queue.
  template <class Visit> __device__ void walk(Visit visit) const {
    const i64 first = (i64(chunk()) * (blockDim.x / 32) + threadIdx.x / 32) * run;
    for (i64 base = first; base < min(first + run, size()); base += 32) {
      const u32 place = base + threadIdx.x % 32;
      int assignment = -1, expert = -1;
      if (place < size()) {
        assignment = place % u32(tokens) * u32(choices) + place / u32(tokens);
        const i64 at = batch() * size() + assignment, id = chosen[at];
        if (kept[at]) {
          assert(id >= 0 && id < experts && "puremoe: routing.experts has an id out of range");
          expert = id;
        }
      }
      visit(assignment, expert);
    }
  }

  // Fills counts[warp][expert], in shared memory.
  __device__ void count(int* counts) const {
    for (int i = threadIdx.x; i < blockDim.x / 32 * experts; i += blockDim.x) counts[i] = 0;
    __syncthreads();
    int* mine = counts + threadIdx.x / 32 * experts;
    walk([&](int, int expert) {
      if (expert >= 0) atomicAdd(mine + expert, 1);
    });
    __syncthreads();
  }
};

extern __shared__ int shared[];

extern "C" __global__ void count_chunks(Queue queue, int* chunk_counts) {
  await_previous_kernel();
  queue.count(shared);
  for (int expert = threadIdx.x; expert < queue.experts; expert += blockDim.x) {
    int sum = 0;
    for (int warp = 0; warp < blockDim.x / 32; ++warp) sum += shared[warp * queue.experts + expert];
    chunk_counts[blockIdx.x * queue.experts + expert] = sum;
  }
}

// chunk_counts is not read when there is only one chunk.
extern "C" __global__ void place(Queue queue, const int* chunk_counts, int* targets, int* sources,
                                 int* offsets, i64 rows) {
  await_previous_kernel();
  const int experts = queue.experts, warps = blockDim.x / 32, lane = threadIdx.x % 32;
  int* cursors = shared;                   // [warps][experts]: the next place in each queue
  int* starts = shared + warps * experts;  // [experts + 1]: each expert's first row
  targets += queue.batch() * queue.size();
  sources += queue.batch() * rows;
  offsets += queue.batch() * (experts + 1);

  queue.count(cursors);
  for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) {
    int before = 0, after = 0;
    if (queue.chunks > 1) {
#pragma unroll 8
      for (int chunk = 0; chunk < queue.chunks; ++chunk) {
        const int count = chunk_counts[(queue.batch() * queue.chunks + chunk) * experts + expert];
        before += chunk < queue.chunk() ? count : 0;
        after += chunk > queue.chunk() ? count : 0;
      }
    }
    for (int warp = 0; warp < warps; ++warp) {
      const int count = cursors[warp * experts + expert];
      cursors[warp * experts + expert] = before;
      before += count;
    }
    starts[expert + 1] = before + after;
  }
  __syncthreads();

  if (threadIdx.x < 32) {  // The totals become their running sum.
    int carry = 0;
    for (int base = 0; base < experts; base += 32) {
      const int sum = running_sum(base + lane < experts ? starts[base + lane + 1] : 0);
      if (base + lane < experts) starts[base + lane + 1] = carry + sum;
      carry += __shfl_sync(ALL_LANES, sum, 31);
    }
    if (lane == 0) starts[0] = 0;
  }
  __syncthreads();

  if (queue.chunk() == 0)
    for (int i = threadIdx.x; i <= experts; i += blockDim.x) offsets[i] = min(i64(starts[i]), rows);
  const i64 first_spare = starts[experts] + i64(queue.chunk()) * blockDim.x + threadIdx.x;
  for (i64 row = first_spare; row < rows; row += queue.chunks * blockDim.x) sources[row] = -1;

  int* mine = cursors + threadIdx.x / 32 * experts;
  queue.walk([&](int assignment, int expert) {
    const u32 peers = __match_any_sync(ALL_LANES, expert);
    const int ahead = __popc(peers & ((1u << lane) - 1));
    int row = expert >= 0 ? starts[expert] + mine[expert] + ahead : -1;
    __syncwarp();
    if (expert >= 0 && ahead == 0) mine[expert] += __popc(peers);
    __syncwarp();
    if (row >= rows) row = -1;
    if (row >= 0) sources[row] = assignment;
    if (assignment >= 0) targets[assignment] = row;
  });
}

// For a queue that torch is to sort.
extern "C" __global__ void check_ids(Queue queue) {
  await_previous_kernel();
  queue.walk([](int, int) {});
}

// A warp to a batch.
extern "C" __global__ void group_offsets(const i64* sizes, int* offsets, i64 groups, i64 rows) {
  await_previous_kernel();
  sizes += blockIdx.x * groups, offsets += blockIdx.x * (groups + 1);
  if (threadIdx.x == 0) offsets[0] = 0;
  i64 carry = 0;
  for (i64 base = 0; base < groups; base += 32) {
    const i64 group = base + threadIdx.x, size = group < groups ? sizes[group] : 0;
    const i64 end = carry + running_sum(size);
    assert(size >= 0 && size <= rows && end <= rows &&
           "puremoe: grouped_matmul has sizes that are negative, or sum to more than the rows");
    if (group < groups) offsets[group + 1] = end;
    carry = __shfl_sync(ALL_LANES, end, 31);
  }
}
