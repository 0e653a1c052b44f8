# Kimi K2 on 1024 GPUs of 80 GB.

# The model
num-layers: 61
hidden-size: 7168
ffn-hidden-size: 18432
num-attention-heads: 64
multi-latent-attention: true
q-lora-rank: 1536
kv-lora-rank: 512
qk-head-dim: 128
qk-pos-emb-head-dim: 64
v-head-dim: 128
qk-layernorm: true
num-experts: 384
moe-layer-freq: "[0]+[1]*60"
moe-router-topk: 8
moe-ffn-hidden-size: 2048
moe-shared-expert-intermediate-size: 2048
moe-router-topk-scaling-factor: 2.827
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
rope-type: yarn
rotary-base: 50000
rotary-scaling-factor: 32
yarn-beta-fast: 1
mscale-all-dim: 1
norm-epsilon: 1e-6
seq-length: 4096
max-position-embeddings: 131072
hidden-dropout: 0
attention-dropout: 0
vocab-size: 163840  # For the planner. Training takes the size of your tokenizer.

# Its layout
tensor-model-parallel-size: 4
sequence-parallel: true
pipeline-model-parallel-size: 16
decoder-last-pipeline-num-layers: 1
expert-model-parallel-size: 32
expert-tensor-parallel-size: 1
moe-token-dispatcher-type: alltoall
bf16: true
use-distributed-optimizer: true
overlap-grad-reduce: true
overlap-param-gather: true
micro-batch-size: 1
global-batch-size: 8192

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
