#include "gemm.cuh"

template void megatron::launch<megatron::Product::forward>(const Operands&, const Queue&);
