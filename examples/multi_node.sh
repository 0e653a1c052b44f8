#!/usr/bin/env bash
# Run this on every machine. The first argument is a file of flags; later ones add to it or override it.
#
#   NODES=4 HEAD=first-machine examples/multi_node.sh examples/recipes/qwen3-30b-a3b.flags \
#       --data-path corpus_text_document --tokenizer-type HuggingFaceTokenizer --tokenizer-model Qwen/Qwen3-30B-A3B \
#       --save /shared/run --load /shared/run --save-interval 1000
#
# All machines must see the same --save folder. Data and --data-cache-path may be on their own disks.
set -euf -o pipefail
flags=$(tr -d '\r' < "$1" | sed 's/#.*//')
# shellcheck disable=SC2086  # The file's words are meant to be split.
exec "${PYTHON:-python3}" -m torch.distributed.run \
    --nnodes "${NODES:?set NODES to the number of machines}" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend c10d --rdzv-endpoint "${HEAD:?set HEAD to the name of one machine}:${PORT:-29400}" \
    --rdzv-id "${RUN_ID:-run}" --max-restarts "${RESTARTS:-3}" \
    "$(dirname "$0")/../pretrain_gpt.py" $flags "${@:2}"
