// Gives ctypes the arithmetic that the GPU runs, compiled for the host.
#include "groups.h"

using namespace megatron;

// Writes m, n, k, the three addresses, the three strides, and then the product's three traits.
extern "C" void describe(int product, const int64_t* given, int expert, int64_t* out) {
  const auto p = static_cast<Product>(product);
  const auto address = [&](int i) { return static_cast<std::uintptr_t>(given[i]); };
  const auto size = [&](int i) { return static_cast<int32_t>(given[i]); };
  const auto* ends = reinterpret_cast<const int32_t*>(address(3));
  const Operands operands{address(0), address(1), address(2), ends, size(4), size(5), size(6), size(7)};
  const Group g = group(p, operands, expert);
  const int64_t fields[] = {g.m, g.n, g.k,
                            int64_t(g.a), int64_t(g.b), int64_t(g.d),
                            g.a_stride, g.b_stride, g.d_stride,
                            a_is_k_major(p), b_is_k_major(p), accumulates(p)};
  for (int64_t field : fields) *out++ = field;
}
