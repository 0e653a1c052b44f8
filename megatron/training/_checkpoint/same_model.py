"""Whether a checkpoint holds the model that a run has built, and what fine-tuning may change."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing
from megatron.core._base.errors import UserError
from megatron.core._base.options import options
from megatron.core._base.roles import Role
from megatron.core._parallel import comm
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.models.gpt._config import GPTConfig
from megatron.training import global_vars
from megatron.training._checkpoint import saved_flags
from megatron.training._checkpoint.own_parts import OwnParts
from megatron.training._flags import validation
from megatron.training._flags.args import Args
from megatron.training.utils import print_rank_0

OPTIMIZER = "optimizer.state."
_EMBEDDING, _ROUTER = "embedding.word_embeddings.weight", ".mlp.router."


def loadable(
    args: Args,
    state: Mapping[str, Any],
    folder: Path,
    own: OwnParts,
    weights: Sequence[ShardedTensor],
    new_run: bool,
) -> list[ShardedTensor]:
    """Give those of `weights` that come from the checkpoint, or say why none can. It is a collective."""
    theirs = OwnParts.in_checkpoint(state)
    now = {**validation.values(args), **(own.settings if theirs else {})}
    then = saved_flags.of_model(state, folder)
    shapes = saved_flags.differences(now, then, {Role.SHAPE})
    if new_run and args.moe_use_upcycling:
        shapes.pop("num_moe_experts", None)
    problems = list(shapes.values())
    behaviour = saved_flags.differences(now, then, {Role.BEHAVIOUR})
    code = list(_changes_of_code(own, theirs)) if theirs else []
    changes = [*behaviour.values(), *code]

    tensors = dist_checkpointing.load_tensors_metadata(folder)
    tokens = getattr(global_vars.running.get("tokenizer"), "vocab_size", None)
    rows = tensors[_EMBEDDING].shape[0] if _EMBEDDING in tensors else tokens
    if tokens and (tokens > rows or tokens != (state["vocab_size"] or tokens)):
        their_tokens = state["vocab_size"] or rows
        problems.append(f"The vocabulary has {tokens} tokens now and {their_tokens} in the checkpoint.")
    elif tokens and tokens < rows and new_run:  # Published models pad their embeddings too.
        changes.append(
            f"The tokenizer has {tokens} tokens, so the last of the {rows} embeddings are left out."
        )

    keys = set[str]().union(*comm.all_gather_objects([tensor.key for tensor in weights], comm.world()))
    stored = {key for key in tensors if OPTIMIZER not in key}
    if not problems:
        lone = {"The model has no place for": stored - keys, "The checkpoint lacks": keys - stored}
        for who, them in lone.items():
            follows_the_router = (code or "moe_router_class" in behaviour) and all(
                _ROUTER in key for key in them
            )
            if them:
                (changes if follows_the_router else problems).append(
                    f"{who} {len(them)} tensors, such as {min(them)}."
                )
    if problems or (changes and not new_run):
        way_out = _way_out(args, then, can_be_fine_tuned=not problems)
        raise UserError(
            "\n  ".join([f"The model differs from that in {folder}:", *problems, *changes, way_out])
        )
    for change in changes:
        print_rank_0(f"note: {change}")
    return [tensor for tensor in weights if tensor.key in stored]


def _changes_of_code(ours: OwnParts, theirs: OwnParts) -> Iterator[str]:
    if added := ours.code_that_is_not_in(theirs):
        yield f"The model uses {', '.join(added)} now, and did not in the checkpoint."
    if dropped := theirs.code_that_is_not_in(ours):
        yield f"The model used {', '.join(dropped)} in the checkpoint, and does not now."


def _way_out(args: Args, then: Mapping[str, Any], can_be_fine_tuned: bool) -> str:
    ways = ["Give the checkpoint's values, or --use-checkpoint-args"]
    if code_flags := [o.flags[0] for field, o in options(GPTConfig) if o.names_code and then[field.name]]:
        ways.append(f"{' and '.join(code_flags)} must be typed, as a checkpoint never causes an import")
    if args.num_moe_experts and not then["num_moe_experts"] and not args.moe_use_upcycling:
        ways.append("--moe-use-upcycling makes experts of a dense model")
    if can_be_fine_tuned:
        ways.append("--finetune starts a new run with the new ones")
    return "; ".join(ways) + "."
