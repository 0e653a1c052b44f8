"""What a run turns on by itself, given its nodes, and the line for each feature that is on or can't apply."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from megatron.core._base import hardware
from megatron.core._kernels._adapters import deep_ep
from megatron.core._kernels.dispatch import ExpertRanks
from megatron.core._parallel import comm
from megatron.core._parallel.layout import Layout
from megatron.core.pipeline_parallel._choice import could_be_paired
from megatron.core.transformer._features import moe_layers
from megatron.core.transformer._moe_features import spare_slots
from megatron.core.transformer.moe import _deep_ep
from megatron.training._flags import validation
from megatron.training._flags.args import FLAG_GROUPS, Args
from megatron.training._plan import devices, own_code
from megatron.training._plan.plan import Plan
from megatron.training._plan.run import Run

_DISPATCHER, _OVERLAP = "--moe-token-dispatcher-type", "overlap-moe-expert-parallel-comm"


def settle(args: Args) -> list[str]:
    """Change checked flags, whose `_nodes` are known, and list the lines to print. This is a collective."""
    lines = [*_settle_flex(args), *choose_dispatcher(args), *_settle_overlap(args)]
    return [*lines, *_remarks(args)]


def choose_dispatcher(args: Args) -> list[str]:
    """Where experts span nodes, one that was not typed becomes the one that sends one copy to each."""
    if not _sends_tokens(args) or not args.moe_one_copy_per_node or _deep_ep.is_asked_for(args):
        return []
    groups = _expert_groups(args)
    spanned, spread = args._nodes.spanned_by(groups), args._nodes.spread_of(groups)
    if spanned == 1:
        return []
    spanning = f"the experts span {spanned} nodes"
    ranks = ExpertRanks(1, args.expert_model_parallel_size, args.expert_tensor_parallel_size)
    if spread is None or (spread.ranks_per_node > 1 and ranks.by_node(spread.ranks_per_node) is None):
        return [f"{spanning} in unequal parts, so a token may cross to a node several times"]
    if args.moe_token_dispatcher_type == "allgather":
        if ranks.owners == 1:  # Every rank needs every token.
            return []
        if "moe_token_dispatcher_type" in args._line.given | args._set_by_script:
            return [f"{spanning}, and {_DISPATCHER} allgather sends every token to every rank; try alltoall"]
        args.moe_token_dispatcher_type = "alltoall"
    return [f"{spanning}: a token crosses to each at most once (--no-moe-one-copy-per-node turns that off)"]


def _settle_overlap(args: Args) -> Iterator[str]:
    if args.skip_train or not _sends_tokens(args) or args._nodes.spanned_by(_expert_groups(args)) == 1:
        return
    microbatches = args.global_batch_size // (args.micro_batch_size * args.data_parallel_size)
    if not could_be_paired(args, microbatches):
        return
    if reason := own_code.against_pairs(args) or _lack_of_room(args):
        yield f"the experts' transfers are not overlapped, as {reason} (--{_OVERLAP} tries)"
    else:
        args.overlap_moe_expert_parallel_comm = True
        yield f"the experts' transfers run behind another micro-batch's work (--no-{_OVERLAP} turns that off)"


def _lack_of_room(args: Args) -> str | None:
    """Ask the plan on every rank, as devices may differ. It cannot build a script's model."""
    if args._has_own_script:
        return None
    device = replace(devices.in_use(), node_size=args._nodes.of_rank.count(0))
    run = Run(args, args.padded_vocab_size, device).changed(overlap_moe_expert_parallel_comm=True)
    return None if all(comm.all_gather_objects(Plan(run).fits, comm.world())) else "that may not fit"


def _settle_flex(args: Args) -> Iterator[str]:
    if args.moe_token_dispatcher_type != "flex":
        if args.moe_enable_deepep or "moe_flex_dispatcher_backend" in args._line.given:
            yield f"the flex dispatcher's back end is not used without {_DISPATCHER} flex"
    elif reason := _deep_ep.first_reason(_against_deep_ep(args), comm.world()):
        args.moe_token_dispatcher_type = "alltoall"
        yield _deep_ep.passed_over(reason)
    else:
        yield "DeepEP carries the tokens, if it agrees with the alltoall dispatcher on its first use"


def _against_deep_ep(args: Args) -> str | None:
    if not _deep_ep.is_asked_for(args):
        return (
            f"--moe-flex-dispatcher-backend {args.moe_flex_dispatcher_backend} is given, which has no adapter"
        )
    if not _sends_tokens(args):
        return "no token leaves its rank"
    config = validation.model_config(args)
    local_experts = (config.num_moe_experts or 0) // config.expert_model_parallel_size + spare_slots(config)
    job = _deep_ep.job_of(config, local_experts, args._nodes.spread_of(_expert_groups(args)))
    return deep_ep.obstacle(job, hardware.accelerator())


def _sends_tokens(args: Args) -> bool:
    return any(moe_layers(args)) and args.expert_model_parallel_size * args.expert_tensor_parallel_size > 1


def _expert_groups(args: Args) -> Sequence[Sequence[int]]:
    layout = Layout(
        args.world_size,
        args.tensor_model_parallel_size,
        args.context_parallel_size,
        args.pipeline_model_parallel_size,
        args.expert_model_parallel_size,
        args.expert_tensor_parallel_size,
        validation.rank_order(args),
    )
    return layout.ranks("etp", "ep")


def _remarks(args: Args) -> Iterator[str]:
    classes = (cls for group in FLAG_GROUPS for cls in group.__mro__)
    for remark in dict.fromkeys(remark for cls in classes for remark in vars(cls).get("_remarks", ())):
        yield from remark(args)
