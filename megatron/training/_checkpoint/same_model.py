"""Whether a checkpoint holds the model that a run has built, and what fine-tuning may change."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from megatron.core import dist_checkpointing
from megatron.core._base.errors import UserError
from megatron.core._base.options import options
from megatron.core._base.roles import Role
from megatron.core._parallel import comm
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.transformer.moe._balancing_state import OPTIONAL_BUFFERS
from megatron.training._checkpoint import saved_flags, vocabulary
from megatron.training._checkpoint.own_parts import OwnParts
from megatron.training._flags import validation
from megatron.training._flags.args import Args
from megatron.training.utils import print_rank_0

OPTIMIZER = "optimizer.state."
_ROUTER = ".mlp.router."


class Request(NamedTuple):
    weights: list[ShardedTensor]
    """Those that come from the checkpoint."""
    first_new_row: int | None
    """Of the vocabulary, if the tokenizer has grown."""


def loadable(
    args: Args,
    state: Mapping[str, Any],
    folder: Path,
    own: OwnParts,
    weights: Sequence[ShardedTensor],
    new_run: bool,
) -> Request:
    """Choose among `weights`, or say why the checkpoint holds another model. It is a collective."""
    theirs = OwnParts.in_checkpoint(state)
    now = {**validation.values(args), **(own.settings if theirs else {})}
    then = saved_flags.of_model(state, folder)
    shapes = saved_flags.differences(now, then, {Role.SHAPE})
    behaviour = saved_flags.differences(now, then, {Role.BEHAVIOUR})
    if getattr(args, "_only_loads", False) and behaviour.pop("moe_expert_capacity_factor", None):
        print_rank_0(f"note: evaluating with --moe-expert-capacity-factor {args.moe_expert_capacity_factor}.")
    code = list(_changes_of_code(own, theirs)) if theirs else []
    changes = [*behaviour.values(), *code]
    router_may_be_another = bool(code) or "moe_router_class" in behaviour
    may_differ = []
    if new_run and args.moe_use_upcycling:
        shapes.pop("num_moe_experts", None)
    if new_run and "mtp_num_layers" in shapes:
        changes.append(shapes.pop("mtp_num_layers"))
        may_differ.append("mtp.")
    if new_run and router_may_be_another:
        may_differ.append(_ROUTER)
    tensors = dist_checkpointing.load_tensors_metadata(folder)
    tokens = vocabulary.compare(state, folder, tensors, new_run)
    problems = list(shapes.values())
    if tokens.problem:
        problems.append(tokens.problem)
    if tokens.change:
        changes.append(tokens.change)

    stored = {key for key in tensors if OPTIMIZER not in key}
    unmatched = _unmatched(weights, stored)
    if not problems:
        for opening, keys in unmatched.items():
            sentence = f"{opening} {len(keys)} tensors, such as {min(keys)}."
            if all(any(part in key for part in may_differ) for key in keys):
                changes.append(sentence)
            else:
                problems.append(sentence)
    if problems or (changes and not (new_run or args.allow_resume_changes)):
        only_the_router = router_may_be_another and not shapes and not tokens.problem
        way_out = _way_out(args, then, can_go_on=not problems, can_be_fine_tuned=only_the_router)
        raise UserError(
            "\n  ".join([f"The model differs from that in {folder}:", *problems, *changes, way_out])
        )
    for change in changes:
        print_rank_0(f"note: {change}")
    return Request(vocabulary.with_any_rows([t for t in weights if t.key in stored]), tokens.first_new_row)


def _unmatched(weights: Sequence[ShardedTensor], stored: set[str]) -> dict[str, set[str]]:
    """List the keys that only one side has, by the words that say so. It is a collective."""
    own = [tensor.key for tensor in weights if tensor.key in stored or not tensor.sharding.is_optional]
    needed = set[str]().union(*comm.all_gather_objects(own, comm.world()))
    unused = {key for key in stored - needed if not key.endswith(OPTIONAL_BUFFERS)}
    sides = {"The model has no place for": unused, "The checkpoint lacks": needed - stored}
    return {opening: keys for opening, keys in sides.items() if keys}


def _changes_of_code(ours: OwnParts, theirs: OwnParts) -> Iterator[str]:
    if added := ours.code_that_is_not_in(theirs):
        yield f"The model uses {', '.join(added)} now, and did not in the checkpoint."
    if dropped := theirs.code_that_is_not_in(ours):
        yield f"The model used {', '.join(dropped)} in the checkpoint, and does not now."


def _way_out(args: Args, then: Mapping[str, Any], can_go_on: bool, can_be_fine_tuned: bool) -> str:
    ways = ["Give the checkpoint's values, or leave them to --use-checkpoint-args"]
    if code_flags := [o.flags[0] for field, o in options(GPTConfig) if o.names_code and then[field.name]]:
        ways.append(f"{' and '.join(code_flags)} must be typed, as a checkpoint never causes an import")
    if args.num_moe_experts and not then["num_moe_experts"] and not args.moe_use_upcycling:
        ways.append("--moe-use-upcycling makes experts of a dense model")
    if can_go_on and not args.skip_train:
        ways.append("--allow-resume-changes goes on with the new ones, the optimizer and the position")
    if can_go_on or can_be_fine_tuned:
        ways.append("--finetune starts a new run with the new ones")
    return "; ".join(ways) + "."
