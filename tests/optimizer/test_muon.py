"""Muon against torch's, against its effect on singular values, and on ranks against one process."""

import math
from collections import Counter
from functools import cache
from unittest import mock

import pytest
import torch
from optimizer_runs import (
    ADAM,
    Run,
    assert_weights,
    end_the_routers_step,
    make_model,
    plain_backward,
    train,
    wrap,
)
from torch import nn

from megatron.core import ModelParallelConfig
from megatron.core._base.errors import ConfigError, UserError
from megatron.core._base.sharding import declare_matrices, placed_tensors
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, _muon, _shards, get_megatron_optimizer
from megatron.core.optimizer._matrices import deal
from support.ranks import launch

SIMPLE = [(3.4445, -4.7750, 2.0315)]
QUINTIC = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]
SHAPES = (24, 40), (40, 24), (32, 32), (1, 16), (24, 40)


def by_svd(direction, rounds=QUINTIC):
    left, values, right = torch.linalg.svd(direction.double(), full_matrices=False)
    values = values / values.norm().clamp(min=1e-7)
    for p, q, s in rounds:
        values = p * values + q * values**3 + s * values**5
    return left * values @ right


def linears(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.ModuleList(nn.Linear(columns, rows, bias=False, dtype=dtype) for rows, columns in SHAPES)


def muon_for(net, **settings):
    ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    model = DistributedDataParallel(ModelParallelConfig(), ddp_config, net)
    usual = {"optimizer": "muon", "lr": 0.1, "weight_decay": 0, "clip_grad": 0}
    return get_megatron_optimizer(OptimizerConfig(**usual | settings), [model])


def random_step(net, optimizer):
    gradients = [weight.main_grad.normal_().clone() for weight in net.parameters()]
    assert optimizer.step()[0]
    return gradients


def copies(net):
    return [weight.detach().clone() for weight in net.parameters()]


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize(
    ("theirs", "mode", "extra"), [("match_rms_adamw", "spectral", 0.2), ("original", "shape_scaling", 1.0)]
)
def test_it_takes_the_steps_of_torchs_muon(theirs, mode, extra, nesterov):
    """Torch iterates in bf16, which is the whole difference."""
    net, twin = linears(), linears()
    settings = {"muon_scale_mode": mode, "muon_extra_scale_factor": extra, "muon_nesterov": nesterov}
    ours = muon_for(net, muon_coefficient_type="simple", weight_decay=0.1, **settings)
    oracle = torch.optim.Muon(twin.parameters(), 0.1, 0.1, 0.95, nesterov, adjust_lr_fn=theirs)
    starts = copies(net)
    for _ in range(3):
        for weight, gradient in zip(twin.parameters(), random_step(net, ours), strict=True):
            weight.grad = gradient
        oracle.step()
        for start, weight, expected in zip(starts, net.parameters(), twin.parameters(), strict=True):
            assert (weight - expected).norm() <= 3e-2 * (expected - start).norm()


@pytest.mark.parametrize(
    ("settings", "rounds", "scale"),
    [
        ({}, QUINTIC, lambda r, c: max(r, c) ** 0.5),
        (
            {"muon_scale_mode": "unit_rms_norm", "muon_num_ns_steps": 7, "muon_nesterov": True},
            QUINTIC + QUINTIC[:2],
            lambda r, c: (r / c) ** 0.5,
        ),
        (
            {"muon_scale_mode": "shape_scaling", "muon_coefficient_type": "simple", "muon_num_ns_steps": 3},
            SIMPLE * 3,
            lambda r, c: max(1, r / c) ** 0.5,
        ),
    ],
)
def test_it_applies_its_polynomials_to_the_singular_values(settings, rounds, scale):
    net = linears(torch.float64)
    more = {"muon_momentum": 0.8, "muon_extra_scale_factor": 0.3, "weight_decay": 0.2, "clip_grad": 1}
    optimizer = muon_for(net, **more, **settings)
    expected, momenta = copies(net), [0] * len(SHAPES)
    for _ in range(3):
        gradients = random_step(net, optimizer)
        norm = torch.cat([gradient.flatten() for gradient in gradients]).norm() + 1e-6
        for i, gradient in enumerate(gradients):
            momenta[i] = 0.8 * momenta[i] + 0.2 * gradient / norm
            direction = (
                0.2 * gradient / norm + 0.8 * momenta[i] if "muon_nesterov" in settings else momenta[i]
            )
            expected[i] = 0.98 * expected[i] - 0.1 * 0.3 * scale(*SHAPES[i]) * by_svd(direction, rounds)
    torch.testing.assert_close(copies(net), expected, rtol=0, atol=1e-12)
    state = optimizer.state_dict()["state"]  # The update cancels any factor on a gradient. These do not.
    held = [state[f"0.{i}.weight"]["momentum_buffer"].view(shape) for i, shape in enumerate(SHAPES)]
    torch.testing.assert_close(held, momenta, rtol=0, atol=1e-15)


@pytest.mark.parametrize(
    ("dtype", "precision", "least", "most"),
    [
        (torch.float32, "medium", 0, 1e-4),
        (torch.bfloat16, "high", 0, 1e-4),
        (torch.bfloat16, "medium", 1e-3, 5e-2),
        (torch.float16, "low", 1e-3, 5e-2),
    ],
)
def test_only_a_16_bit_run_iterates_in_bf16_and_the_master_takes_the_step(dtype, precision, least, most):
    net = nn.Linear(96, 64, bias=False, dtype=dtype)
    optimizer, start = muon_for(net, muon_fp32_matmul_prec=precision), net.weight.detach().double()
    [gradient] = random_step(net, optimizer)
    master = optimizer.shards[0].master.view(64, 96)
    move = -0.1 * 96**0.5 * by_svd(gradient)
    assert least <= (master - start - move).norm() / move.norm() <= most
    assert torch.equal(net.weight, master.to(dtype))
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize("splits", [True, False])
def test_a_fused_weight_is_parted_as_its_layer_says(splits):
    net = nn.Linear(10, 24, bias=False, dtype=torch.float64)
    declare_matrices(net, (4, 4, 2, 2))
    optimizer, [expected] = muon_for(net, muon_split_qkv=splits), copies(net)
    [gradient] = random_step(net, optimizer)
    owner = torch.tensor([0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 3, 3] * 2) * splits
    for rows in (owner == matrix for matrix in owner.unique()):
        expected[rows] -= 0.1 * max(int(rows.sum()), 10) ** 0.5 * by_svd(gradient[rows])
    torch.testing.assert_close(net.weight.data, expected, rtol=0, atol=1e-12)


def test_plain_modules_get_muon_for_their_linear_weights_and_adamw_for_the_rest():
    parts = {name: nn.Linear(4, 4) for name in ("linear", "marked", "unwilling", "frozen", "output_layer")}
    net = nn.ModuleDict(parts | {"table": nn.Embedding(5, 4), "convolution": nn.Conv1d(4, 4, 3, groups=4)})
    net.marked.weight.is_embedding_or_output_parameter = True
    net.unwilling.weight.use_muon = False
    net.frozen.requires_grad_(False)
    state = muon_for(net).state_dict()["state"]
    assert set(state.pop("0.linear.weight")) == {"momentum_buffer"}
    assert len(state) == 10 and all(set(kinds) == {"exp_avg", "exp_avg_sq"} for kinds in state.values())


def test_a_skipped_step_leaves_the_momentum_and_the_weights():
    net = linears()
    optimizer = muon_for(net, weight_decay=0.1)
    random_step(net, optimizer)

    def everything():
        return copies(net) + [shard.state()["momentum_buffer"].clone() for shard in optimizer.shards]

    before = everything()
    net[0].weight.main_grad[0, 0] = math.inf
    assert not optimizer.step()[0]
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)


def test_the_state_of_another_optimizer_is_refused_though_its_names_agree():
    state = muon_for(linears(), optimizer="sgd").state_dict()
    with pytest.raises(UserError, match="that of sgd, but the optimizer is muon"):
        muon_for(linears()).load_state_dict(state)


def test_what_is_not_built_is_refused_and_blockwise_is_said_to_be_whole():
    for name, value in [
        *(("optimizer", other) for other in ("lion", "soap", "adaptive_muon")),
        ("muon_scalar_optimizer", "lion"),
        ("muon_coefficient_type", "polar_express"),
        ("muon_coefficient_type", "aol"),
    ]:
        with pytest.raises(ConfigError, match=f"--{name.replace('_', '-')} {value} is not supported"):
            OptimizerConfig(**{"optimizer": "muon", name: value})
    with pytest.warns(UserWarning, match="blockwise is taken as duplicated"):
        muon_for(linears(), muon_tp_mode="blockwise")
    config = OptimizerConfig(optimizer="dist_muon")
    assert (config.optimizer, config.use_distributed_optimizer, config.muon_momentum) == ("muon", True, 0.95)


@pytest.mark.parametrize("decays", [False, True])
def test_the_norms_of_queries_and_keys_decay_only_if_asked(decays):
    net = make_model(Run(), qk_layernorm=True)
    _, optimizer = wrap(Run(), net, apply_wd_to_qk_layernorm=decays)
    assert optimizer.step()[0]  # The gradient is 0.
    gains = {name: weight[0].item() for name, weight in net.named_parameters() if "norm.weight" in name}
    shrunk = {name for name, gain in gains.items() if gain == pytest.approx(1 - 0.01 * 0.1, abs=1e-12)}
    names = {f"decoder.layers.{n}.self_attention.{x}_layernorm.weight" for n in (0, 1) for x in "qk"}
    assert shrunk == (names if decays else set())
    assert all(gain == 1 for name, gain in gains.items() if name not in shrunk)


def test_matrices_are_dealt_costliest_first_in_rounds_of_bounded_size():
    assert list(deal([1] * 5, [2, 7, 3, 3, 1], ranks=2, limit=9)) == [{0: 1, 1: 0, 2: 1, 3: 1, 4: 0}]
    assert list(deal([50] * 3, [1] * 3, ranks=2, limit=9)) == [{0: 0, 1: 1}, {2: 0}]
    sizes = torch.randint(1, 40, (2000,), generator=torch.Generator().manual_seed(0)).tolist()
    rounds = list(deal(sizes, [size**3 for size in sizes], ranks=16, limit=100))
    assert [number for owners in rounds for number in owners] == list(range(2000))
    for owners in rounds:
        assert max(sum(sizes[n] for n in owners if owners[n] == rank) for rank in range(16)) < 100 + 40


STEPS = 3
GROUPED = {"num_attention_heads": 4, "num_query_groups": 2}
MUON = {"optimizer": "muon", "muon_nesterov": True, "muon_extra_scale_factor": 0.5}


def matrices_in(key, tensor):
    """Views of those that Muon should see."""
    if "norm" in key or "bias" in key or "embedding" in key:
        return []
    if "qkv" in key:
        return list(tensor.view(2, 16, 16).split([8, 4, 4], dim=1))
    return list(tensor) if "experts" in key else [tensor]


@cache
def by_formula():
    """The weights after a few steps, and the shapes of the matrices. Two experts never get a token."""
    net = make_model(Run(idle_experts=True), **GROUPED)
    weights = {p.key: p.tensor for p in placed_tensors(net) if p.tensor.requires_grad}
    momenta = {key: torch.zeros_like(w) for key, w in weights.items() if matrices_in(key, w)}
    others = [
        {"params": [weight], "weight_decay": 0.1 * ("embedding" in key)}
        for key, weight in weights.items()
        if key not in momenta
    ]
    adamw, shapes = torch.optim.AdamW(others, ADAM["lr"], eps=ADAM["adam_eps"]), Counter()
    for step in range(STEPS):
        plain_backward(net, step)
        nn.utils.clip_grad_norm_(weights.values(), ADAM["clip_grad"])
        adamw.step()
        for key, momentum in momenta.items():
            weight, gradient = weights[key].data, weights[key].grad
            assert "experts" not in key or not gradient[2:].any()
            momentum.copy_(0.95 * momentum + 0.05 * gradient)
            directions = matrices_in(key, 0.05 * gradient + 0.95 * momentum)
            for part, direction in zip(matrices_in(key, weight), directions, strict=True):
                matrix = direction.flatten(0, -2)
                shapes[tuple(matrix.shape)] += 1
                move = 0.5 * max(matrix.shape) ** 0.5 * by_svd(matrix)
                part -= ADAM["lr"] * (move.view(part.shape) + 0.1 * part)
        end_the_routers_step(net)
    return {p.key: p.tensor.detach()[: p.sharding.shape[0]] for p in placed_tensors(net)}, shapes


def train_in_each(cases, expected):
    """Give the shapes of the matrices that this rank iterated on, and its largest batch, for each case."""
    found = []
    for run, limit in cases:
        with (
            mock.patch.object(_shards, "CPU_RUN", limit),
            mock.patch.object(_muon, "orthogonalise", wraps=_muon.orthogonalise) as iteration,
        ):
            model, optimizer = wrap(run, make_model(run, **GROUPED), **MUON)
            for step in range(STEPS):
                assert train(model, optimizer, step)[0]
        model.finish_param_sync()
        assert_weights(model, expected, run)
        batches = [call.args[0] for call in iteration.call_args_list]
        shapes = Counter(tuple(matrix.shape) for batch in batches for matrix in batch)
        found.append((shapes, max(batch.numel() for batch in batches)))
    return found


LAYOUTS = {
    1: [{}],
    2: [{}, {"sharded": True, "overlap": True}, {"tp": 2, "etp": 2}, {"tp": 2, "ep": 2}, {"pp": 2}],
    4: [
        {"tp": 2, "etp": 2, "sharded": True, "overlap": True},
        {"tp": 2, "cp": 2, "overlap": True},
        {"tp": 4, "etp": 2, "ep": 2},
        {"etp": 2, "cp": 2, "sharded": True, "bucket_size": 10**6},
    ],
}


@pytest.mark.parametrize("ranks", [1, 2, pytest.param(4, marks=pytest.mark.more)])
def test_each_matrix_is_iterated_once_and_every_layout_follows_the_formula(ranks):
    expected, shapes = by_formula()
    cases = [(Run(idle_experts=True, **sizes), limit) for sizes in LAYOUTS[ranks] for limit in (2**20, 400)]
    by_rank = launch(ranks, train_in_each, cases, expected)
    for (run, limit), found in zip(cases, zip(*by_rank, strict=True), strict=True):
        counts = [own for own, _ in found]
        assert sum(counts, Counter()) == shapes, run
        assert max(own.total() for own in counts) <= 1.6 * shapes.total() / ranks, run
        largest_batch = max(size for _, size in found)
        assert largest_batch < 400 + 384 if limit == 400 else largest_batch >= 2 * 384, run
