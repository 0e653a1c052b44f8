"""Megatron's flags for features that this library lacks. Each is refused by name, with a way out.

The few that `get_args()` also has as settings are declared in `no_effect.RefusedFlags`.
"""

_GROUPS = {
    "It is for Megatron's inference server; export the model, and serve that.": """
        --inference-* --incoming-requests-* --max-tokens-to-oom --num-tokens-to-generate
        --prompts --prompt-file* --top-n-logprobs
        --output-path --output-every-n-results --return-log-probs --temperature --top_k --top_p
        --flash-decode --enable-chunked-prefill --use-legacy-static-engine --suspend-* --stop-words
        --termination-id --decode-only-cuda-graphs --use-coordinator --no-record-throughput --async-mode
        --moe-pad-experts-for-cuda-graph-inference --use-flashinfer-fused-rope""",
    "There is no reinforcement learning here.": """
        --rl-* --no-rl-* --grpo-* --langrl-* --perform-rl-step --refit-method""",
    "That part is not built in; --spec gives parts of your own.": """
        --mamba-* --hybrid-* --is-hybrid-model --dsa-* --openai-gelu --no-rope-freq --mtp-use-repeated-layer
        --qk-l2-norm --moe-apply-probs-on-input --apply-residual-connection-post-layernorm""",
    "Only decoders of text are trained here.": """
        --encoder-* --decoder-num-layers --decoder-seq-length --bert-* --img-h --img-w --patch-dim
        --vocab-extra-ids --disable-vision-class-token --dataset-provider --model-provider --total-seq-length
        --language-model-checkpoint --dataloader-seq-length --packing-buffer-size --use-packed-sequence""",
    "There is no distillation, quantisation or elastic training here.": """
        --export-* --flextron --enable-router --budget-* --*-int-list --binary-mask --soft-mask --slice
        --hard-sample-th --linear-scaler-* --loss-alpha --lr-mult-router --original-model-sample-prob
        --router-beta --router-gbs --router-inter-dim --router-std --tau-*""",
    "Muon shares its matrices out by itself; drop it.": "--no-use-layer-wise-param-layout",
    "It follows from --hidden-size and --mup-base-hidden-size; drop it.": "--mup-width-mult",
    "There is no filling in of the middle here.": "--fim-*",
    "FP8 covers every layer, or none.": "--first-last-layers-bf16 --num-layers-at-*-in-bf16",
    "Use --skip-spikes-above.": "--check-for-large-grads",
    "Evaluation takes --eval-iters batches of --global-batch-size.": "--eval-global-batch-size",
    "It tests Megatron itself; drop it.": "--error-injection-* --test-mode",
}
WAY_OUT = {pattern: way_out for way_out, patterns in _GROUPS.items() for pattern in patterns.split()}
"""By flag. A * stands for any text."""
