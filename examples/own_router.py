"""ModuleFormer's router against top-k, in one report. Pass your data and tokenizer flags, or none."""

import sys
from typing import Any

import torch
from torch import Tensor

from megatron.cli import main
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.router import TopKRouter


class ModuleFormer(TopKRouter):
    def __init__(self, config: TransformerConfig, **place: Any) -> None:
        super().__init__(config, **place)
        self.hidden = torch.nn.Linear(config.hidden_size, config.hidden_size)

    def gating(self, input: Tensor) -> Tensor:  # An MLP, whose last layer is the usual router.
        return super().gating(torch.nn.functional.gelu(self.hidden(input)))

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:  # Sure of each token, and even over all.
        probs = logits.softmax(-1)
        usage = self.all_tokens(probs).mean(0)
        information = (probs * logits.log_softmax(-1)).sum(-1) - (usage * (usage + 1e-8).log()).sum()
        self.add_loss("mutual_information_loss", -information, coefficient=0.01)
        weights, experts = probs.topk(self.topk)
        return experts, weights


if __name__ == "__main__":
    model = """--num-layers 2 --hidden-size 64 --num-attention-heads 4 --num-experts 8 --seq-length 64
        --max-position-embeddings 64 --micro-batch-size 8 --lr 3e-3 --train-iters 100 --eval-iters 0"""
    data = sys.argv[1:] or ["--mock-data", "--tokenizer-type", "NullTokenizer", "--vocab-size", "256"]
    top_k, own = "runs/routers/top_k.jsonl", "runs/routers/moduleformer.jsonl"
    flags = model.split() + data
    main(["pretrain", *flags, "--metrics-file", top_k, "--moe-aux-loss-coeff", "0.01"])
    main(["pretrain", *flags, "--metrics-file", own, "--moe-router-class", "own_router:ModuleFormer"])
    main(["report", top_k, own])
