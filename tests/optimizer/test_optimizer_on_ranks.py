"""GPT models on real ranks, against torch's AdamW on one unwrapped model and against Megatron's numbers."""

import gc
import math
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from optimizer_runs import (
    ADAM,
    MICROBATCHES,
    Run,
    assert_part,
    assert_weights,
    backward,
    end_the_routers_step,
    make_model,
    plain_backward,
    texts_of,
    train,
    wrap,
)

from megatron.core import dist_checkpointing, parallel_state
from megatron.core._base.errors import RunError
from megatron.core._base.sharding import placed_tensors
from megatron.core._parallel import comm
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.transformer import TransformerConfig
from support.ranks import launch
from support.reference import cases, load_case, relative_error

STEPS = 3


@cache
def torch_training(idle_experts):
    """Each step's whole tensors by key, and its statistics."""
    net = make_model(Run(idle_experts=idle_experts))
    named = {placed.key: placed.tensor for placed in placed_tensors(net)}
    weights = {key: tensor for key, tensor in named.items() if tensor.requires_grad}
    groups = [
        {"params": [w], "weight_decay": 0 if "norm" in key or "bias" in key else ADAM["weight_decay"]}
        for key, w in weights.items()
    ]
    optimizer = torch.optim.AdamW(groups, ADAM["lr"], eps=ADAM["adam_eps"])
    shapes = {placed.key: placed.sharding.shape for placed in placed_tensors(net)}

    def whole(tensors):
        return {key: tensor.detach()[: shapes[key][0]].clone() for key, tensor in tensors.items()}

    history = []
    for step in range(STEPS + 1):
        plain_backward(net, step)
        record = {"grad": whole({key: w.grad for key, w in weights.items()})}
        record["norm"] = torch.nn.utils.clip_grad_norm_(weights.values(), ADAM["clip_grad"]).item()
        optimizer.step()
        end_the_routers_step(net)
        record["weights"] = whole(named)
        record["params_norm"] = math.hypot(*(record["weights"][key].norm().item() for key in weights))
        for kind in ("exp_avg", "exp_avg_sq"):
            record[kind] = whole({key: optimizer.state[w][kind] for key, w in weights.items()})
        history.append(record)
    return history


def assert_state(model, optimizer, expected, run):
    assert_weights(model, expected["weights"], run)
    for parts in optimizer.sharded_state_dict()["state"].values():
        for part in parts.values():
            _, _, kind, key = part.key.split(".", 3)
            assert_part(part.data, expected[kind][key], part.sharding, part.flat_range, (run, part.key))


def assert_replicas_equal(model):
    copies = {}
    own = [
        (p.key, str(list(p.sharding.pieces())), p.tensor.detach().clone())
        for p in placed_tensors(model.module)
    ]
    for of_a_rank in comm.all_gather_objects(own, comm.world()):
        for key, place, tensor in of_a_rank:
            assert torch.equal(copies.setdefault((key, place), tensor), tensor), key


def follow_torch(runs, histories):
    for run in runs:
        model, optimizer = wrap(run, make_model(run))
        for step, expected in enumerate(histories[run.idle_experts][:STEPS]):
            optimizer.zero_grad()
            backward(model, texts_of(step))
            finalize_model_grads([model])
            for bucket in model.buckets:
                for member, span in zip(bucket.members, bucket.owned_ranges(), strict=True):
                    owned = member.tensor.main_grad.flatten()[span.start : span.stop]
                    assert_part(owned, expected["grad"][member.key], member.sharding, span, (run, member.key))
            taken, norm, zeros = optimizer.step()
            assert taken and norm == pytest.approx(expected["norm"], rel=1e-9), run
            assert zeros == sum((grad == 0).sum().item() for grad in expected["grad"].values()), run
            assert optimizer.params_norm() == pytest.approx(expected["params_norm"], rel=1e-9), run
        assert_state(model, optimizer, expected, run)
        assert_replicas_equal(model)


IDLE = Run(ep=2, idle_experts=True, sharded=True, overlap=True)
LAYOUTS = {
    2: [
        *(
            replace(run, sharded=sharded)
            for run in [Run(), Run(ep=2), Run(etp=2), Run(tp=2), Run(tp=2, ep=2), Run(tp=2, etp=2), Run(pp=2)]
            for sharded in (False, True)
        ),
        Run(cp=2, sharded=True, overlap=True, bucket_size=1),
        IDLE,
        replace(IDLE, dispatcher="allgather"),
    ],
    4: [
        Run(ep=2, overlap=True),
        Run(ep=2, sharded=True),
        Run(tp=2, etp=2, sharded=True, overlap=True),
        Run(pp=2, ep=2, sharded=True, overlap=True),
    ],
}


@pytest.mark.parametrize("world", LAYOUTS)
def test_every_layout_takes_torchs_steps(world):
    """In gradients, norms, zeros, weights and moments."""
    histories = {idle: torch_training(idle) for idle in (False, True)}
    assert not histories[True][0]["grad"]["decoder.layers.0.mlp.experts.linear_fc1.weight"][2:].any()
    launch(world, follow_torch, LAYOUTS[world], histories)


def save(model, optimizer, folder):
    state = {"model": model.sharded_state_dict(), "optimizer": optimizer.sharded_state_dict()}
    dist_checkpointing.save(state, folder)


def load(run, folder):
    model, optimizer = wrap(run, make_model(run))
    request = {
        "model": model.sharded_state_dict(),
        "optimizer": optimizer.sharded_state_dict(is_loading=True),
    }
    state = dist_checkpointing.load(request, folder)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return model, optimizer


def snapshot(model, optimizer):
    state = optimizer.state_dict()
    tensors = {(name, kind): t for name, kinds in state["state"].items() for kind, t in kinds.items()}
    copies = {str(key): t.clone() for key, t in (model.state_dict() | tensors).items()}
    return copies | {"step": state["step"]}


def change_layout(folder, history):
    first = Run(ep=2, sharded=True, overlap=True)
    trained = wrap(first, make_model(first))
    for step in range(STEPS):
        train(*trained, step)
    save(*trained, folder)
    for run in [Run(), Run(sharded=True), Run(tp=2, etp=2), Run(tp=2, sharded=True), Run(pp=2)]:
        loaded = load(run, folder)
        assert_state(*loaded, history[STEPS - 1], run)
        save(*loaded, folder)
        train(*loaded, STEPS)
        assert_state(*loaded, history[STEPS], run)

    half = replace(first, dtype=torch.bfloat16)
    ends = []
    for resumes in (False, True):
        trained = load(half, folder) if resumes else wrap(half, make_model(half))
        for step in range(2 if resumes else 0, 4):
            train(*trained, step)
            if step == 1:
                save(*trained, folder)
        ends.append(snapshot(*trained))
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def test_state_changes_layout_and_resumes_exactly(tmp_path):
    """Each layout loads what the one before it saved."""
    launch(2, change_layout, tmp_path, torch_training(False))


def inject_nan():
    messages = []
    for raises in (False, True):
        run = Run(ep=2, sharded=True, dtype=torch.bfloat16, raises=raises)
        model, optimizer = wrap(run, make_model(run))
        for step in range(2):
            train(model, optimizer, step)
        before = snapshot(model, optimizer)
        optimizer.zero_grad()
        backward(model, texts_of(2))
        if comm.rank(comm.world()) == 1:
            model.module.decoder.layers[1].mlp.experts.linear_fc2.weight.main_grad[0, 0, 0] = math.nan
        finalize_model_grads([model])
        bias = "decoder.layers.0.mlp.router.expert_bias"
        assert not torch.equal(model.state_dict()[bias], before[bias])
        with pytest.raises(RunError) if raises else nullcontext() as raised:
            assert not optimizer.step()[0]
        messages.append(raised and str(raised.value))
        torch.testing.assert_close(snapshot(model, optimizer), before, rtol=0, atol=0)
        assert train(model, optimizer, 3)[0]
    return messages[1]


def test_one_ranks_nan_stops_the_step_everywhere():
    first, second = launch(2, inject_nan)
    assert first == second
    assert "step 3: " in first and "in decoder.layers.1.mlp.experts.linear_fc2.weight (rank 1)." in first


def overlap():
    events, start_all_gather, start_reduce_scatter = [], comm.start_all_gather, comm.start_reduce_scatter

    def late_gather(tensor, group, out=None):
        """A weight that is read before its wait is NaN."""
        if out is None or comm.size(group) == 1:
            return start_all_gather(tensor, group, out)
        result = start_all_gather(tensor.clone(), group).wait()
        out.data.fill_(math.nan)
        return comm.Pending(lambda: (events.append("wait"), out.data.copy_(result)))

    def reduce(*args, **kwargs):
        events.append("reduce")
        return start_reduce_scatter(*args, **kwargs)

    ends = []
    for overlaps in (False, True):
        run = Run(sharded=True, overlap=overlaps, bucket_size=1, dtype=torch.float32)
        model, optimizer = wrap(run, make_model(run, moe_shared_expert_intermediate_size=8))
        for number, layer in enumerate(model.module.decoder.layers):
            layer.self_attention.register_forward_pre_hook(lambda *_, n=number: events.append(f"forward {n}"))
        first_weight = model.module.decoder.layers[0].input_layernorm.weight
        first_weight.register_hook(lambda _: events.append("backward 0"))
        with mock.patch.multiple(comm, start_all_gather=late_gather, start_reduce_scatter=reduce):
            for step in range(5):
                events.clear()
                assert train(model, optimizer, step)[0]
            order = list(events)
            ends.append(snapshot(model, optimizer))
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    return order, len(model.buckets)


def test_overlap_is_real_and_changes_nothing():
    """Each rank runs two micro-batches."""
    for events, buckets in launch(2, overlap):
        assert events.count("wait") == events.count("reduce") == buckets
        assert "wait" in events[events.index("forward 0") : events.index("forward 1")]
        accumulated, last = (i for i, event in enumerate(events) if event == "backward 0")
        assert "reduce" not in events[:accumulated] and "wait" not in events[accumulated:]
        assert events[:last].count("reduce") > buckets * 0.8


def bytes_in_use():
    gc.collect()
    storages = (t.untyped_storage() for t in gc.get_objects() if issubclass(type(t), torch.Tensor))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def bytes_over_ideal():
    kept, ratios = [], []
    sizes = {"hidden_size": 64, "ffn_hidden_size": 64}
    backward(make_model(Run(dtype=torch.bfloat16), **sizes), texts_of(0))  # The kernels keep a workspace.
    for ep, moments in [(1, "fp32"), (2, "fp32"), (1, "bf16"), (1, "fp16")]:
        run, start = Run(ep=ep, sharded=True, dtype=torch.bfloat16, bucket_size=20_000), bytes_in_use()
        net = make_model(run, **sizes)
        kept.append(wrap(run, net, exp_avg_dtype=moments, exp_avg_sq_dtype=moments))
        train(*kept[-1], 0)
        placed = list(placed_tensors(net))
        held, whole = sum(p.tensor.numel() for p in placed), sum(math.prod(p.sharding.shape) for p in placed)
        ratios.append((bytes_in_use() - start) / (6 * held + (12 if moments == "fp32" else 8) * whole / 2))
    return ratios


def test_bytes_per_rank_are_near_the_ideal_split():
    for ratios in launch(2, bytes_over_ideal):
        assert all(0.9 < ratio < 1.1 for ratio in ratios), ratios


def plain_adam():
    """The loop of Megatron's quick start, which never calls `zero_grad_buffer`."""
    results = []
    for run in (Run(tp=2, etp=2), Run(ep=2)):
        net = make_model(run)
        model = DistributedDataParallel(net.config, DistributedDataParallelConfig(), net)
        optimizer, losses = torch.optim.Adam(model.parameters()), []
        for _ in range(5):
            optimizer.zero_grad()
            reports = backward(model, texts_of(0))
            losses.append(comm.all_reduce(torch.tensor(reports).mean(), comm.world()).item() / 2)
            finalize_model_grads([model])
            optimizer.step()
        results.append(losses)
    return results


def test_torchs_adam_trains_a_wrapped_model():
    net = make_model(Run())
    optimizer, expected = torch.optim.Adam(net.parameters()), []
    for _ in range(5):
        optimizer.zero_grad()
        expected.append(sum(backward(net, texts_of(0))) / MICROBATCHES)
        optimizer.step()
        end_the_routers_step(net)
    assert expected == sorted(expected, reverse=True)
    assert launch(2, plain_adam)[0] == [pytest.approx(expected, rel=1e-6)] * 2


def megatrons_training(case, tensors, initial, weights):
    sharded = comm.world() is not None
    if sharded:
        parallel_state.initialize_model_parallel()
    config = TransformerConfig(
        **initial["config"] | {"activation_func": getattr(F, initial["config"]["activation_func"])}
    )

    def build(source, prefix):
        net = GPTModel(config, get_gpt_decoder_block_spec(config, False), **initial["model"])
        net.load_state_dict({k.removeprefix(prefix): v for k, v in source.items() if k.startswith(prefix)})
        return net

    words = case["flags"].split()
    flag = dict(pairwise(words))
    names = ("lr", "weight_decay", "adam_beta1", "adam_beta2", "adam_eps", "clip_grad")
    adam = {name: float(flag["--" + name.replace("_", "-")]) for name in names}
    model, optimizer = wrap(Run(sharded=sharded), build(weights, "state."), **adam)
    size, decay = int(flag["--global-batch-size"]), adam["weight_decay"]
    warmup, total = int(flag["--lr-warmup-iters"]) * size, int(flag["--train-iters"]) * size
    rates = 0, adam["lr"], float(flag["--min-lr"]), warmup, total, flag["--lr-decay-style"]
    scheduler = OptimizerParamScheduler(optimizer, *rates, decay, decay, total, "constant")
    for text, expected in zip(tensors["text"], case["steps"], strict=True):
        optimizer.zero_grad()
        texts = text.long().unflatten(0, (-1, int(flag["--micro-batch-size"])))
        losses = torch.tensor(backward(model, texts))
        finalize_model_grads([model])
        assert comm.all_gather(losses, comm.world()).mean() == pytest.approx(expected["lm_loss"], rel=1e-5)
        assert optimizer.step()[1] == pytest.approx(expected["grad_norm"], rel=1e-4)
        scheduler.step(size)
    for name, final in build(tensors, "final.").state_dict().items():
        tolerance = 1e-3 if name.endswith("linear_qkv.bias") else 1e-4
        assert relative_error(model.state_dict()[name], final) < tolerance, name


@pytest.mark.parametrize("name", cases("training"))
def test_megatrons_training_runs(name):
    case, tensors = load_case("training", name)
    arguments = case, tensors, *load_case(*case["initial"].split("/"))
    megatrons_training(*arguments)
    launch(2, megatrons_training, *arguments)
