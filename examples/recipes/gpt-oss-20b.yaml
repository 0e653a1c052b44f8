# gpt-oss-20b on 16 GPUs of 80 GB.

# The model
num-layers: 24
hidden-size: 2880
num-attention-heads: 64
group-query-attention: true
num-query-groups: 8
kv-channels: 64
softmax-type: learnable
window-size: "127,0"
window-attn-skip-freq: 2
num-experts: 32
moe-router-topk: 4
moe-ffn-hidden-size: 2880
moe-aux-loss-coeff: 0.001
moe-router-dtype: fp32
quick-geglu: true
glu-linear-offset: 1
activation-func-clamp-value: 7
normalization: RMSNorm
untie-embeddings-and-output-weights: true
position-embedding-type: yarn
rotary-base: 150000
rotary-scaling-factor: 32
no-yarn-correction-range-round-to-int: true
seq-length: 4096
max-position-embeddings: 131072
hidden-dropout: 0
attention-dropout: 0
vocab-size: 201088  # For the planner. Training takes the size of your tokenizer.

# Its layout
pipeline-model-parallel-size: 2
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
