#!/usr/bin/env bash
# Run this on every machine. The first argument is a settings file (.yaml) or a plain file of flags; later ones
# add to it or override it.
#
#   NODES=4 HEAD=first-machine examples/multi_node.sh examples/recipes/qwen3-30b-a3b.yaml \
#       --data-path corpus_text_document --tokenizer-type HuggingFaceTokenizer --tokenizer-model Qwen/Qwen3-30B-A3B \
#       --save /shared/run --load /shared/run --save-interval 1000
#
# All machines must see the same --save folder. Data and --data-cache-path may be on their own disks.
set -euo pipefail

# Splits the file into words as a shell would, with comments, quotes and backslashes. Nothing is expanded.
flags=()
read_flags() {
    local text word='' has_word='' quote='' character next i
    text=$(tr -d '\r' < "$1")$'\n'
    text=${text#$'\xef\xbb\xbf'}
    for ((i = 0; i < ${#text}; i++)); do
        character=${text:i:1} next=${text:i+1:1}
        if [[ $quote == '#' ]]; then
            [[ $character != $'\n' ]] || quote=''
        elif [[ $character == "$quote" ]]; then
            quote=''
        elif [[ $character == \\ && (-z $quote || ($quote == \" && $next == [\"\\\$\`$'\n'])) ]]; then
            [[ $next == $'\n' ]] || word+=$next has_word=1
            ((++i))
        elif [[ -n $quote ]]; then
            word+=$character
        elif [[ $character == [\"\'] ]]; then
            quote=$character has_word=1
        elif [[ $character == '#' && -z $has_word ]]; then
            quote='#'
        elif [[ $character == [[:space:]] ]]; then
            [[ -z $has_word ]] || flags+=("$word")
            word='' has_word=''
        else
            word+=$character has_word=1
        fi
    done
    [[ -z $quote ]] || { echo "error: $1 has a $quote that is never closed." >&2; exit 2; }
    [[ -z $has_word ]] || flags+=("$word")
}
case $1 in
    *.yaml | *.yml) flags=(--yaml-cfg "$1") ;;
    *) read_flags "$1" ;;
esac

# After SIGTERM the ranks save. Without this, torchrun would kill them after 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}
exec "${PYTHON:-python3}" -m torch.distributed.run \
    --nnodes "${NODES:?set NODES to the number of machines}" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend c10d --rdzv-endpoint "${HEAD:?set HEAD to the name of one machine}:${PORT:-29400}" \
    --rdzv-id "${RUN_ID:-run}" --max-restarts "${RESTARTS:-3}" \
    "$(dirname "$0")/../pretrain_gpt.py" ${flags[@]+"${flags[@]}"} "${@:2}"
