// Whole operations on all threads; megatron/_cpu_kernels.pyi describes each. Their results are bitwise the
// same for any number of threads.
#pragma once

#include "kernels.h"

namespace megatron {

void multiply(Machine machine, Product product);  // Here C may have any dtype.
Index multiply_workspace(int threads);
void softmax(Machine machine, Matrix logits, Index rows, Index n, float* sums);
void attention(Machine machine, Attention a);
void attention_backward(Machine machine, Attention a, AttentionGradients gradients);
Index attention_workspace(Index keys, Index key_size, Index value_size, int threads);
void rms_norm(Machine machine, Matrix stream, Matrix branch, Matrix x, Index rows, Index n, const float* gain,
              float eps, Matrix y, float* scales);
void rms_norm_backward(Machine machine, Matrix x, Index rows, Index n, const float* gain, const float* scales,
                       Matrix d_y, Matrix passing, Matrix d_x, float* d_gains, Index parts);
void rotate(Machine machine, Rotation rotation, Heads x, Heads y, Index positions, Index batch, Index heads,
            Index n);
Index rotate_workspace(Index n, int threads);
void dropout(Machine machine, Dropout dropout, Matrix x, Matrix y, Index rows, Index n);
void symmetric(Machine machine, const Index* of_rows, const Index* of_columns, double* values, Index rows,
               Index n);
bool top_k(Machine machine, Matrix scores, Index rows, Index n, Index k, Index* best);
void sum_of_squares(Machine machine, Matrix x, Index n, double* total);
void adamw(Machine machine, Adam settings, float* weight, float* grad, float* mean, float* square, Index n);

}  // namespace megatron
