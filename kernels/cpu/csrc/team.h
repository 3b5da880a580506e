// Threads for one call, each with a `Desk` of its own to work on.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>

#include "threads.h"

template <class Desk> class Team {
 public:
  // `work` counts multiply-adds.
  Team(Threads threads, double work)
      : threads(threads), size(std::clamp<double>(work / WORK_OF_A_THREAD, 1, threads.count)) {
    for (i64 i = 0; i < size; ++i) desks.emplace_back(new Desk);
  }

  // Call `task(desk, i)` for each i below `count`, taking them in order.
  template <class Task> void for_each(i64 count, Task task) {
    std::atomic<i64> seats = 0, next = 0;
    std::atomic<bool> has_failed = false;
    threads.run(std::min(count, size), [&] {
      const i64 seat = seats++;
      try {
        for (i64 i; seat < size && (i = next++) < count;) task(*desks[seat], i);
      } catch (const std::bad_alloc&) {
        has_failed = true;
      }
    });
    if (has_failed) throw std::bad_alloc();
  }

  const Threads threads;
  const i64 size;

 private:
  static constexpr double WORK_OF_A_THREAD = 1 << 19;  // Less is done before one wakes.
  std::vector<std::unique_ptr<Desk>> desks;
};

// Make a call, and tell Python if it ran out of memory.
template <class Call> bool has_memory_for(void (*f)(const Call&), const Call& call) {
  try {
    f(call);
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}
