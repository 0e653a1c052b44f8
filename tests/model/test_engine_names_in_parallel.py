"""Under our wrapper and optimizer, the two specs run the same operations and store the same checkpoints."""

from contextlib import nullcontext

import pytest
import torch
from model_runs import MOE, ROPE, SWIGLU, TINY, call, enter, make_batch, make_config, make_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron.core import dist_checkpointing, parallel_state
from megatron.core._base.errors import UserError
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from support.ranks import launch

FIELDS = TINY | MOE | SWIGLU | {"moe_layer_freq": [0, 1], "add_bias_linear": True}
SPECS = {"local": (False, False), "grouped": (True, True), "sequential": (True, False)}
OVERLAP = {"use_distributed_optimizer": True, "overlap_grad_reduce": True, "overlap_param_gather": True}
SHARDED = {"use_distributed_optimizer": True, "use_megatron_fsdp": True}
REPLICAS = {"moe_num_replica_experts": 1, "moe_replica_price": 0, "moe_token_dispatcher_type": "alltoall"}


class Operations(TorchDispatchMode):
    """Lists each operation that is no view, with the shapes and dtypes of its results."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.seen.append(
                (str(func), [(t.shape, t.dtype) for t in tree_leaves(result) if torch.is_tensor(t)])
            )
        return result


def build(spec, fields, seed=5):
    engine, grouped = SPECS[spec]
    return make_model(
        make_config(**FIELDS | fields, moe_grouped_gemm=grouped), seed=seed, engine=engine, **ROPE
    )


class Run:
    def __init__(self, spec, fields, ddp, seed=5):
        with DistributedDataParallel.deferred_weights() if ddp == SHARDED else nullcontext():
            self.model = build(spec, fields, seed)
        self.chunk = DistributedDataParallel(
            self.model.config, DistributedDataParallelConfig(**ddp), self.model
        )
        config = OptimizerConfig(lr=0.01, use_distributed_optimizer=bool(ddp))
        self.optimizer = get_megatron_optimizer(config, [self.chunk])

    def step(self):
        self.chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        loss = call(self.chunk, make_batch(seed=parallel_state.get_data_parallel_rank())).mean()
        loss.backward()
        finalize_model_grads([self.chunk])
        return loss.item(), float(self.optimizer.step()[1])

    def state(self):
        self.chunk.finish_param_sync()
        return {"model": self.chunk.sharded_state_dict(), "optimizer": self.optimizer.sharded_state_dict()}

    def bytes_of_weights_and_gradients(self):
        with self.chunk.whole_weights():
            shown = [*self.model.parameters(), *(part.data for part in self.state()["model"].values())]
            shown = [tensor.detach() for tensor in shown] + [bucket.grads for bucket in self.chunk.buckets]
            return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in shown}.values())


def compare_specs(fields, ddp, folder):
    found, runs = [], {spec: Run(spec, fields, ddp) for spec in SPECS}
    for spec, run in runs.items():
        first = run.step()
        with Operations() as operations:
            second = run.step()
        dist_checkpointing.save(run.state(), folder / spec)
        found.append((first, second, operations.seen, run.bytes_of_weights_and_gradients()))
    assert found[0] == found[1] == found[2] and len(found[0][2]) > 100
    expected = [runs["local"].step() for _ in range(2)]
    for saved, spec in ("local", "grouped"), ("sequential", "local"):
        resumed = Run(spec, fields, ddp, seed=6)
        state = dist_checkpointing.load(resumed.state(), folder / saved)
        resumed.chunk.load_state_dict(state["model"])
        resumed.optimizer.load_state_dict(state["optimizer"])
        torch.testing.assert_close([resumed.step() for _ in range(2)], expected, rtol=1e-6, atol=0)
    return runs


def test_one_process(tmp_path):
    compare_specs({}, {}, tmp_path)
    files = [{path.name: path.read_bytes() for path in (tmp_path / spec).glob("*.distcp")} for spec in SPECS]
    assert files[0] and files[0] == files[1] == files[2]


def test_a_model_without_the_wrapper_copies_nothing():
    seen = []
    for spec in SPECS:
        model = build(spec, {})
        with Operations() as operations:
            call(model, make_batch()).mean().backward()
        seen.append(operations.seen)
    assert seen[0] == seen[1] == seen[2]


def merged(parameter, group):
    """Join a parameter's parts as a client does, by its attributes alone."""
    if not parameter.tensor_model_parallel:
        return parameter.detach()
    parts = [torch.empty_like(parameter) for _ in range(group.size())]
    torch.distributed.all_gather(parts, parameter.detach(), group)
    dim, stride = parameter.partition_dim, parameter.partition_stride
    return torch.cat([part.chunk(stride, dim)[segment] for segment in range(stride) for part in parts], dim)


def attributes_describe_the_split(whole):
    model = build("grouped", enter("tp2-sp"), seed=6)
    model.load_state_dict(whole)
    for name, parameter in model.named_parameters():
        assert torch.equal(merged(parameter, parallel_state.get_tensor_model_parallel_group()), whole[name])
        assert parameter.allreduce == (".experts." not in name), name
        if "norm" in name or ".experts." in name:
            assert parameter.sequence_parallel == ("norm" in name), name

    model, rank = build("grouped", enter("dp2-ep2"), seed=6), torch.distributed.get_rank()
    model.load_state_dict(whole)
    name = "decoder.layers.1.mlp.experts.linear_fc1.weight"
    assert torch.equal(model.state_dict()[f"{name}1"], whole[f"{name}{2 * rank + 1}"])


def sharded_weights_are_reached_when_whole(runs):
    row = runs["grouped"].model.decoder.layers[1].mlp.experts.linear_fc1.weight1
    for value in 1, 2:
        with pytest.raises(UserError, match="whole_weights"):
            row.data.fill_(value)
        with runs["grouped"].chunk.whole_weights():
            row.data.fill_(value)
        with runs["grouped"].chunk.whole_weights():
            stack = runs["grouped"].state()["model"]["decoder.layers.1.mlp.experts.linear_fc1.weight"].data
            assert (stack[1] == value).all()


def torchs_wrapper_reduces_each_expert():
    gradients = []
    for spec in "local", "grouped":
        model = build(spec, enter("dp2"))
        batch = make_batch(seed=torch.distributed.get_rank())
        call(torch.nn.parallel.DistributedDataParallel(model), batch).mean().backward()
        gradients.append([p.grad for p in model.decoder.layers[1].mlp.experts.parameters()])
    torch.testing.assert_close(*(torch.cat([grad.flatten() for grad in each]) for each in gradients))


def on_two_ranks(folder, whole):
    attributes_describe_the_split(whole)
    torchs_wrapper_reduces_each_expert()
    compare_specs(enter("dp2"), OVERLAP, folder / "overlap")
    compare_specs(enter("tp2-sp-ep2-etp1-full") | REPLICAS, {}, folder / "experts")
    sharded_weights_are_reached_when_whole(compare_specs(enter("dp2"), SHARDED, folder / "sharded"))


@pytest.mark.more
def test_two_ranks(tmp_path):
    whole = {name: torch.randn_like(value) for name, value in build("grouped", {}).state_dict().items()}
    launch(2, on_two_ranks, tmp_path, whole, timeout=300)
