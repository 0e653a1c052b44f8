"""The flags that a checkpoint records, and which of them make up its model."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from megatron.core._base.errors import UserError
from megatron.core._base.options import options
from megatron.core.dist_checkpointing._loading import load_json_state
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.model_parallel_config import ModelParallelConfig
from megatron.training._flags import validation
from megatron.training._flags.logs import LoggingConfig
from megatron.training._flags.spellings import Spellings
from megatron.training._flags.tokenizer import TokenizerConfig

SHAPE = """
    num_layers hidden_size num_attention_heads num_query_groups kv_channels ffn_hidden_size swiglu
    squared_relu add_bias_linear add_qkv_bias normalization layernorm_zero_centered_gamma qk_layernorm
    qk_layernorm_full_width untie_embeddings_and_output_weights rotary_interleaved rotary_percent
    num_moe_experts moe_ffn_hidden_size moe_layer_freq moe_shared_expert_intermediate_size
    moe_shared_expert_gate moe_router_enable_expert_bias multi_latent_attention mtp_num_layers
    q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim
""".split()  # noqa: SIM905
"""They decide what the weights are and mean."""
BEHAVIOUR = """
    layernorm_epsilon bias_gelu_fusion rotary_base rotary_seq_len_interpolation_factor use_rope_scaling
    rope_scaling_factor window_size moe_router_topk moe_router_score_function moe_router_pre_softmax
    moe_router_topk_scaling_factor moe_router_num_groups moe_router_group_topk position_embedding_type
    rope_type rotary_scaling_factor original_max_position_embeddings beta_fast beta_slow mscale mscale_all_dim
    moe_router_group_score_topk
""".split()  # noqa: SIM905
"""They change what the same weights compute. Only fine-tuning may change them."""
_COMPANIONS = ("group_query_attention", "max_position_embeddings")
_UNLESS_GIVEN = ("seq_length", "moe_router_load_balancing_type", "moe_aux_loss_coeff", "moe_router_dtype")
_TOKENIZER = ("tokenizer_type", "vocab_size")
_TOKENIZER_PATHS = ("tokenizer_model", "vocab_file", "merge_file")
_SAMPLE_ORDER = """
    seed seq_length train_iters train_samples global_batch_size data_path train_data_path data_args_path
    mock_data split mid_level_dataset_surplus dataloader_type rampup_batch_size step_batch_size_schedule
""".split()  # noqa: SIM905
_FREE_ON_RESTART = tuple(
    """
    exit_ eval_ save keep_last_checkpoints async_save no_save_optim use_checkpoint_
    override_opt_param_scheduler train_iters train_samples micro_batch_size distributed_timeout_minutes
    recompute_ num_layers_in_ account_for_ moe_token_dispatcher_type padded_vocab_size
    make_vocab_size_divisible_by data_cache_path use_tp_pp_dp_mapping manual_gc
    profile metrics_file hang_timeout_seconds moe_kernel router_kernel attention_kernel norm_kernel
    rope_kernel activation_kernel dropout_kernel loss_kernel adam_kernel kernel_audit_interval
    cuda_graph_ enable_cuda_graph
    """.split()  # noqa: SIM905
)
"""Beginnings of names. Beside layout and logging, these may change while a command stays the same run."""


def of(state: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The flags in a checkpoint's common state. A flag that is newer than the checkpoint had its default."""
    if "args" not in state:
        raise UserError(f"{folder} records no flags; load it with megatron.core.dist_checkpointing.")
    return _defaults() | state["args"]


def adopt(args: Namespace, folder: Path) -> None:
    """Overwrite the model's flags with the checkpoint's, and the tokenizer's unless one was given."""
    state = load_json_state(folder)
    saved, given = of(state, folder), args._line.given
    names = [*SHAPE, *BEHAVIOUR, *_COMPANIONS, *(name for name in _UNLESS_GIVEN if name not in given)]
    if args.moe_use_upcycling:
        names = without_experts(names)
    vars(args).update({name: saved[name] for name in names})
    if not given & {*_TOKENIZER, "tokenizer_model", "vocab_file"}:
        vars(args).update({name: saved[name] for name in _TOKENIZER})
        vars(args).update({name: str(path) for name, path in tokenizer_paths(state, folder).items()})


def tokenizer_paths(state: Mapping[str, Any], folder: Path) -> dict[str, Path]:
    """By flag. A checkpoint may set no other flag, such as --trust-remote-code, and name no outside file."""
    for flag, name in state["tokenizer"].items():
        if flag not in _TOKENIZER_PATHS or name == ".." or Path(str(name)).name != name:
            raise UserError(
                f"{folder} gives its tokenizer as {flag} = {name!r}, which a checkpoint may not do. "
                "Get another copy of it."
            )
    return {flag: folder / name for flag, name in state["tokenizer"].items()}


def without_experts(names: list[str]) -> list[str]:
    return [name for name in names if "moe_" not in name]


def changed_since(args: Namespace, folder: Path) -> list[str]:
    """The flags that make this another run than the one that wrote `folder`."""
    saved = of(load_json_state(folder), folder)
    groups = ModelParallelConfig, DistributedDataParallelConfig, LoggingConfig, Spellings, TokenizerConfig
    free = {field.name for field, _ in options(*groups)}
    if args.load is None and not _differ("load", saved["load"], saved["save"]):
        free.add("load")  # That launch only continued its own folder.
    return [
        validation.flag_of(name)
        for name, value in validation.values(args).items()
        if name not in free and not name.startswith(_FREE_ON_RESTART) and _differ(name, value, saved[name])
    ]


def _differ(name: str, now: Any, then: Any) -> bool:
    if name in ("load", "pretrained_checkpoint") and now and then:
        return Path(now).resolve() != Path(then).resolve()
    return now != then


def data_changes(args: Namespace, saved: Mapping[str, Any]) -> list[str]:
    """Sample n is a function of these flags, and a resumed run goes on from its n."""
    return [
        f"{validation.flag_of(name)} is {getattr(args, name)} now and was {saved[name]}"
        for name in _SAMPLE_ORDER
        if getattr(args, name) != saved[name]
    ]


def for_one_process(folder: Path) -> Namespace:
    """Checked settings that build the checkpoint's whole model in fp32, and drop no tokens."""
    args = validation.read(["--skip-train", "--micro-batch-size", "1"])
    args.rank, args.world_size = 0, 1
    adopt(args, folder)
    return validation.validate(args)


def differences(args: Namespace, saved: Mapping[str, Any], names: list[str]) -> dict[str, str]:
    """Those of `names` that differ in effect, each with a sentence that says how."""
    ours, unread = _in_effect(validation.values(args))
    theirs, unread_then = _in_effect(dict(saved))
    found = {}
    for name in names:
        if ours[name] != theirs[name] and not name.startswith((*unread, *unread_then)):
            flag, is_switch = validation.flag_of(name), isinstance(ours[name], bool)
            default = _defaults()[name]
            now, then = (
                ("not given" if value == default else "given") if is_switch else value
                for value in (ours[name], theirs[name])
            )
            found[name] = f"{flag} ({name}) is {now} now and {then} in the checkpoint."
    return found


def model_words(saved: Mapping[str, Any]) -> Iterator[str]:
    """The command line of the model, without defaults and flags that it does not read."""
    flags, unread = _in_effect(dict(saved))
    for name in (*SHAPE, *_COMPANIONS, *BEHAVIOUR):
        if (value := flags[name]) != _defaults()[name] and not name.startswith(tuple(unread)):
            yield validation.flag_of(name)
            if not isinstance(value, bool):
                yield str(value).replace(" ", "").strip("()")


@cache
def _defaults() -> dict[str, Any]:
    return {field.name: field.default for field, _ in options(*validation.FLAG_GROUPS)}


def _in_effect(flags: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The flags, with equal patterns spelled alike, and how those begin that this model does not read."""
    freq, experts = flags["moe_layer_freq"], flags["num_moe_experts"]
    if isinstance(freq, list) and all(freq):
        flags["moe_layer_freq"] = 1
    elif isinstance(freq, int) and freq > 1 and flags["num_layers"] > 1:
        flags["moe_layer_freq"] = [int(layer % freq == 0) for layer in range(flags["num_layers"])]
    flags["qk_layernorm"] &= not flags["qk_layernorm_full_width"]
    latent, positions = flags["multi_latent_attention"], flags["position_embedding_type"]
    unread = {
        "moe_": not experts,
        "rotary_": not latent and positions not in ("rope", "yarn"),
        "rotary_scaling original_max beta_ mscale": (flags["rope_type"] if latent else positions) != "yarn",
        "q_lora kv_lora qk_head qk_pos v_head rope_type": not latent,
        "kv_channels": latent,
        "ffn_hidden_size": experts and flags["moe_layer_freq"] == 1,
        "bias_gelu_fusion": flags["swiglu"] or flags["squared_relu"] or not flags["add_bias_linear"],
        "add_qkv_bias": flags["add_bias_linear"],
        "rope_scaling_factor": not flags["use_rope_scaling"],
    }
    return flags, [
        prefix for prefixes, is_unread in unread.items() if is_unread for prefix in prefixes.split()
    ]
