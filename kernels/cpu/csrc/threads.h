// Sharing work among torch's threads, or our own. See library.py.
#pragma once

#include <exception>
#include <thread>
#include <vector>

#include "lanes.h"

struct Threads {
  i64 count;
  void (*openmp)(void (*body)(void*), void* data, unsigned threads, unsigned flags);  // Or null.

  // Call `body` on each thread, or on at least one. Up to `useful` of them would find enough to do.
  template <class Body> void run(i64 useful, Body body) const {
    if (useful <= 1 || count == 1) return body();
    if (openmp) return openmp([](void* f) { (*static_cast<Body*>(f))(); }, &body, count, 0);

    // These last for one call, so a fork finds nothing to lose.
    std::vector<std::thread> others;
    try {
      for (i64 i = 1; i < count && i < useful; ++i) others.emplace_back(body);
    } catch (const std::exception&) {
      // The system allows no more threads. Those that did start share the work.
    }
    body();
    for (std::thread& thread : others) thread.join();
  }
};
