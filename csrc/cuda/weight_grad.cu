#include "gemm.cuh"

template void megatron::launch<megatron::Product::weight_grad>(const Operands&, const Queue&);
