# Qwen3-Next-80B-A3B on 64 GPUs of 80 GB, without multi-token prediction.

# The model
num-layers: 48
hidden-size: 2048
num-attention-heads: 16
group-query-attention: true
num-query-groups: 2
kv-channels: 256
qk-layernorm: true
attention-output-gate: true
experimental-attention-variant: gated_delta_net
linear-attention-freq: 4
linear-conv-kernel-dim: 4
linear-key-head-dim: 128
linear-value-head-dim: 128
linear-num-key-heads: 16
linear-num-value-heads: 32
num-experts: 512
moe-router-topk: 10
moe-ffn-hidden-size: 512
moe-shared-expert-intermediate-size: 512
moe-shared-expert-gate: true
moe-aux-loss-coeff: 0.001
moe-router-dtype: fp32
swiglu: true
normalization: RMSNorm
norm-epsilon: 1e-6
apply-layernorm-1p: true
disable-bias-linear: true
untie-embeddings-and-output-weights: true
position-embedding-type: rope
rotary-base: 10000000
rotary-percent: 0.25
seq-length: 4096
max-position-embeddings: 262144
hidden-dropout: 0
attention-dropout: 0
vocab-size: 151936  # For the planner. Training takes the size of your tokenizer.

# Its layout
pipeline-model-parallel-size: 2
expert-model-parallel-size: 32
moe-token-dispatcher-type: alltoall
bf16: true
use-distributed-optimizer: true
overlap-grad-reduce: true
overlap-param-gather: true
micro-batch-size: 1
global-batch-size: 512

# The run
train-iters: 500000
lr: 1.2e-4
min-lr: 1.2e-5
lr-decay-style: cosine
lr-warmup-iters: 2000
adam-beta2: 0.95
weight-decay: 0.1
split: 9990,8,2
eval-interval: 1000
eval-iters: 10
log-interval: 10
log-throughput: true
