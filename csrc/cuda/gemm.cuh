// Hopper's grouped GEMM: a small kernel turns the offsets into a table, and CUTLASS works through the table.
#pragma once

#include <stdexcept>
#include <string>
#include <type_traits>

#include <cute/tensor.hpp>
#include <cutlass/cutlass.h>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "launch.h"

namespace megatron {

template <Product product>
struct Hopper {
  using Input = cutlass::bfloat16_t;
  using Output = std::conditional_t<accumulates(product), float, Input>;
  using Source = std::conditional_t<accumulates(product), float, void>;
  using Row = cutlass::layout::RowMajor;
  using Column = cutlass::layout::ColumnMajor;
  using LayoutA = std::conditional_t<a_is_k_major(product), Row, Column>;
  using LayoutB = std::conditional_t<b_is_k_major(product), Column, Row>;  // CUTLASS names B as [k, n].
  static constexpr int kInputAlignment = 16 / sizeof(Input), kOutputAlignment = 16 / sizeof(Output);

  // Two warp groups take tiles in turn, so one's epilogue hides behind the other's multiplications. That
  // matters when k is short, and when the epilogue reads and writes fp32. The cluster lies along n, because
  // along m it would round every expert up to 256 rows.
  using Tile = cute::Shape<cute::_128, cute::_128, cute::_64>;
  using Cluster = cute::Shape<cute::_1, cute::_2, cute::_1>;

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, Source, Row*, kOutputAlignment, Output,
      Row*, kOutputAlignment, cutlass::epilogue::PtrArrayTmaWarpSpecializedPingpong,
      cutlass::epilogue::fusion::LinearCombination<Output, float, Source, float>>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Input, LayoutA*, kInputAlignment, Input, LayoutB*,
      kInputAlignment, float, Tile, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<int{sizeof(typename Epilogue::SharedStorage)}>,
      cutlass::gemm::KernelPtrArrayTmaWarpSpecializedPingpong>::CollectiveOp;
  using Shape = cute::Shape<int32_t, int32_t, int32_t>;
  using Kernel =
      cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<Shape>, Mainloop, Epilogue>;

  // CUTLASS must read the strides of a Group as groups.h defines them.
  template <bool second_is_contiguous>
  using Stride = std::conditional_t<second_is_contiguous, cute::Stride<int64_t, cute::_1, cute::_0>,
                                    cute::Stride<cute::_1, int64_t, cute::_0>>;
  using StrideA = Stride<a_is_k_major(product)>;
  using StrideB = Stride<b_is_k_major(product)>;
  using StrideD = Stride<true>;
  static_assert(std::is_same_v<StrideA, typename Kernel::InternalStrideA>);
  static_assert(std::is_same_v<StrideB, typename Kernel::InternalStrideB>);
  static_assert(std::is_same_v<StrideD, typename Kernel::InternalStrideC>);
  static_assert(std::is_same_v<StrideD, typename Kernel::InternalStrideD>);
  static_assert(Kernel::SharedStorageSize <= 227 * 1024, "more shared memory than an H100 gives a block");
  static_assert(Mainloop::DispatchPolicy::Stages >= 4, "too few stages to hide the loads");
};

// The start of the workspace; CUTLASS's own part follows.
template <Product product>
struct alignas(kWorkspaceAlignment) Table {
  using H = Hopper<product>;
  const typename H::Input* a[kMaxExperts];
  const typename H::Input* b[kMaxExperts];
  typename H::Output* d[kMaxExperts];
  typename H::StrideA a_stride[kMaxExperts];
  typename H::StrideB b_stride[kMaxExperts];
  typename H::StrideD d_stride[kMaxExperts];
  typename H::Shape shape[kMaxExperts];
};

template <Product product>
__global__ void __launch_bounds__(kMaxExperts) fill_table(Operands operands, Table<product>* table) {
  using H = Hopper<product>;
  const int expert = threadIdx.x;
  const Group g = group(product, operands, expert);
  table->shape[expert] = cute::make_shape(g.m, g.n, g.k);
  table->a[expert] = reinterpret_cast<const typename H::Input*>(g.a);
  table->b[expert] = reinterpret_cast<const typename H::Input*>(g.b);
  table->d[expert] = reinterpret_cast<typename H::Output*>(g.d);
  cute::get<a_is_k_major(product) ? 0 : 1>(table->a_stride[expert]) = g.a_stride;
  cute::get<b_is_k_major(product) ? 0 : 1>(table->b_stride[expert]) = g.b_stride;
  cute::get<0>(table->d_stride[expert]) = g.d_stride;
}

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report it again.
  throw std::runtime_error(std::string(cudaGetErrorName(error)) + ": " + cudaGetErrorString(error));
}

inline void check(cutlass::Status status) {
  if (status == cutlass::Status::kSuccess) return;
  check(cudaGetLastError());
  throw std::runtime_error(std::string("CUTLASS: ") + cutlassGetStatusString(status));
}

template <Product product>
void launch(const Operands& operands, const Queue& queue) {
  using Kernel = typename Hopper<product>::Kernel;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;
  using Order = typename Kernel::TileScheduler::RasterOrderOptions;
  const auto stream = reinterpret_cast<cudaStream_t>(queue.stream);
  auto* table = reinterpret_cast<Table<product>*>(queue.workspace);

  // Autograd's threads may have no current context yet, and encoding a TMA descriptor needs one.
  check(cudaSetDevice(queue.device));

  typename Gemm::Arguments arguments{};
  arguments.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
  arguments.problem_shape = {operands.experts, table->shape, nullptr};
  arguments.mainloop = {table->a, table->a_stride, table->b, table->b_stride};
  arguments.epilogue.ptr_D = table->d;
  arguments.epilogue.dD = table->d_stride;
  arguments.epilogue.thread.alpha = 1;
  arguments.epilogue.thread.beta = accumulates(product) ? 1 : 0;
  if constexpr (accumulates(product)) {
    // In place: each tile is read and then written by one block.
    arguments.epilogue.ptr_C = const_cast<const float**>(table->d);
    arguments.epilogue.dC = table->d_stride;
  }
  arguments.scheduler.raster_order = visits_along_n(product, operands) ? Order::AlongN : Order::AlongM;
  arguments.hw_info.device_id = queue.device;
  check(cudaDeviceGetAttribute(&arguments.hw_info.sm_count, cudaDevAttrMultiProcessorCount, queue.device));
  if (sizeof(*table) + Gemm::get_workspace_size(arguments) > kWorkspaceBytes) {
    throw std::runtime_error("the workspace is too small for this GPU's number of multiprocessors");
  }

  Gemm gemm;
  check(Gemm::can_implement(arguments));
  check(gemm.initialize(arguments, table + 1, stream));
  fill_table<product><<<1, operands.experts, 0, stream>>>(operands, table);
  check(cudaGetLastError());
  check(gemm.run(stream));
}

}  // namespace megatron
