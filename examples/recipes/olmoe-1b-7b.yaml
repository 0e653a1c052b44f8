# OLMoE-1B-7B on 8 GPUs of 80 GB.

# The model
num-layers: 16
hidden-size: 2048
num-attention-heads: 16
qk-layernorm-full-width: true
num-experts: 64
moe-router-topk: 8
moe-ffn-hidden-size: 1024
moe-router-pre-softmax: true
moe-aux-loss-coeff: 0.01
moe-z-loss-coeff: 0.001
swiglu: true
normalization: RMSNorm
disable-bias-linear: true
untie-embeddings-and-output-weights: true
position-embedding-type: rope
seq-length: 4096
max-position-embeddings: 4096
hidden-dropout: 0
attention-dropout: 0
vocab-size: 50304  # For the planner. Training takes the size of your tokenizer.

# Its layout
bf16: true
use-distributed-optimizer: true
overlap-grad-reduce: true
overlap-param-gather: true
micro-batch-size: 1
global-batch-size: 1024

# The run
train-iters: 500000
lr: 4e-4
min-lr: 4e-5
lr-decay-style: cosine
lr-warmup-iters: 2500
adam-beta2: 0.95
weight-decay: 0.1
split: 9990,8,2
eval-interval: 1000
eval-iters: 10
log-interval: 10
log-throughput: true
