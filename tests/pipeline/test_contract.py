"""What the forward-backward function promises a user's own modules and step functions."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from megatron.core import parallel_state
from megatron.core._base.errors import UserError
from megatron.core._step import microbatches
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.timers import Timers
from megatron.core.transformer import TransformerConfig
from support.ranks import launch

SHAPE = 4, 2, 8


def make_config(**fields):
    return TransformerConfig(num_layers=12, hidden_size=SHAPE[2], num_attention_heads=1, **fields)


class Stage(nn.Module):
    """Multiplies by a weight. Its output is not needed for backward."""

    def __init__(self, config, weight=2.0):
        super().__init__()
        self.config, self.weight, self.input = config, nn.Parameter(torch.tensor(weight)), None
        self.is_syncing, self.synced = True, []
        self.weight.register_hook(lambda _: self.synced.append(self.is_syncing))

    def set_input_tensor(self, tensors):
        [self.input] = tensors

    @contextmanager
    def no_sync(self):
        self.is_syncing = False
        yield
        self.is_syncing = True

    def forward(self):
        return self.weight * (torch.ones(SHAPE) if self.input is None else self.input)


def mean_loss(output, non_loss_data=False):
    return output if non_loss_data else (output.mean(), {"loss": output.mean().item()})


def run(model, step=lambda _, model: (model(), mean_loss), **keywords):
    arguments = {"data_iterator": None, "num_microbatches": 3, "seq_length": 4, "micro_batch_size": 2}
    return get_forward_backward_func()(forward_step_func=step, model=model, **arguments | keywords)


def test_a_plain_module_gets_plain_gradients_and_syncs_once():
    finalized = []
    model = Stage(make_config(finalize_model_grads_func=lambda *arguments: finalized.append(arguments)))
    assert run(model, first_val_step=True, adjust_tensor_shapes_fn=None) == [{"loss": 2.0}] * 3
    assert model.weight.grad.item() == pytest.approx(1.0)
    assert model.synced == [False, False, True]
    assert finalized == [([model], None)]


def test_per_token_mode_backpropagates_sums_and_hands_on_the_count():
    counts = []
    config = make_config(
        calculate_per_token_loss=True, finalize_model_grads_func=lambda _, n: counts.append(n)
    )
    model = Stage(config)
    run(model, lambda _, model: (model(), lambda output: (output.sum(), 5, {})))
    assert (model.weight.grad.item(), counts) == (3 * 64, [15])


def test_forward_only_leaves_gradients_alone_and_can_collect_outputs():
    model = Stage(make_config(finalize_model_grads_func=lambda *_: pytest.fail("finalized")))
    assert run(model, forward_only=True) == [{"loss": 2.0}] * 3
    outputs = run(model, forward_only=True, collect_non_loss_data=True)
    torch.testing.assert_close(outputs, [torch.full(SHAPE, 2.0)] * 3)
    assert model.weight.grad is None


@pytest.mark.parametrize("enabled", [False, True])
def test_autocast_covers_the_forward_step(enabled):
    model = Stage(make_config(enable_autocast=enabled, autocast_dtype=torch.bfloat16))
    outputs = run(model, lambda _, model: (model() @ torch.ones(8, 8), None), forward_only=True)
    assert outputs[0].dtype == (torch.bfloat16 if enabled else torch.float32)


@pytest.mark.parametrize(
    ("keywords", "fields", "message"),
    [
        ({"num_microbatches": 0}, {}, "at least 1"),
        ({"collect_non_loss_data": True}, {}, "forward_only=True"),
        ({"adjust_tensor_shapes_fn": print}, {}, "does not support adjust_tensor_shapes_fn"),
        ({"data_iterator": [None, None]}, {}, "2 entries for 1 model chunks"),
        ({"step": lambda _, model: (model(), torch.mean)}, {}, r"must return \(loss, report\)"),
        ({"step": lambda _, model: (model(), lambda output: (output, {}))}, {}, r"shape \[4, 2, 8\]"),
        ({}, {"calculate_per_token_loss": True}, "num_tokens"),
    ],
)
def test_bad_arguments_are_named(keywords, fields, message):
    with pytest.raises(UserError, match=message):
        run(Stage(make_config(**fields)), **keywords)


def pipeline(chunks=None, **fields):
    parallel_state.destroy_model_parallel()
    ranks = torch.distributed.get_world_size()
    parallel_state.initialize_model_parallel(1, ranks, chunks)
    config = make_config(
        pipeline_model_parallel_size=ranks, virtual_pipeline_model_parallel_size=chunks, **fields
    )
    return [Stage(config) for _ in range(chunks or 1)]


def interleave():
    models, metrics, seen = pipeline(2, timers=Timers(2, "max")), [], []

    def step(numbers, model):
        microbatch, chunk = microbatches.current(), models.index(model)
        assert parallel_state.get_virtual_pipeline_model_parallel_rank() == chunk
        assert not microbatch.remembered
        microbatch.remembered[model] = microbatch.metrics["chunk", chunk] = next(numbers)
        seen.append((microbatch.remembered[model], microbatch.first_sample))
        return model(), mean_loss

    iterators = [iter(range(4)), iter(range(4))]
    reports = run(
        models, step, data_iterator=iterators, num_microbatches=4, first_sample=100, metrics=metrics
    )
    assert reports == ([{"loss": 64.0}] * 4 if parallel_state.is_pipeline_last_stage() else [])
    assert sorted(seen) == sorted([(index, 100 + 2 * index) for index in range(4)] * 2)
    assert metrics == [{("chunk", 0): index, ("chunk", 1): index} for index in range(4)]
    assert parallel_state.get_virtual_pipeline_model_parallel_rank() == 0
    for model in models:
        assert (model.weight.grad.item(), model.synced) == (32.0, [False, False, False, True])
    timers = models[0].config.timers
    return {name for name in TIMERS if timers(name, 1 if name == "forward-backward" else 2).elapsed() > 0}


TIMERS = {"forward-backward", "forward-compute", "backward-compute", "forward-send", "backward-recv"}


def test_each_chunk_has_its_own_data_and_synchronisation():
    assert set.union(*launch(3, interleave)) == TIMERS


def count_live_tensors():
    """The most stage inputs, and the most outputs, that are alive when a forward pass ends."""
    peaks = []
    for forward_only in False, True:
        inputs, outputs, live = [], [], []
        run(pipeline(), partial(watch, inputs, outputs, live), num_microbatches=12, forward_only=forward_only)
        peaks.append([max(counts) for counts in zip(*live, strict=True)])
    return peaks


def watch(inputs, outputs, live, _, model):
    own = torch.ones(SHAPE) if model.input is None else model.input
    output = model.weight * own
    inputs.append(StorageWeakRef(own.untyped_storage()))
    outputs.append(StorageWeakRef(output.untyped_storage()))
    live.append([sum(not storage.expired() for storage in kind) for kind in (inputs, outputs)])
    return output, mean_loss


def test_1f1b_holds_at_most_pp_micro_batches_and_frees_what_it_sent():
    training, evaluation = zip(*launch(6, count_live_tensors), strict=True)
    assert [inputs for inputs, _ in training] == [6, 5, 4, 3, 2, 1]
    assert max(outputs for _, outputs in training + evaluation) <= 3
    assert max(inputs for inputs, _ in evaluation) == 1


def freeze_the_first_stage():
    [model] = pipeline(bf16=True)
    model.requires_grad_(parallel_state.is_pipeline_last_stage())
    run(model, lambda _, model: (model().bfloat16(), mean_loss), num_microbatches=2)
    return model.weight.grad


def test_a_frozen_stage_and_half_precision_activations():
    assert launch(2, freeze_the_first_stage) == [None, 2.0]


def misdeclare(fields, keywords):
    run(pipeline(**fields), **keywords[torch.distributed.get_rank()])


@pytest.mark.parametrize(
    ("fields", "keywords", "message"),
    [
        (
            {},
            [{"seq_length": 2, "micro_batch_size": 4}] * 2,
            r"returned shape \[4, 2, 8\].* give \[2, 4, 8\]",
        ),
        ({"pipeline_dtype": torch.float16}, [{}] * 2, "set pipeline_dtype=torch.float32"),
        ({}, [{}, {"num_microbatches": 4}], "pipeline ranks disagree"),
    ],
)
def test_a_wrong_declaration_is_an_error(fields, keywords, message):
    with pytest.raises(AssertionError, match=message):
        launch(2, misdeclare, fields, keywords, timeout=30)
