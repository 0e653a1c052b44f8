# MiniMax-M2 on 256 GPUs of 80 GB.

# The model
num-layers: 62
hidden-size: 3072
num-attention-heads: 48
group-query-attention: true
num-query-groups: 8
kv-channels: 128
qk-layernorm-full-width: true
num-experts: 256
moe-router-topk: 8
moe-ffn-hidden-size: 1536
moe-router-score-function: sigmoid
moe-router-enable-expert-bias: true
moe-router-dtype: fp32
moe-router-load-balancing-type: seq_aux_loss
moe-aux-loss-coeff: 0.0001
swiglu: true
normalization: RMSNorm
disable-bias-linear: true
untie-embeddings-and-output-weights: true
position-embedding-type: rope
rotary-base: 5000000
rotary-percent: 0.5
norm-epsilon: 1e-6
seq-length: 4096
max-position-embeddings: 196608
hidden-dropout: 0
attention-dropout: 0
vocab-size: 200064  # For the planner. Training takes the size of your tokenizer.

# Its layout
tensor-model-parallel-size: 2
sequence-parallel: true
pipeline-model-parallel-size: 4
decoder-last-pipeline-num-layers: 14
expert-model-parallel-size: 32
expert-tensor-parallel-size: 1
moe-token-dispatcher-type: alltoall
bf16: true
use-distributed-optimizer: true
overlap-grad-reduce: true
overlap-param-gather: true
micro-batch-size: 1
global-batch-size: 2048

# The run
train-iters: 500000
lr: 2e-4
min-lr: 2e-5
lr-decay-style: cosine
lr-warmup-iters: 2000
adam-beta2: 0.95
weight-decay: 0.1
split: 9990,8,2
eval-interval: 1000
eval-iters: 10
log-interval: 10
log-throughput: true
