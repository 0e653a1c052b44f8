"""Your own model, data and loss under `megatron.training.pretrain`, which brings the flags and the loop.

    torchrun --nproc-per-node 2 examples/own_model.py --expert-model-parallel-size 2 --num-experts 4 \
        --num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 32 --max-position-embeddings 32 \
        --micro-batch-size 8 --train-iters 60 --lr 1e-2 --log-interval 20 --eval-iters 2 --stride 3

The model has no attention: each token is classified by a stack of MoE layers.
"""

from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.core.enums import ModelType
from megatron.core.tensor_parallel import ColumnParallelLinear, VocabParallelEmbedding
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.training import get_args, pretrain
from megatron.training.utils import get_batch_on_this_tp_rank

VOCABULARY = 64


class ExpertsOnly(MegatronModule):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        common: dict[str, Any] = {"config": config, "init_method": config.init_method}
        self.embedding = VocabParallelEmbedding(VOCABULARY, config.hidden_size, **common)
        self.layers = nn.ModuleList(MoELayer(config, layer_number=n + 1) for n in range(config.num_layers))
        self.output = ColumnParallelLinear(config.hidden_size, VOCABULARY, gather_output=True, **common)

    def forward(self, tokens: Tensor) -> Tensor:
        """Map tokens [b, s] to logits [s, b, V]."""
        hidden = self.embedding(tokens.T)
        for layer in self.layers:
            hidden = hidden + layer(hidden)[0]
        return self.output(hidden)[0]


class Counting(torch.utils.data.Dataset[dict[str, Tensor]]):
    """Sample i counts up from i in steps of --stride."""

    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        text = (index + get_args().stride * torch.arange(get_args().seq_length + 1)) % VOCABULARY
        return {"tokens": text[:-1], "labels": text[1:]}


def forward_step(batches: Iterator[dict[str, Tensor]], model: nn.Module) -> tuple[Tensor, Callable[..., Any]]:
    batch = get_batch_on_this_tp_rank(batches)

    def loss_func(logits: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        loss = F.cross_entropy(logits.flatten(0, 1), batch["labels"].T.flatten())
        return loss, {"lm loss": loss}

    return model(batch["tokens"]), loss_func


def add_flags(parser: ArgumentParser) -> ArgumentParser:
    parser.add_argument("--stride", type=int, default=1)
    return parser


if __name__ == "__main__":
    pretrain(
        lambda sizes: [Counting(size) for size in sizes],
        ExpertsOnly,
        ModelType.encoder_or_decoder,
        forward_step,
        extra_args_provider=add_flags,
        args_defaults={"tokenizer_type": "NullTokenizer", "vocab_size": VOCABULARY},
    )
