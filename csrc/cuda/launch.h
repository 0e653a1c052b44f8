// What the Python module calls. Each product is compiled in a file of its own.
#pragma once

#include <cstddef>

#include "groups.h"

namespace megatron {

constexpr int kMaxExperts = 1024;  // The threads of one block.
constexpr std::size_t kWorkspaceBytes = 256 * 1024;
constexpr std::size_t kWorkspaceAlignment = 128;  // It holds TMA descriptors.

struct Queue {
  int device;
  std::uintptr_t stream, workspace;
};

// Enqueues two kernels and returns without waiting. Throws std::runtime_error.
template <Product product>
void launch(const Operands& operands, const Queue& queue);

}  // namespace megatron
