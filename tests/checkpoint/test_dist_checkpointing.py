import argparse
import dataclasses
import enum
import fractions
import io
import itertools
import json
import math
import pickle
import random
import resource
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from megatron.core import dist_checkpointing
from megatron.core._base.errors import RunError, UserError
from megatron.core._base.sharding import Sharding, Split
from megatron.core.dist_checkpointing import load, load_common_state_dict, load_tensors_metadata, save
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor
from support.ranks import launch
from support.reference import REFERENCE

pytestmark = pytest.mark.filterwarnings("error")

SHAPES = {"embedding": (5, 3), "fc1": (4, 8, 3), "fc2": (4, 3, 4), "norm": (3,), "scale": ()}
PADDING = -1.0


def unique(shape, start=1):
    return torch.arange(start, start + math.prod(shape), dtype=torch.float32).reshape(shape)


def whole(key, data, **more):
    return ShardedTensor(key, data, Sharding(tuple(data.shape)), **more)


def cut(tensor, sharding):
    """The oracle: a rank's local tensor, by `chunk` and `cat` alone."""
    if sharding.padding_rows:
        tensor = torch.cat([tensor, torch.full((sharding.padding_rows, *tensor.shape[1:]), PADDING)])
    for split in sharding.splits:
        segments = tensor.chunk(split.segments, split.dim)
        tensor = torch.cat([s.chunk(split.parts, split.dim)[split.index] for s in segments], split.dim)
    return tensor.clone()


def model_state(rank, tp, ep, dp):
    """Weights on every data-parallel rank, and a moment of each in flat ranges over those ranks."""
    t, e, d = rank % tp, rank // tp % ep, rank // (tp * ep)
    experts = Split("ep", 0, e, ep)
    layout = {
        "embedding": (
            Sharding(SHAPES["embedding"], (Split("tp", 0, t, tp),), padding_rows=4 * tp - 5 if tp > 1 else 3),
            e,
        ),
        "fc1": (Sharding(SHAPES["fc1"], (experts, Split("tp", 1, t, tp, segments=2))), 0),
        "fc2": (Sharding(SHAPES["fc2"], (experts, Split("tp", 2, t, tp))), 0),
        "norm": (Sharding(SHAPES["norm"]), t + e),
        "scale": (Sharding(()), t + e),
    }
    state = {"model": {}, "moments": []}
    for i, (key, (sharding, copy)) in enumerate(layout.items()):
        weight = cut(unique(sharding.shape, 1000 * i), sharding)
        state["model"][key] = ShardedTensor(key, weight, sharding, copy + d)
        moment = cut(unique(sharding.shape, 1000 * i + 500), sharding).flatten()
        share = -(-len(moment) // dp) + 1
        mine = range(len(moment))[d * share : (d + 1) * share]
        data = moment[mine.start : mine.stop]
        state["moments"].append(ShardedTensor(f"moment.{key}", data, sharding, copy, mine))
    return state


def save_model(folder, *layout):
    warnings.simplefilter("error")
    save(model_state(dist.get_rank(), *layout) | {"iteration": 7}, folder)


def load_model(folder, *layout):
    rank = dist.get_rank() if dist.is_initialized() else 0
    expected, request = model_state(rank, *layout), model_state(rank, *layout)
    for leaf in [*request["model"].values(), *request["moments"]]:
        leaf.data.fill_(PADDING)
    with warnings.catch_warnings(action="error"):
        state = load(request, folder)
    assert state["iteration"] == 7
    for key, leaf in expected["model"].items():
        assert state["model"][key] is request["model"][key].data
        assert torch.equal(state["model"][key], leaf.data), key
    for got, leaf in zip(state["moments"], expected["moments"], strict=True):
        assert torch.equal(got, leaf.data), leaf.key


def load_in_each(folder, layouts):
    for layout in layouts:
        load_model(folder, *layout)


def error_of(function, *args):
    with pytest.raises((UserError, RunError)) as caught:
        function(*args)
    return caught.type, str(caught.value)


@pytest.mark.parametrize("layout", [(1, 1, 1), (2, 2, 1), (2, 1, 3), (4, 1, 1)])
def test_any_layout_loads_what_another_saved(layout, tmp_path):
    launch(math.prod(layout), save_model, tmp_path, *layout)
    load_model(tmp_path, 1, 1, 1)
    launch(4, load_in_each, tmp_path, [(4, 1, 1), (1, 4, 1), (1, 1, 4), (2, 2, 1), (1, 2, 2), (2, 1, 2)])
    stored = load_tensors_metadata(tmp_path)
    assert stored == {
        p + key: (shape, torch.float32) for key, shape in SHAPES.items() for p in ("", "moment.")
    }


def test_torch_itself_reads_the_tensors(tmp_path):
    launch(4, save_model, tmp_path, 2, 1, 2)
    state = {"moment.fc1": torch.empty(SHAPES["fc1"]), "embedding": torch.empty(SHAPES["embedding"])}
    with warnings.catch_warnings(action="ignore"):
        dcp.load(state, checkpoint_id=tmp_path, no_dist=True)
    assert torch.equal(state["moment.fc1"], unique(SHAPES["fc1"], 1500))
    assert torch.equal(state["embedding"], unique(SHAPES["embedding"], 0))


def random_parts(rng, key, tensor):
    """All the parts of `tensor` in a random layout, each in random flat ranges."""
    choices, padding = [], 0
    for dim, size in enumerate(tensor.shape):
        parts, segments = rng.choice(
            [(p, s) for p in (1, 2, 3) for s in (1, 2) if dim == 0 or size % (p * s) == 0]
        )
        if dim == 0:
            padding = -size % (parts * segments) + parts * segments * rng.randrange(3)
        choices.append([Split("", dim, index, parts, segments) for index in range(parts)])
    for splits in itertools.product(*choices):
        sharding = Sharding(tuple(tensor.shape), splits, padding)
        flat = cut(tensor, sharding).flatten()
        cuts = [0, *sorted(rng.randint(0, len(flat)) for _ in range(3)), len(flat)]
        for start, stop in itertools.pairwise(cuts):
            yield ShardedTensor(key, flat[start:stop], sharding, flat_range=range(start, stop))


def test_random_flat_ranges_round_trip(tmp_path):
    rng = random.Random(0)
    tensors = {f"t{i}": unique([rng.choice([1, 2, 4, 5, 6]) for _ in range(i % 5)]) for i in range(40)}
    save({key: list(random_parts(rng, key, tensor)) for key, tensor in tensors.items()}, tmp_path)
    expected = [part for key, tensor in tensors.items() for part in random_parts(rng, key, tensor)]
    request = [dataclasses.replace(part, data=torch.full_like(part.data, PADDING)) for part in expected]
    for got, part in zip(load({"parts": request}, tmp_path)["parts"], expected, strict=True):
        assert torch.equal(got, part.data), part


def test_views_parameters_casts_and_tied_weights(tmp_path):
    buffer = unique((100_000,))
    state = {"view": buffer[8:14].view(2, 3), "turned": unique((3, 2)).T, "wide": torch.ones(1).expand(2, 3)}
    save({key: whole(key, data) for key, data in state.items()}, tmp_path)
    assert (tmp_path / "__0_0.distcp").stat().st_size < 10_000
    request = {
        key: whole(key, torch.nn.Parameter(torch.zeros(3, 2, dtype=torch.bfloat16).T)) for key in state
    }
    loaded = load(request | {"tied": whole("view", torch.zeros(2, 3))}, tmp_path)
    for key, data in state.items():
        assert loaded[key].dtype == torch.bfloat16 and torch.equal(loaded[key].float(), data)
    assert torch.equal(loaded["tied"], state["view"])


def test_dtypes_keep_their_bits(tmp_path):
    names = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 complex64 int64 int32 uint16 int8"
    bits = torch.arange(32, dtype=torch.uint8)
    state = {name: bits.view(getattr(torch, name)) for name in names.split()}
    save(state | {"bool": bits > 9, "empty": torch.zeros(0, 3)}, tmp_path)
    loaded = load_common_state_dict(tmp_path)
    for name, tensor in state.items():
        assert loaded[name].dtype == tensor.dtype and torch.equal(loaded[name].view(torch.uint8), bits)
    assert torch.equal(loaded["bool"], bits > 9) and loaded["empty"].shape == (0, 3)
    assert load_tensors_metadata(tmp_path) == {}


def test_common_state_comes_back_as_it_was(tmp_path):
    common = {
        "adam": {"state": {0: {"step": 3}, (1, "a"): None}, "betas": (0.9, 0.95), "groups": [], "more": {}},
        "numbers": [math.inf, -math.inf, 0.1 + 0.2, 2**80, True],
        "text": {"$tensor": "naïve \udc80", "$dict": []},
    }
    weight = whole("w", unique((2,)))
    save(common | {"mixed": [weight, {"n": 1}], "model": {"v": whole("v", unique((2,)))}}, tmp_path)
    assert load_common_state_dict(tmp_path) == common | {"mixed": [None, {"n": 1}]}
    loaded = load({"mixed": [weight, {"n": 5}], "numbers": "ignored"}, tmp_path)
    assert loaded == common | {"mixed": [weight.data, {"n": 1}]}
    json.loads((tmp_path / "common.json").read_text(), parse_constant=pytest.fail)


def test_what_is_no_data_is_refused_by_name(tmp_path):
    state = {
        "args": argparse.Namespace(act=print),
        "a": [{"b": np.array([None])}],
        "local": enum.Enum("Local", "a").a,
        "o": ShardedObject("rng", torch.ones(2**22 + 1), (1,), (0,)),
    }
    with pytest.raises(
        UserError, match=r"(?s)\['act'\] .* builtin.*\[0\]\['b'\] .* ndarray.*Local.a.*rng.* ShardedTensor"
    ):
        save(state, tmp_path / "new")
    assert not (tmp_path / "new").exists()


def megatron_style(folder):
    rank = dist.get_rank()

    def state(data, position, value):
        tensor = dist_checkpointing.ShardedTensor.from_rank_offsets(
            "w", data, (1, position, 2), replica_id=(0, 0)
        )
        return {"w": tensor, "o": [ShardedObject("o", value, (2,), (position,))]}

    save(state(unique((2, 6)).chunk(2, 1)[rank], rank, {"rank": rank}), str(folder))
    return load(state(torch.empty(2, 3), 1 - rank, None), str(folder))


def test_rank_offsets_and_objects(tmp_path):
    for other, state in zip((1, 0), launch(2, megatron_style, tmp_path), strict=True):
        assert torch.equal(state["w"], unique((2, 6)).chunk(2, 1)[other])
        assert state["o"] == [{"rank": other}]


HALF = ShardedTensor.from_rank_offsets("w", torch.ones(2), (0, 0, 2))


@pytest.mark.parametrize(
    ("leaves", "message"),
    [
        ([HALF], "hold 2 of its 4"),
        ([HALF, HALF], "overlap"),
        ([whole("w", torch.ones(4), replica_id=1)], "hold 0 of its 4"),
        ([HALF, whole("w", torch.ones(3))], r"\(4,\) and as torch.float32 \(3,\)"),
        ([ShardedTensor("w", torch.ones(3), Sharding((4,)))], r"w has shape \(3,\)"),
        ([whole("w", torch.ones(3), flat_range=range(1, 4))], "not a run of elements"),
        ([whole("w", torch.ones(3, device="meta"))], "not a dense tensor"),
        ([ShardedObject("o", 1, (2,), (0,))], "1 of its 2"),
        ([ShardedObject("o", 1, (1,), (0,))] * 2, "2 copies"),
    ],
)
def test_inconsistent_state_is_not_saved(leaves, message, tmp_path):
    with pytest.raises(UserError, match=message):
        save({"leaves": leaves}, tmp_path)
    assert not list(tmp_path.iterdir())


def save_a_plain_tensor_on_rank_1(folder):
    return error_of(save, {"stage": torch.ones(1)} if dist.get_rank() else {}, folder)


def test_a_plain_tensor_that_would_be_lost_is_refused(tmp_path):
    for kind, message in launch(2, save_a_plain_tensor_on_rank_1, tmp_path):
        assert kind is UserError and "['stage'] is a plain tensor that rank 0 lacks" in message


def ask_for_too_much(folder):
    good = whole("good", torch.zeros(2))
    bad = [
        [],
        [whole("absent", torch.zeros(1)), whole("w", torch.zeros(4))],
        [whole("good", torch.zeros(3)), ShardedObject("o", None, (1,), (0,))],
    ]
    outcome = error_of(load, {"good": good, "bad": bad[dist.get_rank()]}, folder)
    assert not good.data.any()
    return outcome


def test_every_mismatch_is_named_on_every_rank(tmp_path):
    save({"good": whole("good", torch.ones(2)), "w": HALF}, tmp_path, validate_access_integrity=False)
    ((kind, message),) = set(launch(3, ask_for_too_much, tmp_path))
    assert kind is UserError
    assert message.splitlines()[1:] == [
        "  - absent is not in the checkpoint",
        "  - w is only partly in the checkpoint",
        "  - good has shape (2,) in the checkpoint and (3,) here",
        "  - o/shard_0_1 is not in the checkpoint",
    ]


def save_without_room_on_rank_1(folder):
    rank, limits = dist.get_rank(), resource.getrlimit(resource.RLIMIT_FSIZE)
    if rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    return error_of(
        save, {"w": ShardedTensor.from_rank_offsets("w", torch.ones(50_000), (0, rank, 2))}, folder
    )


def test_a_failed_write_is_an_error_on_all_ranks_and_keeps_the_old_checkpoint(tmp_path):
    launch(2, save_model, tmp_path, 2, 1, 1)
    ((kind, message),) = set(launch(2, save_without_room_on_rank_1, tmp_path))
    assert kind is RunError and "rank 1" in message and "File too large" in message
    load_model(tmp_path, 1, 1, 1)
    save({"w": whole("w", torch.ones(1))}, tmp_path)
    assert {p.name for p in tmp_path.iterdir()} == {
        ".metadata",
        "__0_0.distcp",
        "common.json",
        "metadata.json",
    }


def load_error(folder):
    return error_of(load, model_state(dist.get_rank(), 2, 1, 1), folder)


def test_a_truncated_shard_is_named_on_all_ranks(tmp_path):
    launch(2, save_model, tmp_path, 2, 1, 1)
    shard = tmp_path / "__1_0.distcp"
    shard.write_bytes(shard.read_bytes()[:-1])
    assert set(launch(2, load_error, tmp_path)) == {
        (UserError, f"Cannot load {tmp_path}: {shard} is cut short")
    }


def test_the_index_may_not_name_other_classes(tmp_path):
    save({"w": whole("w", torch.ones(1))}, tmp_path)
    index = pickle.loads((tmp_path / ".metadata").read_bytes())
    index.planner_data = fractions.Fraction(1, 3)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(index))
    for read in load_tensors_metadata, load_common_state_dict, lambda folder: load({}, folder):
        with pytest.raises(UserError, match=r"\.metadata .* names fractions\.Fraction"):
            read(tmp_path)


def test_a_shard_may_hold_only_tensors(tmp_path):
    state = {"w": whole("w", torch.ones(1))}
    save(state, tmp_path)
    torch.save(fractions.Fraction(1, 3), content := io.BytesIO())
    index = pickle.loads((tmp_path / ".metadata").read_bytes())
    (place,) = index.storage_data.values()
    place.length = (tmp_path / place.relative_path).write_bytes(content.getvalue())
    (tmp_path / ".metadata").write_bytes(pickle.dumps(index))
    with pytest.raises(UserError, match="holds more than tensors"):
        load(state, tmp_path)


@pytest.mark.parametrize("prefix", ["..", "{tmp_path}"])
def test_the_index_may_not_point_outside_the_folder(prefix, tmp_path):
    state, folder = {"w": whole("w", torch.ones(1))}, tmp_path / "checkpoint"
    save(state, folder)
    index = pickle.loads((folder / ".metadata").read_bytes())
    (place,) = index.storage_data.values()
    (folder / place.relative_path).rename(tmp_path / "moved")
    place.relative_path = prefix.format(tmp_path=tmp_path) + "/moved"
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    with pytest.raises(UserError, match="outside the folder"):
        load(state, folder)


def test_version_1_as_documented_loads(tmp_path):
    """Written by torch and by hand, so that the writer and the reader cannot drift together."""
    with warnings.catch_warnings(action="ignore"):
        dcp.save({"w": unique((2, 2)), "$common/step": torch.tensor(4)}, checkpoint_id=tmp_path, no_dist=True)
    (tmp_path / "metadata.json").write_text('{"format": "megatron-moe", "format_version": 1}')
    (tmp_path / "common.json").write_text(
        '{"state": {"step": {"$tensor": "$common/step"},'
        ' "a": {"$dict": [[1, {"$tuple": [{"$float": "inf"}]}]]}},'
        ' "objects": {"o/shard_0.1_1.2": "x"}}'
    )
    state = load(
        {"w": whole("w", torch.empty(2, 2)), "o": ShardedObject("o", None, (1, 2), (0, 1))}, tmp_path
    )
    assert torch.equal(state.pop("w"), unique((2, 2)))
    assert state == {"step": 4, "a": {1: (math.inf,)}, "o": "x"}


@pytest.mark.parametrize("name", ["torch_dist_single", "torch_pp2"])
def test_nvidia_checkpoints_are_refused_by_name(name):
    with pytest.raises(UserError, match="NVIDIA"):
        load({}, REFERENCE / f"checkpoint/{name}/iter_0000010")


def test_an_nvidia_checkpoint_without_its_marker_is_refused_by_name(tmp_path):
    for name in "common.pt", ".metadata", "__0_0.distcp":
        (tmp_path / name).touch()
    with pytest.raises(UserError, match=r"NVIDIA.*torch_dist"):
        load({}, tmp_path)


def test_the_calls_of_other_trainers(tmp_path):
    from megatron.core.dist_checkpointing import serialization
    from megatron.core.dist_checkpointing.strategies import fully_parallel

    def state(values):
        return {"w": ShardedTensor.from_rank_offsets("w", values), "o": ShardedObject("o", [1], (1,), (0,))}

    strategy = serialization.get_default_save_sharded_strategy("torch_dist")
    strategy = fully_parallel.FullyParallelSaveStrategyWrapper(strategy, None)
    save(state(torch.arange(4)), str(tmp_path), sharded_strategy=strategy, async_sharded_save=False)
    strategy = serialization.get_default_load_sharded_strategy(str(tmp_path))
    strategy = fully_parallel.FullyParallelLoadStrategyWrapper(strategy, None)
    loaded = load(state(torch.zeros(4, dtype=torch.int64)), str(tmp_path), sharded_strategy=strategy)
    assert loaded["w"].tolist() == [0, 1, 2, 3] and loaded["o"] == [1]
