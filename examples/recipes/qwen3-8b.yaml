# Qwen3-8B on 8 GPUs of 80 GB.

# The model
num-layers: 36
hidden-size: 4096
ffn-hidden-size: 12288
num-attention-heads: 32
group-query-attention: true
num-query-groups: 8
kv-channels: 128
qk-layernorm: true
swiglu: true
normalization: RMSNorm
disable-bias-linear: true
untie-embeddings-and-output-weights: true
position-embedding-type: rope
rotary-base: 1000000
norm-epsilon: 1e-6
seq-length: 4096
max-position-embeddings: 40960
hidden-dropout: 0
attention-dropout: 0
vocab-size: 151936  # For the planner. Training takes the size of your tokenizer.

# Its layout
tensor-model-parallel-size: 2
sequence-parallel: true
bf16: true
use-distributed-optimizer: true
overlap-grad-reduce: true
overlap-param-gather: true
micro-batch-size: 1
global-batch-size: 512

# The run
train-iters: 500000
lr: 3e-4
min-lr: 3e-5
lr-decay-style: cosine
lr-warmup-iters: 2000
adam-beta2: 0.95
weight-decay: 0.1
split: 9990,8,2
eval-interval: 1000
eval-iters: 10
log-interval: 10
log-throughput: true
