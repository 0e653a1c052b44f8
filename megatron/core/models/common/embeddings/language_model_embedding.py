"""Token ids to the first hidden states."""

import torch
from torch import Tensor

from megatron.core._base.sharded_module import ShardedModule
from megatron.core._base.sharding import Sharding
from megatron.core._initialization import add_parameter
from megatron.core._kernels.embedding import embedding
from megatron.core._parallel import transfers
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import VocabParallelEmbedding
from megatron.core.tensor_parallel.layers import check_ids
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer._costs import pieces
from megatron.core.transformer._costs.cost import Cost, chain, kernel
from megatron.core.transformer._costs.scenario import Scenario
from megatron.core.transformer._noise import HiddenDropout

__all__ = ["LanguageModelEmbedding"]


class _PositionEmbedding(ShardedModule):
    def __init__(self, config: TransformerConfig, positions: int) -> None:
        super().__init__()
        partial_over = ("tp",) if config.sequence_parallel else ()
        sharding = Sharding((positions, config.hidden_size), partial_over=partial_over)
        self.weight = add_parameter(
            self, "weight", sharding, config.embedding_init_method, config, "positions"
        )

    def forward(self, position_ids: Tensor) -> Tensor:
        return embedding(position_ids, self.weight)


class LanguageModelEmbedding(MegatronModule):
    """Turns token ids into hidden states: word embeddings, any learned positions, and dropout."""

    def __init__(
        self,
        config: TransformerConfig,
        vocab_size: int,
        max_sequence_length: int,
        position_embedding_type: str = "learned_absolute",
        *,
        pg_collection: ProcessGroupCollection | None = None,
        unpadded_vocab_size: int | None = None,
    ) -> None:
        super().__init__(config, pg_collection)
        self.word_embeddings = VocabParallelEmbedding(
            vocab_size,
            config.hidden_size,
            init_method=config.embedding_init_method,
            reduce_scatter_embeddings=config.sequence_parallel,
            config=config,
            tp_group=self.pg_collection.tp,
            unpadded_num_embeddings=unpadded_vocab_size,
        )
        is_learned = position_embedding_type == "learned_absolute"
        self.position_embeddings = _PositionEmbedding(config, max_sequence_length) if is_learned else None
        self.embedding_dropout = HiddenDropout(config.hidden_dropout, self.pg_collection, config)

    def forward(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        """Embed ids [b, s] as [s, b, h], or under sequence parallelism as this rank's [s / TP, b, h]."""
        is_split = self.config.sequence_parallel
        hidden = self.word_embeddings(input_ids if is_split else input_ids.T)
        if self.position_embeddings:
            check_ids(position_ids, len(self.position_embeddings.weight), "position", "learned positions")
            own_positions = transfers.split(position_ids.T, self.pg_collection.tp if is_split else None)
            hidden = hidden + self.position_embeddings(own_positions)
        if self.config.embedding_multiplier != 1:
            hidden = hidden * self.config.embedding_multiplier
        if self.config.fp32_residual_connection:
            hidden = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
        return self.embedding_dropout(hidden)

    def planned_cost(self, s: Scenario) -> Cost:
        """Backward makes a gradient as large as the table, unless it can add rows to the whole step's."""
        row = s.config.hidden_size * s.width
        table_rows, _ = s.vocabulary_rows
        gradient_rows = s.tokens if s.grad_width >= 4 else s.tokens + table_rows
        lookup = kernel(8 * s.tokens, gradient_rows * row)
        return chain(lookup, pieces.leave_tp(s, s.tokens * row), pieces.dropout(s))
