# Mixtral-8x7B on 64 GPUs of 80 GB.

# The model
num-layers: 32
hidden-size: 4096
num-attention-heads: 32
group-query-attention: true
num-query-groups: 8
num-experts: 8
moe-router-topk: 2
moe-ffn-hidden-size: 14336
moe-aux-loss-coeff: 0.01
swiglu: true
normalization: RMSNorm
disable-bias-linear: true
untie-embeddings-and-output-weights: true
position-embedding-type: rope
rotary-base: 1000000
seq-length: 4096
max-position-embeddings: 32768
hidden-dropout: 0
attention-dropout: 0
init-method-std: 0.01
vocab-size: 32000  # For the planner. Training takes the size of your tokenizer.

# Its layout
pipeline-model-parallel-size: 4
expert-model-parallel-size: 8
moe-token-dispatcher-type: alltoall
bf16: true
use-distributed-optimizer: true
overlap-grad-reduce: true
overlap-param-gather: true
micro-batch-size: 1
global-batch-size: 512

# The run
train-iters: 500000
lr: 1e-4
min-lr: 1e-5
lr-decay-style: cosine
lr-warmup-iters: 2000
adam-beta2: 0.95
weight-decay: 0.1
split: 9990,8,2
eval-interval: 1000
eval-iters: 10
log-interval: 10
log-throughput: true
