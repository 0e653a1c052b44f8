"""The flags that a checkpoint records, and which of them make up its model."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing
from megatron.core._errors import UserError
from megatron.core._options import options
from megatron.training import _checkpoint_store
from megatron.training._flags import validation

SHAPE = """
    num_layers hidden_size num_attention_heads num_query_groups kv_channels ffn_hidden_size swiglu
    squared_relu add_bias_linear add_qkv_bias normalization layernorm_zero_centered_gamma qk_layernorm
    untie_embeddings_and_output_weights position_embedding_type rotary_interleaved rotary_percent
    num_moe_experts moe_ffn_hidden_size moe_layer_freq moe_shared_expert_intermediate_size
    moe_shared_expert_gate moe_router_enable_expert_bias multi_latent_attention mtp_num_layers
""".split()  # noqa: SIM905
"""They decide what the weights are and mean."""
BEHAVIOUR = """
    layernorm_epsilon bias_gelu_fusion rotary_base rotary_seq_len_interpolation_factor use_rope_scaling
    rope_scaling_factor window_size moe_router_topk moe_router_score_function moe_router_pre_softmax
    moe_router_topk_scaling_factor moe_router_num_groups moe_router_group_topk
""".split()  # noqa: SIM905
"""They change what the same weights compute. Only fine-tuning may change them."""
_COMPANIONS = ("group_query_attention", "max_position_embeddings")
_UNLESS_GIVEN = ("seq_length", "moe_router_load_balancing_type", "moe_aux_loss_coeff", "moe_router_dtype")
_TOKENIZER = ("tokenizer_type", "vocab_size")


def source(args: Namespace) -> tuple[Path, bool] | None:
    """The verified checkpoint that the flags ask for, and whether only its weights are wanted."""
    if args.load is not None and (folder := _checkpoint_store.find(Path(args.load), args.ckpt_step)):
        return folder, args.finetune or folder.name == "release"
    if args.pretrained_checkpoint is not None:
        step = args.ckpt_step if args.load is None else None
        if folder := _checkpoint_store.find(Path(args.pretrained_checkpoint), step):
            return folder, True
        raise UserError(
            f"--pretrained-checkpoint {args.pretrained_checkpoint} holds no checkpoint; check it."
        )
    if args.load is None:
        return None
    is_own_folder = args.save is not None and Path(args.save).resolve() == Path(args.load).resolve()
    if is_own_folder and not (args.exit_on_missing_checkpoint or args.use_checkpoint_args):
        return None
    way_out = "" if is_own_folder else " To start afresh, drop --load or make it the --save folder."
    raise UserError(f"--load {args.load} holds no checkpoint; check the path.{way_out}")


def adopt_if_asked(args: Namespace) -> Namespace:
    if args.use_checkpoint_args and (found := source(args)):
        adopt(args, found[0])
    return args


def adopt(args: Namespace, folder: Path) -> None:
    """Overwrite the model's flags with the checkpoint's, and the tokenizer's unless one was given."""
    state = dist_checkpointing.load_common_state_dict(folder)
    saved, given = _with_defaults(state, folder), args._line.given
    names = [*SHAPE, *BEHAVIOUR, *_COMPANIONS, *(name for name in _UNLESS_GIVEN if name not in given)]
    vars(args).update({name: saved[name] for name in names})
    if not given & {*_TOKENIZER, "tokenizer_model", "vocab_file"}:
        vars(args).update({name: saved[name] for name in _TOKENIZER})
        vars(args).update({name: str(folder / path) for name, path in state["tokenizer"].items()})


def for_one_process(folder: Path) -> Namespace:
    """Checked settings that build the checkpoint's whole model in fp32, and drop no tokens."""
    args = validation.read(["--skip-train", "--micro-batch-size", "1"])
    args.rank, args.world_size = 0, 1
    adopt(args, folder)
    return validation.validate(args)


def differences(args: Namespace, state: Mapping[str, Any], folder: Path, names: list[str]) -> Iterator[str]:
    ours, saved = _in_effect(validation.values(args)), _in_effect(_with_defaults(state, folder))
    for name in names:
        if ours[name] != saved[name]:
            flag, is_switch = validation.flag_of(name), isinstance(ours[name], bool)
            default = _defaults()[name]
            now, then = (
                ("not given" if value == default else "given") if is_switch else value
                for value in (ours[name], saved[name])
            )
            yield f"{flag} ({name}) is {now} now and {then} in the checkpoint."


def _defaults() -> dict[str, Any]:
    return {field.name: field.default for field, _ in options(*validation.FLAG_GROUPS)}


def _with_defaults(state: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A flag that is newer than the checkpoint had its default."""
    if "args" not in state:
        raise UserError(f"{folder} records no flags; load it with megatron.core.dist_checkpointing.")
    return _defaults() | state["args"]


def _in_effect(flags: dict[str, Any]) -> dict[str, Any]:
    """With the flags that this model does not read made equal, and equal patterns spelled alike."""
    freq, experts = flags["moe_layer_freq"], flags["num_moe_experts"]
    if isinstance(freq, list) and all(freq):
        flags["moe_layer_freq"] = 1
    unread = {
        "moe_": not experts,
        "rotary_": flags["position_embedding_type"] != "rope",
        "ffn_hidden_size": experts and flags["moe_layer_freq"] == 1,
        "bias_gelu_fusion": flags["swiglu"] or flags["squared_relu"] or not flags["add_bias_linear"],
        "add_qkv_bias": flags["add_bias_linear"],
        "rope_scaling_factor": not flags["use_rope_scaling"],
    }
    prefixes = tuple(prefix for prefix, is_unread in unread.items() if is_unread)
    return flags | {name: value for name, value in _defaults().items() if name.startswith(prefixes)}
