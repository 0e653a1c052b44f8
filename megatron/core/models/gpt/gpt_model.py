"""A decoder-only language model, or one pipeline stage of it."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from megatron.core._base import rng
from megatron.core._base.errors import UserError
from megatron.core._kernels._adapters import fp8
from megatron.core._kernels.cross_entropy import cross_entropy
from megatron.core._parallel import comm, context_parallel, transfers
from megatron.core._parallel.document_mask import DocumentMask
from megatron.core._parallel.packing import Boundaries
from megatron.core._step import microbatches
from megatron.core._step.microbatches import Microbatch, SampleCounter
from megatron.core.models.common._output_layer import OutputLayer
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
from megatron.core.models.gpt import _boundaries, _unreached
from megatron.core.models.gpt._config import POSITION_EMBEDDINGS, scaling_problem
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.layers import check_ids, vocabulary_sharding
from megatron.core.transformer import (
    MegatronModule,
    MLATransformerConfig,
    ModuleSpec,
    TransformerConfig,
    _kernel_cases,
    _rotary,
)
from megatron.core.transformer._costs import pieces
from megatron.core.transformer._costs.cost import Cost, chain, cost_of
from megatron.core.transformer._costs.scenario import Scenario
from megatron.core.transformer._features import is_latent
from megatron.core.transformer.enums import ModelType
from megatron.core.transformer.multi_token_prediction import (
    MultiTokenPredictionBlock,
    MultiTokenPredictionBlockSubmodules,
)
from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules

__all__ = ["GPTModel"]


def _check_positions(
    config: TransformerConfig, kind: str, llama3_scaling: bool, interpolation: float | None
) -> None:
    if kind not in POSITION_EMBEDDINGS:
        raise UserError(f"--position-embedding-type {kind} is not one of {', '.join(POSITION_EMBEDDINGS)}.")
    if problem := scaling_problem(is_latent(config) or kind == "yarn", llama3_scaling, interpolation):
        raise UserError(problem)


def _require_the_tied_weight(layer: torch.nn.Module, replacement: torch.nn.Module) -> None:
    """Refuse to lose the last stage's copy of the embedding, for whose gradient the first stage waits."""
    holders = (part for part in layer.modules() if getattr(getattr(part, "weight", None), "shared", False))
    if any(holder not in replacement.modules() for holder in holders):
        raise UserError(
            "output_layer cannot be replaced, as it holds this pipeline stage's copy of the tied embedding. "
            "Build a model with another head with share_embeddings_and_output_weights=False; through "
            "mbridge, set tie_word_embeddings=False and give it weights that have an lm_head."
        )


class GPTModel(MegatronModule):
    """Predicts each next token: it is a decoder-only language model, or one pipeline stage of it.

    `vocab_size` is the padded size. Ids from `unpadded_vocab_size` on never enter the softmax.

    Scaling of the rotary frequencies that is left out follows a config made from flags, since many of
    Megatron's scripts do not pass it on.
    """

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
        rotary_base: float = 10000,
        rope_scaling: bool | None = None,
        rope_scaling_factor: float | None = None,
        *,
        seq_len_interpolation_factor: float | None = None,
        mtp_block_spec: MultiTokenPredictionBlockSubmodules | None = None,
        pg_collection: ProcessGroupCollection | None = None,
        vp_stage: int | None = None,
        unpadded_vocab_size: int | None = None,
    ) -> None:
        super().__init__(config, pg_collection)
        if rope_scaling is None:
            rope_scaling = getattr(config, "use_rope_scaling", False)
        if rope_scaling_factor is None:
            rope_scaling_factor = getattr(config, "rope_scaling_factor", 8.0)
        if seq_len_interpolation_factor is None:
            seq_len_interpolation_factor = getattr(config, "rotary_seq_len_interpolation_factor", None)
        _check_positions(config, position_embedding_type, rope_scaling, seq_len_interpolation_factor)
        groups = self.pg_collection
        self.vocab_size, self.max_sequence_length = vocab_size, max_sequence_length
        self.pre_process, self.post_process, self.vp_stage = pre_process, post_process, vp_stage
        self.parallel_output, self.position_embedding_type = parallel_output, position_embedding_type
        self.share_embeddings_and_output_weights = share_embeddings_and_output_weights
        self.mtp_process = post_process and bool(config.mtp_num_layers)
        if isinstance(config, MLATransformerConfig) and is_latent(config):  # It rotates by its config.
            rotary_percent, rotary_base = config.rotary_percent, config.rotary_base
        self.built_with: dict[str, Any] = {
            "max_position_embeddings": max_sequence_length,
            "untie_embeddings_and_output_weights": not share_embeddings_and_output_weights,
            "position_embedding_type": position_embedding_type,
            "rotary_percent": rotary_percent,
            "rotary_base": rotary_base,
            "use_rope_scaling": rope_scaling,
            "rope_scaling_factor": rope_scaling_factor,
            "rotary_seq_len_interpolation_factor": seq_len_interpolation_factor,
        }
        """The arguments that change the model, by the names of their flags, for checkpoints to record."""
        self._samples = SampleCounter()
        _kernel_cases.prove_together(config, vocab_size)
        if config._padded_vocabulary and config._padded_vocabulary[0] == vocab_size:
            unpadded_vocab_size = unpadded_vocab_size or config._padded_vocabulary[1]
        self.unpadded_vocab_size = unpadded_vocab_size or vocab_size
        if pre_process or self.mtp_process:
            with rng.scope("embedding"):
                sizes = vocab_size, max_sequence_length, position_embedding_type
                self.embedding = LanguageModelEmbedding(
                    config, *sizes, pg_collection=groups, unpadded_vocab_size=unpadded_vocab_size
                )
        if position_embedding_type in ("rope", "yarn") and not config.multi_latent_attention:
            self.rotary_pos_emb = rotary = RotaryEmbedding(
                config.kv_channels,
                rotary_percent,
                config.rotary_interleaved,
                seq_len_interpolation_factor,
                rotary_base,
                rope_scaling,
                rope_scaling_factor,
                config.use_cpu_initialization,
                groups.cp,
            )
            if position_embedding_type == "yarn":
                rotary.inv_freq, rotary.gain = _rotary.yarn(rotary.inv_freq, rotary_base, config)
        self.decoder = TransformerBlock(
            config, transformer_layer_spec, True, pre_process, post_process, groups, vp_stage
        )
        if self.mtp_process:
            self._build_mtp(mtp_block_spec, transformer_layer_spec)
        if post_process:
            self._build_output_layer(unpadded_vocab_size)
        if pre_process != post_process:
            self._tie_across_stages()
        self.unreached_weights = _unreached.Watch(self, were_drawn=config.perform_initialization)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "output_layer" and hasattr(self, name):
            _require_the_tied_weight(self.output_layer, value)
        super().__setattr__(name, value)

    def sharded_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return the state dict for `dist_checkpointing`, which refuses by itself to leave a weight out."""
        self.unreached_weights.check(self, may_load_next=True)
        return super().sharded_state_dict(*args, **kwargs)

    def _build_mtp(
        self,
        spec: MultiTokenPredictionBlockSubmodules | None,
        layers: ModuleSpec | TransformerBlockSubmodules,
    ) -> None:
        stage = {"vp_stage": self.vp_stage, "pp_rank": comm.rank(self.pg_collection.pp)}
        spec = spec or get_gpt_mtp_block_spec(self.config, layers, False, **stage)
        if spec is None:
            raise UserError("With mtp_num_layers, only the last pipeline stage may have post_process=True.")
        self.mtp = MultiTokenPredictionBlock(self.config, spec, self.pg_collection, self.vp_stage)

    def _build_output_layer(self, unpadded_vocab_size: int | None) -> None:
        config, groups = self.config, self.pg_collection
        table = vocabulary_sharding(self.vocab_size, unpadded_vocab_size, config.hidden_size, groups.tp)
        tied_init = None if hasattr(self, "embedding") else 0.0
        own_init = config.embedding_init_method if config.use_mup else config.init_method
        with rng.scope("output"):
            init = tied_init if self.share_embeddings_and_output_weights else own_init
            self.output_layer: Any = OutputLayer(config, groups, table, init, not self.parallel_output)

    def _tie_across_stages(self) -> None:
        """The last stage has copies of the embeddings it needs, which start equal and get equal gradients."""
        owners: dict[str, Any] = {}
        if self.config.mtp_num_layers:
            owners = {name: part for name, part in self.embedding.named_children() if hasattr(part, "weight")}
        elif self.share_embeddings_and_output_weights:
            holder = self.embedding.word_embeddings if self.pre_process else self.output_layer
            owners["word_embeddings"] = holder
        for name, owner in owners.items():
            sharding, weight = owner._shardings["weight"], owner.weight.detach()
            original = None if self.pre_process else f"embedding.{name}.weight"
            owner._shardings["weight"] = dataclasses.replace(
                sharding, partial_over=(*sharding.partial_over, "embd"), copy_of=original
            )
            owner.weight.shared = original is not None
            if self.config.perform_initialization and not weight.is_meta:
                travelling = weight.to(comm.device(self.pg_collection.embd))
                comm.broadcast(travelling, self.pg_collection.embd)
                weight.copy_(travelling)

    def shared_embedding_or_output_weight(self) -> Tensor | None:
        """Give the embedding's weight, or this stage's copy. The output layer may have been wrapped."""
        if hasattr(self, "embedding"):
            return self.embedding.word_embeddings.weight
        parts = self.output_layer.modules() if self.post_process else ()
        return next((part.weight for part in parts if isinstance(part, OutputLayer)), None)

    def set_input_tensor(self, input_tensor: Tensor | list[Tensor | None] | None) -> None:
        """Take the previous pipeline stage's output, for the next forward pass."""
        self.decoder.set_input_tensor(input_tensor[0] if isinstance(input_tensor, list) else input_tensor)

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        attention_mask: Tensor | None,
        decoder_input: Tensor | None = None,
        labels: Tensor | None = None,
        inference_context: None = None,
        packed_seq_params: PackedSeqParams | None = None,
        extra_block_kwargs: dict[str, Any] | None = None,
        runtime_gather_output: bool | None = None,
        *,
        inference_params: None = None,
        loss_mask: Tensor | None = None,
        padding_mask: Tensor | None = None,
    ) -> Tensor:
        """Return the loss [b, s] of `labels`, or logits [b, s, V / TP]; on earlier stages, hidden states.

        Inputs are [b, s], for this context-parallel rank's tokens. `attention_mask` is True where hidden, and
        None is causal. `padding_mask` is True for tokens that the routers should not count. As in Megatron,
        rotary angles follow a token's place in its sequence rather than `position_ids`, and applying
        `loss_mask` to the result is left to the caller. Multi-token prediction runs in training, with
        `labels`; it needs `input_ids` on the last stage too, and applies `loss_mask` itself.
        """
        _refuse_inference(inference_context, inference_params, extra_block_kwargs)
        self.unreached_weights.check(self)
        known = decoder_input if self.pre_process else self.decoder.input_tensor
        length, batch_size = self._local_shape(input_ids, known)
        cp, device = self.pg_collection.cp, (input_ids if known is None else known).device
        boundaries = _boundaries.of_packed_sequences(packed_seq_params, length, cp, device)
        watched = []
        if boundaries is not None and attention_mask is None:
            watched = _boundaries.await_our_attention(self.decoder.layers)
        if isinstance(attention_mask, DocumentMask):
            documents = None
            if boundaries is None:
                documents = _boundaries.of_documents(
                    attention_mask, self.all_layers(), length, batch_size, cp
                )
            if documents is not None:
                boundaries, attention_mask = documents, None
            else:
                attention_mask = attention_mask.dense()
        microbatch = self._microbatch(batch_size, boundaries)
        with microbatch.active(), fp8.scope(self.config):
            if self.pre_process and decoder_input is None:
                decoder_input = self.embedding(input_ids, position_ids)
            inputs = self._layer_inputs(length, microbatch, padding_mask) | {"attention_mask": attention_mask}
            hidden = self.decoder(decoder_input, **inputs)
            _boundaries.require_our_attention(watched)
            if self.mtp_process and self.training and labels is not None:
                batch = self._mtp_batch(input_ids, position_ids, labels, loss_mask)
                hidden = self.mtp(hidden, batch, self.embedding, self._predict, **inputs)
        if not self.post_process:
            return hidden
        gather = not self.parallel_output if runtime_gather_output is None else runtime_gather_output
        return self._predict(hidden, labels, gather)

    def _predict(self, hidden: Tensor, labels: Tensor | None, gather: bool = False) -> Tensor:
        """Give the loss [b, s] of `labels`, or else the logits [b, s, V / TP]."""
        layer, multiplier = self.output_layer, self.config.logit_multiplier
        is_tied = self.share_embeddings_and_output_weights
        weight = self.shared_embedding_or_output_weight() if is_tied else None
        is_ours = type(layer) is OutputLayer
        if is_ours and multiplier != 1:  # On the input, as the fused loss never holds all the logits.
            hidden, multiplier = hidden * multiplier, 1
        if labels is not None and is_ours and layer.may_fuse_the_loss:
            return layer(hidden, weight, labels=labels)[0]
        result = layer(hidden, weight=weight, runtime_gather_output=gather and labels is None)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise UserError(f"output_layer must return (logits, None), not a {type(result).__name__}.")
        logits = result[0] if multiplier == 1 else result[0] * multiplier
        if labels is None:
            return logits.transpose(0, 1).contiguous()
        return self.compute_language_model_loss(labels, logits)

    def compute_language_model_loss(self, labels: Tensor, logits: Tensor) -> Tensor:
        """Give the loss [b, s] of `labels` [b, s], from `logits` [s, b, V / TP] or [s, b, V]."""
        tp, width = self.pg_collection.tp, logits.shape[-1]
        is_split = width * comm.size(tp) == self.vocab_size
        is_whole = comm.size(tp) == 1 or width in (self.vocab_size, self.unpadded_vocab_size)
        if logits.shape[:-1] != labels.T.shape or not (is_split or is_whole):
            raise UserError(
                f"Labels {tuple(labels.shape)} need logits [s, b, V / TP] or [s, b, V] with V = "
                f"{self.vocab_size}, not {tuple(logits.shape)}. For another head, leave the labels out."
            )
        group = tp if is_split else None
        known = min(width * comm.size(group), self.unpadded_vocab_size)
        check_ids(labels.clamp(min=0), known, "label", "vocabulary")
        losses = cross_entropy(logits.flatten(0, 1), labels.T.flatten(), comm.rank(group) * width, group)
        return losses.view(logits.shape[:2]).T.contiguous()

    def _mtp_batch(
        self, ids: Tensor | None, positions: Tensor | None, labels: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        positions = positions if self.embedding.position_embeddings else ids  # Otherwise they go unread.
        if ids is None or positions is None:
            raise UserError("Multi-token prediction needs input_ids and position_ids on the last stage too.")
        return ids, positions, labels, torch.ones_like(labels) if mask is None else mask

    def _local_shape(self, input_ids: Tensor, hidden: Tensor | None) -> tuple[int, int]:
        """Count the tokens of a row that this context-parallel rank holds, and the rows."""
        if hidden is None:
            return input_ids.shape[1], input_ids.shape[0]
        return len(hidden) * comm.size(self._sequence_group), hidden.shape[1]

    @property
    def _sequence_group(self) -> comm.Group:
        return self.pg_collection.tp if self.config.sequence_parallel else None

    def all_layers(self) -> list[Any]:
        """List this chunk's layers, with those of multi-token prediction."""
        layers: list[Any] = list(self.decoder.layers)
        if self.mtp_process:
            layers += [depth.mtp_model_layer for depth in self.mtp.layers]
        return layers

    def _microbatch(self, batch_size: int, boundaries: Boundaries | None) -> Microbatch:
        first_sample = self._samples.first_sample(batch_size, self.pg_collection.dp) if self.training else 0
        return dataclasses.replace(microbatches.current(), first_sample=first_sample, boundaries=boundaries)

    def _layer_inputs(
        self, length: int, microbatch: Microbatch, padding_mask: Tensor | None
    ) -> dict[str, Any]:
        inputs: dict[str, Any] = {}
        if padding_mask is not None:
            inputs["padding_mask"] = transfers.split(padding_mask, self._sequence_group, dim=1)
        if hasattr(self, "rotary_pos_emb"):
            device = next(self.parameters(), self.rotary_pos_emb.inv_freq).device
            positions = context_parallel.positions(
                length, self.pg_collection.cp, None, microbatch.boundaries, device, restart=True
            )
            inputs["rotary_pos_emb"] = self.rotary_pos_emb.rotation(positions)
        return inputs

    def cost_after_the_layers(self, s: Scenario) -> Cost:
        """State the cost of the last norm, multi-token prediction and the loss."""
        loss, further = cost_of(self.output_layer, s), Cost()
        if self.mtp_process:
            further = cost_of(self.mtp, s, embedding=cost_of(self.embedding, s), loss=loss)
        return chain(pieces.stream_norm(s), further, loss)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Megatron lists a tied output weight that does not exist as None."""
        if state_dict.get(prefix + "output_layer.weight", 0) is None:
            del state_dict[prefix + "output_layer.weight"]
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def _refuse_inference(context: object, params: object, extra_block_kwargs: object) -> None:
    """Wrappers written for Megatron pass these on as None."""
    if context is not None or params is not None:
        raise UserError(
            "inference_context and inference_params are not supported, as the model keeps no keys and values "
            "between calls. Pass the whole sequence, or export the model to Hugging Face."
        )
    if extra_block_kwargs:
        raise UserError("extra_block_kwargs is not supported. Set such values on your own layers instead.")
