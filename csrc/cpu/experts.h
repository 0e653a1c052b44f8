// The routed experts, forward and backward. megatron/core/_kernels/_experts_torch.py states the maths.
#pragma once

#include "kernels.h"

namespace megatron {

struct Sizes {
  Index tokens, slots, experts, hidden, ffn;
  bool gated;

  Index width() const { return gated ? 2 * ffn : ffn; }  // Of the first GEMM's output.
};

// The experts' matrices lie one below the other. Any of them may be absent, except a layer's own w1 and w2.
struct Weights {
  Matrix w1;  // [experts * width, hidden]
  Matrix w2;  // [experts * hidden, ffn]
  Matrix b1;  // [experts, width]
  Matrix b2;  // [experts, hidden]
};

struct Layer {
  Sizes sizes;
  Activation activation;
  Matrix input;        // [tokens, hidden]
  const float* probs;  // [tokens, slots]
  Weights weights;
  const Index* pair;  // From sort_by_expert,
  const Index* ends;  // as is this.
  Matrix pre;  // [rows, width]: the first GEMM's output. Forward writes it if present; backward reads it.
};

// One wave's intermediate results and under 1 MiB for each thread, however many tokens there are.
Index workspace_floats(const Sizes& sizes, int threads);

// The fp32 output and d_input are overwritten, as is d_probs where a pair is valid; d_weights are added to.
// The results are bitwise the same for any number of threads.
void experts_forward(const Machine& machine, const Layer& layer, Matrix output);
void experts_backward(const Machine& machine, const Layer& layer, Matrix d_output, Matrix d_input,
                      float* d_probs, const Weights& d_weights);

}  // namespace megatron
