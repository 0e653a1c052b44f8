# GLM-4.7-Flash on 32 GPUs of 80 GB. Its layer of multi-token prediction is mtp-num-layers: 1.

# The model
num-layers: 47
hidden-size: 2048
ffn-hidden-size: 10240
num-attention-heads: 20
multi-latent-attention: true
q-lora-rank: 768
kv-lora-rank: 512
qk-head-dim: 192
qk-pos-emb-head-dim: 64
v-head-dim: 256
qk-layernorm: true
num-experts: 64
moe-layer-freq: "[0]+[1]*46"
moe-router-topk: 4
moe-ffn-hidden-size: 1536
moe-shared-expert-intermediate-size: 1536
moe-router-topk-scaling-factor: 1.8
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
rope-type: rope
rotary-base: 1000000
latent-norm-epsilon: 1e-6
seq-length: 4096
max-position-embeddings: 202752
hidden-dropout: 0
attention-dropout: 0
vocab-size: 154880  # For the planner. Training takes the size of your tokenizer.

# Its layout
pipeline-model-parallel-size: 2
decoder-last-pipeline-num-layers: 25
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
lr: 2.5e-4
min-lr: 2.5e-5
lr-decay-style: cosine
lr-warmup-iters: 2000
adam-beta2: 0.95
weight-decay: 0.1
split: 9990,8,2
eval-interval: 1000
eval-iters: 10
log-interval: 10
log-throughput: true
