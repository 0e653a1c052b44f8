"""The price of each way to hide or save traffic, against arithmetic by hand and the schedules' simulator."""

import json
import math

import pytest
from real_launches import without

from benchmarks import _link
from megatron._tools import plan as tool
from megatron.cli import main
from megatron.core._parallel.layout import Layout
from megatron.core._parallel.nodes import Nodes
from megatron.core.pipeline_parallel._tables import Schedule
from megatron.training._plan import timing
from support.reference import ROOT
from support.trainer import words

QWEN = words(
    "--yaml-cfg",
    ROOT / "examples/recipes/qwen3-30b-a3b.yaml",
    "--world-size 16 --pipeline-model-parallel-size 1 --expert-model-parallel-size 16",
    "--global-batch-size 1024",
)
DENSE = """
    --num-layers 16 --hidden-size 4096 --num-attention-heads 32 --seq-length 1024 --vocab-size 1000 --bf16
    --max-position-embeddings 8192 --micro-batch-size 1 --hidden-dropout 0 --attention-dropout 0
    --position-embedding-type rope
"""
LONG = f"{DENSE} --num-layers 2 --seq-length 131072 --max-position-embeddings 131072"
OVERLAP, NO_OVERLAP = "--overlap-moe-expert-parallel-comm", "--no-overlap-moe-expert-parallel-comm"
ONE_NODE, ZERO_BUBBLE = "--ranks-per-node 16", "--pipeline-schedule zero-bubble"
ONE_HOP = "--no-moe-one-copy-per-node"
REPLICAS, FSDP = "--moe-num-replica-experts", "--use-megatron-fsdp"


def plan(*flags):
    return tool.read(words(*flags))


@pytest.fixture
def printed(capsys):
    def as_json(*flags):
        main(["plan", *words(*flags), "--json"])
        return json.loads(capsys.readouterr().out)

    return as_json


def test_a_quick_link_is_hidden_in_all_but_the_first_and_last_pass():
    plain, paired = (plan(*QWEN, ONE_NODE, flag).step for flag in ("", OVERLAP))
    assert plain.hidden_transfer == pytest.approx(0) and paired.computing == plain.computing
    assert paired.hidden_transfer + paired.exposed_transfer == pytest.approx(plain.exposed_transfer)
    counts = 64 * 48 * 20e-6  # A message in each layer's forward pass, which nothing hides.
    assert paired.exposed_transfer == pytest.approx(plain.exposed_transfer / 64 + counts, rel=0.1)


def test_a_slow_link_is_never_idle_and_never_faster_than_it_is():
    slow = ONE_NODE, "--measured-node-rate 1"
    plain, paired = (plan(*QWEN, *slow, flag) for flag in ("", OVERLAP))
    on_the_link = plain.sent(0)["tp_ep"] / 1e9
    assert plain.step.exposed_transfer == pytest.approx(on_the_link, rel=0.001)
    assert on_the_link < paired.seconds - paired.step.update < on_the_link + 0.2 * plain.step.computing


def test_one_microbatch_has_no_partner_but_can_delay_its_weight_gradients():
    alone = *QWEN, ONE_NODE, "--global-batch-size 16"
    plain, paired, delayed = (plan(*alone, flag).step for flag in ("", OVERLAP, "--delay-wgrad-compute"))
    assert paired == pytest.approx(plain)
    assert delayed.hidden_transfer == pytest.approx(plain.exposed_transfer / 2, rel=0.05)


def test_overlap_is_the_default_across_nodes_if_it_fits(printed):
    default, off = printed(*QWEN), printed(*QWEN, NO_OVERLAP)
    assert default["overlaps_passes"] and NO_OVERLAP in " ".join(default["notes"])
    assert default["estimated_step_seconds"] == printed(*QWEN, OVERLAP)["estimated_step_seconds"]
    assert not off["overlaps_passes"] and not printed(*QWEN, ONE_NODE)["overlaps_passes"]

    a_layer = off["stages"][0]["activation_bytes"] / 48
    assert default["peak_memory_bytes"] - off["peak_memory_bytes"] == pytest.approx(a_layer, rel=0.2)
    tight = printed(*QWEN, "--device-memory-gib", (off["peak_memory_bytes"] + a_layer / 2) / 0.9 / 2**30)
    assert tight["fits"] and not tight["overlaps_passes"] and "would not fit" in " ".join(tight["notes"])


def test_only_the_bytes_for_other_nodes_take_the_network(printed):
    found = printed(*QWEN, "--moe-token-dispatcher-type allgather --ranks-per-node 1")
    assert found["bytes_between_nodes"] == pytest.approx(sum(found["bytes_per_step"].values()))
    assert printed(*QWEN, ONE_NODE)["bytes_between_nodes"] == 0


def test_zero_bubble_leaves_about_a_third_of_the_idle_time():
    flags = DENSE, "--world-size 4 --pipeline-model-parallel-size 4 --global-batch-size 32"
    plain, split = plan(*flags), plan(*flags, ZERO_BUBBLE)
    assert split.step.computing == pytest.approx(plain.step.computing)
    assert 1 / 3 < split.step.bubble / plain.step.bubble < 0.42  # Attention and norms have no weight pass.
    assert split.stage(3).activations > plain.stage(3).activations


@pytest.mark.parametrize(("paired", "split"), [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.parametrize(("ranks", "chunks", "microbatches"), [(1, 1, 9), (3, 1, 40), (4, 2, 36), (4, 1, 3)])
def test_the_time_is_that_of_the_whole_schedule_played(ranks, chunks, microbatches, paired, split):
    schedule = Schedule(ranks, chunks, microbatches, paired=paired, split=split)
    durations = timing.Durations(forward=3, backward=4, pair=5 if paired else 7, weights=2 * split)
    assert timing.seconds(schedule, durations) == pytest.approx(schedule.makespan(durations.of) / chunks)


@pytest.mark.parametrize(
    ("given", "chosen"),
    [
        (
            [*QWEN, "--num-layers 6 --world-size 4 --expert-model-parallel-size 4 --global-batch-size 32"],
            OVERLAP,
        ),
        (
            [DENSE, "--world-size 4 --global-batch-size 16 --ranks-per-node 1 --delay-wgrad-compute"],
            "zero-bubble",
        ),
        (
            [*QWEN, "--num-layers 6 --world-size 4 --expert-model-parallel-size 4 --rank-imbalance 3"],
            REPLICAS,
        ),
        ([DENSE, "--world-size 4 --global-batch-size 4 --device-memory-gib 20"], FSDP),
        ([DENSE, "--world-size 4 --global-batch-size 16", FSDP], "--use-distributed-optimizer"),
        ([LONG, "--world-size 2 --context-parallel-size 2 --cp-comm-type all_gather"], "p2p"),
    ],
)
def test_the_search_takes_what_pays_and_its_flags_give_the_same_plan(printed, given, chosen):
    given = words(*given)
    layouts = printed(*given, "--search")["layouts"]
    assert any(chosen in layout["flags"] for layout in layouts)
    for layout in layouts:
        again = plan(*without(given, *layout["remove_flags"]), *layout["flags"])
        assert (again.seconds, again.peak) == (layout["estimated_step_seconds"], layout["peak_memory_bytes"])


def test_replicas_level_the_load_for_the_price_of_their_slots():
    flags = *QWEN, ONE_NODE
    hot = "--rank-imbalance 2"
    even, uneven, levelled = (plan(*flags, more) for more in ("", hot, f"{hot} {REPLICAS} 1"))
    experts = 64 * 48 * 4096 * 8 * 6 * 3 * 2048 * 768 / (0.65 * 989e12)
    assert experts < uneven.seconds - even.seconds < 1.5 * experts  # Their memory traffic doubles too.
    assert levelled.step.computing == even.step.computing
    slots = 48 * 3 * 2048 * 768 * (2 + 4)
    assert levelled.peak - even.peak == levelled.sent(0)["ep"] == slots
    assert "ep" not in plan(*flags, REPLICAS, 1).sent(0)


def test_sharded_weights_travel_with_each_microbatch_behind_its_compute():
    flags = DENSE, "--world-size 8 --global-batch-size 32 --seq-length 8192 --use-distributed-optimizer"
    whole, sharded = plan(*flags), plan(*flags, FSDP)
    parameters, _ = whole.run.parameters()
    two_gathers_and_a_reduction = (2 + 2 + 4) * parameters * 7 / 8
    assert sharded.sent(0)["dp_cp"] == pytest.approx(4 * two_gathers_and_a_reduction, rel=0.01)
    assert sharded.step.hidden_transfer == pytest.approx(15 * sharded.step.exposed_transfer)
    starved = plan(*flags, FSDP, "--measured-node-rate 1")
    assert starved.seconds == pytest.approx(4 * two_gathers_and_a_reduction / 1e9, rel=0.02)


def test_a_token_crosses_to_the_other_node_once_by_default(printed):
    recipe = without(QWEN, "--yaml-cfg") + words(
        DENSE, "--num-experts 128 --moe-router-topk 8 --ffn-hidden-size 8"
    )
    found, for_each_rank = printed(*recipe), plan(*recipe, "--moe-token-dispatcher-type alltoall", ONE_HOP)
    assert "--no-moe-one-copy-per-node" in " ".join(found["notes"])
    rows = 64 * 16 * 4 * 1024 * 4096 * 2  # Micro-batches, layers, transfers, tokens and a row's bytes.
    assert plan(*recipe).sent(0)["ep_across_nodes"] == pytest.approx(rows, rel=0.01)
    visits = 1 - math.comb(120, 8) / math.comb(128, 8)
    to_eight_remote_ranks, messages = 8 * visits * rows / (0.7 * 50e9), 64 * 16 * 5 * 20e-6
    sending = for_each_rank.step.exposed_transfer + for_each_rank.step.hidden_transfer
    assert sending == pytest.approx(to_eight_remote_ranks + messages, rel=0.01)


@pytest.mark.parametrize(
    ("ep", "node_size"), [(2, 8), (3, 8), (12, 8), (24, 8), (8, 4), (6, 4), (4, 6), (8, 1)]
)
def test_the_planner_finds_the_nodes_that_the_trainer_would(ep, node_size):
    experts = f"--world-size 24 --num-experts 24 --expert-model-parallel-size {ep} --num-layers 1"
    run = plan(DENSE, experts, "--ranks-per-node", node_size).run
    nodes, groups = Nodes.of_size(24, node_size), Layout(24, ep=ep).ranks("etp", "ep")
    assert run.expert_nodes == nodes.spanned_by(groups)
    assert (run.groups["ep_across_nodes"], run.groups["ep_in_node"]) == (nodes.spread_of(groups) or (1, ep))


def test_only_the_ring_hides_its_keys_and_the_all_gather_keeps_the_most():
    flags = LONG, "--world-size 8 --context-parallel-size 8 --cp-comm-type"
    ring, traded, gathered = (plan(*flags, kind) for kind in ("p2p", "a2a", "all_gather"))
    others_keys = 2 * 7 * 16384 * 2 * 4096 * 2 / (0.7 * 450e9)  # Layers, ranks, tokens and a token's bytes.
    assert gathered.step.exposed_transfer == pytest.approx(2 * others_keys, rel=0.02)
    assert ring.step.hidden_transfer == pytest.approx(3 * others_keys, rel=0.1)
    assert traded.step.exposed_transfer == pytest.approx(2 * 2 / 8 * others_keys, rel=0.05)
    assert ring.step.exposed_transfer == pytest.approx(0) and max(ring.peak, traded.peak) < gathered.peak


def test_the_benchmark_says_what_it_needs_for_a_slow_link(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(_link.shutil, "which", lambda name: None if name == "tc" else name)
    with pytest.raises(SystemExit, match="needs tc, from util-linux and iproute2"):
        _link.in_a_namespace(["true"])
