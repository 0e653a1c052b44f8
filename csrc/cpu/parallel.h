// Runs numbered tasks on several threads.
#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "kernels.h"

namespace megatron {

// Calls task(index, next, worker) for each index below `count`, with worker < threads. `next` is the index
// that this worker will get afterwards or, where that is not known yet, `index` again. Whoever is free takes
// a task, so a result must not depend on the worker. Tasks must not throw.
template <class Task>
void parallel_for(Index count, int threads, const Task& task) {
  std::atomic<Index> unclaimed{0};
  std::atomic<int> workers{0};
  const auto work = [&] {
    const int worker = workers++;
    for (Index index = unclaimed++; index < count;) {
      // Near the end, a task claimed in advance would wait while other workers are idle.
      const bool in_advance = unclaimed + 2 * threads < count;
      const Index next = in_advance ? unclaimed++ : index;
      task(index, next < count ? next : index, worker);
      index = in_advance ? next : unclaimed++;
    }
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
