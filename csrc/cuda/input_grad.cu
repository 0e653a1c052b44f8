#include "gemm.cuh"

template void megatron::launch<megatron::Product::input_grad>(const Operands&, const Queue&);
