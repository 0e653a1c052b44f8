"""What a run turns on where its experts span nodes, and that it then trains the same model."""

from dataclasses import replace

import pytest

from megatron.core import parallel_state
from megatron.core._parallel.nodes import Nodes
from megatron.training import get_args
from megatron.training._flags import validation
from megatron.training._plan import devices
from megatron.training._plan.settling import settle
from support import own_routers
from support.layouts import assert_same_as_one_process, compare, miniature
from support.trainer import MOCK, MOE, TINY, words

EP, ETP, TP = (f"--{axis}-parallel-size" for axis in ("expert-model", "expert-tensor", "tensor-model"))
KIND = "--moe-token-dispatcher-type"
ONE_COPY = "the experts span 2 nodes: a token crosses to each at most once"


def settled(nodes, flags, in_a_script=False):
    args = validation.read(words(TINY, MOE, MOCK, "--global-batch-size 16", flags))
    args.world_size, args._nodes = len(nodes), Nodes(tuple(map(int, nodes)))
    args._has_own_script = in_a_script
    args._vocab_size = args.padded_vocab_size = 128
    return args, settle(validation.validate(args))


@pytest.mark.parametrize(
    "nodes, flags, dispatcher, said",
    [
        ("0011", f"{EP} 4", "alltoall", [ONE_COPY]),
        ("01", f"{EP} 2", "alltoall", [ONE_COPY]),
        ("0000", f"{EP} 4", "allgather", []),
        ("0011", f"{EP} 2", "allgather", []),
        ("0011", f"{ETP} 4", "allgather", []),
        ("0011", f"{EP} 4 --no-moe-one-copy-per-node", "allgather", []),
        ("0011", f"{EP} 4 {KIND} allgather", "allgather", ["allgather sends every token to every rank"]),
        ("0001", f"{EP} 4 {KIND} alltoall", "alltoall", ["in unequal parts"]),
        ("0011", f"{EP} 4 {KIND} flex --moe-enable-deepep", "alltoall", ["needs deep_ep", ONE_COPY]),
        ("00", f"{EP} 2 {KIND} flex --moe-flex-dispatcher-backend hybridep", "alltoall", ["has no adapter"]),
        ("00", f"{KIND} flex", "alltoall", ["no token leaves its rank"]),
        ("00", f"{EP} 2 --moe-enable-deepep", "allgather", [f"is not used without {KIND} flex"]),
    ],
)
def test_the_dispatcher_and_its_lines(nodes, flags, dispatcher, said):
    args, lines = settled(nodes, f"{flags} --no-overlap-moe-expert-parallel-comm")
    assert args.moe_token_dispatcher_type == dispatcher
    assert len(lines) == len(said) and all(part in line for part, line in zip(said, lines, strict=True)), (
        lines
    )


@pytest.mark.parametrize(
    "nodes, flags, memory, is_on, said",
    [
        ("0011", "", 2**33, True, "--no-overlap-moe-expert-parallel-comm turns that off"),
        ("0011", "", 2**10, False, "may not fit"),
        ("0011", "--no-overlap-moe-expert-parallel-comm", 2**33, False, None),
        ("0011", "--global-batch-size 8", 2**33, False, None),  # One micro-batch.
        ("0000", "", 2**33, False, None),
    ],
)
def test_overlap_is_on_across_nodes_if_it_fits(nodes, flags, memory, is_on, said, monkeypatch):
    monkeypatch.setattr(devices, "in_use", lambda: replace(devices.cpu(1), memory=memory))
    args, lines = settled(nodes, f"{EP} 4 {flags}")
    assert args.overlap_moe_expert_parallel_comm == is_on
    assert [said in line for line in lines if "transfers" in line] == ([True] if said else [])


ROUTER, SPEC = own_routers.flag("Lopsided"), "--spec support.own_parts all_own"
PIPELINE = "--pipeline-model-parallel-size 2"


@pytest.mark.parametrize(
    "flags, in_a_script, why_not",
    [
        (ROUTER, False, None),
        ("--recompute-activations", False, None),
        ("--spec only_the_script knows_this", True, None),
        (f"{ROUTER} --recompute-activations", False, "values for recomputation"),
        ("--recompute-activations", True, "values for recomputation"),
        (f"{SPEC} {PIPELINE}", False, "more micro-batches would be in flight"),
        (PIPELINE, True, "more micro-batches would be in flight"),
    ],
)
def test_own_code_is_paired_unasked_only_where_that_is_safe(flags, in_a_script, why_not):
    args, lines = settled("0123", f"{EP} 2 {flags}", in_a_script)
    assert args.overlap_moe_expert_parallel_comm == (why_not is None)
    assert (why_not or "run behind another") in lines[-1]


SIZE = """--hidden-size 64 --num-attention-heads 8 --seq-length 64 --max-position-embeddings 64 --num-layers 2
    --micro-batch-size 1 --global-batch-size 16 --num-experts 16 --world-size 4"""
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
LAYOUTS = [
    f"""{EP} 4 {FULL} --optimizer muon --moe-router-topk 3 --moe-num-replica-experts 1
    --overlap-moe-expert-parallel-comm --delay-wgrad-compute --moe-shared-expert-intermediate-size 32""",
    f"""{EP} 2 {TP} 2 --sequence-parallel --moe-expert-capacity-factor 0.5 --moe-latent-size 32
    --moe-router-topk 1 --moe-router-pre-softmax --no-overlap-moe-expert-parallel-comm""",
]


def compare_on_two_nodes(flags, records):
    found = compare(flags, records, nodes=2)
    assert get_args().moe_token_dispatcher_type == "alltoall" and parallel_state.default_groups().ep_in_node
    return found


def test_each_layout_on_two_nodes_equals_one_process():
    runs = [miniature(SIZE, layout) for layout in LAYOUTS]
    assert_same_as_one_process(*runs, compare=compare_on_two_nodes)
