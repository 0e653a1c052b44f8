// The Python module; megatron/_cuda_kernels.pyi has its signatures. Tensors arrive as addresses: the caller
// owns them, has checked their shapes and has made them contiguous.
#include <pybind11/pybind11.h>

#include <string>

#include "launch.h"

namespace py = pybind11;

namespace megatron {
namespace {

using Address = std::uintptr_t;

void require(bool condition, const std::string& message) {
  if (!condition) throw py::value_error(message);
}

bool aligned(Address address, std::size_t bytes) { return address != 0 && address % bytes == 0; }

// A misaligned TMA descriptor is an illegal instruction on the GPU, which ends the process's use of it.
template <Product product>
void run(Address a, Address b, Address d, Address ends, int experts, int rows, int out, int in, int device,
         Address stream, Address workspace) {
  require(experts >= 1 && experts <= kMaxExperts, "experts must be from 1 to " + std::to_string(kMaxExperts));
  require(rows >= 0, "rows must not be negative");
  require(out > 0 && in > 0 && out % 8 == 0 && in % 8 == 0, "widths must be positive multiples of 8");
  if (rows == 0) return;
  require(aligned(a, 16) && aligned(b, 16) && aligned(d, 16), "matrices must be aligned to 16 bytes");
  require(aligned(ends, sizeof(int32_t)), "ends must be aligned to 4 bytes");
  require(aligned(workspace, kWorkspaceAlignment), "the workspace must be aligned to 128 bytes");
  py::gil_scoped_release release;  // A launch blocks while the GPU's queue is full.
  launch<product>({a, b, d, reinterpret_cast<const int32_t*>(ends), experts, rows, out, in},
                  {device, stream, workspace});
}

}  // namespace

PYBIND11_MODULE(_cuda_kernels, module) {
  module.attr("MAX_EXPERTS") = kMaxExperts;
  module.attr("WORKSPACE_BYTES") = kWorkspaceBytes;
  module.def("forward", run<Product::forward>);
  module.def("input_grad", run<Product::input_grad>);
  module.def("weight_grad", run<Product::weight_grad>);
}

}  // namespace megatron
