"""A decoder-only language model, or one pipeline stage of it."""

import dataclasses
from typing import Any

from torch import Tensor

from megatron.core import _comm, _context_parallel, _microbatch, _rng, _transfers
from megatron.core._errors import UserError
from megatron.core._microbatch import Microbatch, SampleCounter
from megatron.core.models.common._output_layer import OutputLayer
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.layers import _vocabulary_sharding
from megatron.core.transformer import MegatronModule, ModuleSpec, TransformerConfig
from megatron.core.transformer.enums import ModelType
from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules

__all__ = ["GPTModel"]

_POSITION_EMBEDDINGS = ("learned_absolute", "rope", "none")
_EMBEDDING_KEY = "embedding.word_embeddings.weight"


class GPTModel(MegatronModule):
    """`vocab_size` is the padded size. Ids from `unpadded_vocab_size` on never enter the softmax."""

    model_type = ModelType.encoder_or_decoder

    def __init__(
        self,
        config: TransformerConfig,
        transformer_layer_spec: ModuleSpec | TransformerBlockSubmodules,
        vocab_size: int,
        max_sequence_length: int,
        pre_process: bool = True,
        post_process: bool = True,
        fp16_lm_cross_entropy: bool = False,
        parallel_output: bool = True,
        share_embeddings_and_output_weights: bool = False,
        position_embedding_type: str = "learned_absolute",
        rotary_percent: float = 1.0,
        rotary_base: int = 10000,
        rope_scaling: bool = False,
        rope_scaling_factor: float = 8.0,
        *,
        seq_len_interpolation_factor: float | None = None,
        mtp_block_spec: None = None,
        pg_collection: ProcessGroupCollection | None = None,
        vp_stage: int | None = None,
        unpadded_vocab_size: int | None = None,
    ) -> None:
        super().__init__(config, pg_collection)
        if position_embedding_type not in _POSITION_EMBEDDINGS:
            raise UserError(
                f"position_embedding_type {position_embedding_type!r} is not one of {_POSITION_EMBEDDINGS}."
            )
        if mtp_block_spec is not None:
            raise UserError("Multi-token prediction is not supported; leave mtp_block_spec out.")
        groups = self.pg_collection
        self.vocab_size, self.max_sequence_length = vocab_size, max_sequence_length
        self.pre_process, self.post_process, self.vp_stage = pre_process, post_process, vp_stage
        self.parallel_output, self.position_embedding_type = parallel_output, position_embedding_type
        self.share_embeddings_and_output_weights = share_embeddings_and_output_weights
        self._samples = SampleCounter()
        if pre_process:
            with _rng.scope("embedding"):
                sizes = vocab_size, max_sequence_length, position_embedding_type
                self.embedding = LanguageModelEmbedding(
                    config, *sizes, pg_collection=groups, unpadded_vocab_size=unpadded_vocab_size
                )
        if position_embedding_type == "rope":
            turning = rotary_percent, config.rotary_interleaved, seq_len_interpolation_factor, rotary_base
            self.rotary_pos_emb = RotaryEmbedding(
                config.kv_channels,
                *turning,
                rope_scaling,
                rope_scaling_factor,
                config.use_cpu_initialization,
                groups.cp,
            )
        self.decoder = TransformerBlock(
            config, transformer_layer_spec, True, pre_process, post_process, groups, vp_stage
        )
        self._build_output_layer(unpadded_vocab_size)

    def _build_output_layer(self, unpadded_vocab_size: int | None) -> None:
        """Tied weights on two stages are two copies, which start equal and get the same gradient."""
        config, groups = self.config, self.pg_collection
        table = _vocabulary_sharding(self.vocab_size, unpadded_vocab_size, config.hidden_size, groups.tp)
        if not self.share_embeddings_and_output_weights:
            if self.post_process:
                with _rng.scope("output"):
                    self.output_layer = OutputLayer(config, groups, table, config.init_method)
        elif self.pre_process and self.post_process:
            self.output_layer = OutputLayer(config, groups, table, None)
        elif self.pre_process or self.post_process:
            table = dataclasses.replace(table, partial_over=("embd",))
            if self.pre_process:
                vars(self.embedding.word_embeddings)["_shardings"]["weight"] = table
            else:
                self.output_layer = OutputLayer(
                    config, groups, dataclasses.replace(table, copy_of=_EMBEDDING_KEY), 0.0
                )
            weight = self.shared_embedding_or_output_weight().detach()
            if config.perform_initialization and not weight.is_meta:
                travelling = weight.to(_comm.device(groups.embd))
                _comm.broadcast(travelling, groups.embd)
                weight.copy_(travelling)

    def shared_embedding_or_output_weight(self) -> Tensor:
        weight = self.embedding.word_embeddings.weight if self.pre_process else self.output_layer.weight
        assert weight is not None
        return weight

    def set_input_tensor(self, input_tensor: Tensor | list[Tensor | None] | None) -> None:
        """The previous pipeline stage's output."""
        self.decoder.set_input_tensor(input_tensor[0] if isinstance(input_tensor, list) else input_tensor)

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        attention_mask: Tensor | None,
        decoder_input: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        packed_seq_params: PackedSeqParams | None = None,
        runtime_gather_output: bool | None = None,
        loss_mask: Tensor | None = None,
        padding_mask: Tensor | None = None,
    ) -> Tensor:
        """The loss [b, s] of each label, or logits [b, s, V / TP]; before the last stage, hidden states.

        Inputs are [b, s], for this context-parallel rank's tokens. `attention_mask` is True where hidden, and
        None is causal. `padding_mask` is True for tokens that the routers should not count. As in Megatron,
        rotary angles follow a token's place in its sequence rather than `position_ids`, and applying
        `loss_mask` is left to the caller.
        """
        known = decoder_input if self.pre_process else self.decoder.input_tensor
        length, batch_size = self._local_shape(input_ids, known)
        microbatch = self._microbatch(length, batch_size, packed_seq_params)
        with microbatch.active():
            if self.pre_process and decoder_input is None:
                decoder_input = self.embedding(input_ids, position_ids)
            hidden = self.decoder(
                decoder_input, attention_mask, **self._layer_inputs(length, microbatch, padding_mask)
            )
        if not self.post_process:
            return hidden
        tied = self.share_embeddings_and_output_weights
        weight = self.shared_embedding_or_output_weight() if tied else self.output_layer.weight
        gather = not self.parallel_output if runtime_gather_output is None else runtime_gather_output
        return self.output_layer(hidden, weight, labels, gather)

    def _local_shape(self, input_ids: Tensor, hidden: Tensor | None) -> tuple[int, int]:
        """The tokens of a row that this context-parallel rank holds, and the rows."""
        if hidden is None:
            return input_ids.shape[1], input_ids.shape[0]
        return len(hidden) * _comm.size(self._sequence_group), hidden.shape[1]

    @property
    def _sequence_group(self) -> _comm.Group:
        return self.pg_collection.tp if self.config.sequence_parallel else None

    def _microbatch(self, length: int, batch_size: int, packed: PackedSeqParams | None) -> Microbatch:
        groups = self.pg_collection
        return dataclasses.replace(
            _microbatch.current(),
            first_sample=self._samples.first_sample(batch_size, groups.dp) if self.training else 0,
            boundaries=packed and packed._boundaries(length * _comm.size(groups.cp)),
        )

    def _layer_inputs(
        self, length: int, microbatch: Microbatch, padding_mask: Tensor | None
    ) -> dict[str, Any]:
        inputs = {}
        if padding_mask is not None:
            inputs["padding_mask"] = _transfers.split(padding_mask, self._sequence_group, dim=1)
        if self.position_embedding_type == "rope":
            device = next(self.parameters(), self.rotary_pos_emb.inv_freq).device
            positions = _context_parallel.positions(
                length, self.pg_collection.cp, None, microbatch.boundaries, device, restart=True
            )
            inputs["rotary_pos_emb"] = self.rotary_pos_emb._angles(positions)
        return inputs

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Megatron lists a tied output weight that does not exist as None."""
        if state_dict.get(prefix + "output_layer.weight", 0) is None:
            del state_dict[prefix + "output_layer.weight"]
        super()._load_from_state_dict(state_dict, prefix, *arguments)
