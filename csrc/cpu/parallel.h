// Runs numbered tasks on several threads.
#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "kernels.h"

namespace megatron {

// Calls task(index, worker) for each index below `count`, with worker < threads. Whoever is free takes the
// next task, so a result must not depend on the worker. Tasks must not throw.
template <class Task>
void parallel_for(Index count, int threads, const Task& task) {
  std::atomic<Index> next_task{0};
  std::atomic<int> next_worker{0};
  const auto work = [&] {
    const int worker = next_worker++;
    for (Index index = next_task++; index < count; index = next_task++) task(index, worker);
  };
  if (count <= 1 || threads <= 1) return work();
#ifdef _OPENMP
    // Always the whole team: libgomp ends the threads that a smaller one leaves out.
#pragma omp parallel num_threads(threads)
  work();
#else
  std::vector<std::thread> helpers;
  for (Index i = 1; i < std::min<Index>(threads, count); ++i) helpers.emplace_back(work);
  work();
  for (std::thread& helper : helpers) helper.join();
#endif
}

}  // namespace megatron
