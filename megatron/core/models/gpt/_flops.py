"""Megatron's count of model FLOPs, behind `--log-throughput`, from the costs that the parts state."""

from collections import defaultdict

from megatron.core.models.gpt._builder import outline
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer._costs.cost import MODEL_FLOPS, chain, cost_of
from megatron.core.transformer._costs.scenario import Scenario


def flops_per_token(config: TransformerConfig, seq_length: int, vocab_size: int) -> int:
    """Count forward and backward, where backward is twice forward."""
    model = outline(GPTConfig.around(config, seq_length).with_vocabulary(vocab_size))
    s = Scenario(config=model.config, seq_length=seq_length, groups=defaultdict(lambda: 1))
    cost = chain(*(cost_of(layer, s) for layer in model.decoder.layers), model.cost_after_the_layers(s))
    return round(3 * (cost.forward.get(MODEL_FLOPS, 0) + cost.tail.get(MODEL_FLOPS, 0)) / seq_length)
