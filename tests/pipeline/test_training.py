"""Real ranks against one process that backpropagates the objective as written down, in float64."""

from functools import partial

import pytest
import torch
from pipeline_runs import (
    LENGTH,
    ROWS,
    Case,
    assert_close,
    forward_step,
    make_batch,
    make_chunks,
    make_config,
    one_process,
    own_microbatches,
    run_schedule,
)

from megatron.core import parallel_state
from megatron.core._base.sharding import placed_tensors
from megatron.core._parallel import comm
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.module import Float16Module
from support.ranks import launch

LOSSES = "pair", "token mean", "per token"


def check_case(case):
    grads, sums, metrics = one_process(case)
    parallel_state.initialize_model_parallel(case.tp, case.pp, case.vpp, context_parallel_size=case.cp)
    config = make_config(
        case,
        tensor_model_parallel_size=case.tp,
        sequence_parallel=case.tp > 1,
        pipeline_model_parallel_size=case.pp,
        virtual_pipeline_model_parallel_size=case.vpp,
        context_parallel_size=case.cp,
        finalize_model_grads_func=finalize_model_grads,
        grad_scale_func=lambda loss: loss * torch.tensor([case.grad_scale]),
        **case.placement,
    )
    models = make_chunks(case, config)
    overlap = DistributedDataParallelConfig(overlap_grad_reduce=case.overlap, bucket_size=2000)
    chunks = [DistributedDataParallel(config, overlap, model) for model in models]
    groups, own = chunks[0].pg_collection, own_microbatches(case)

    reported = []
    trained = run_schedule(case, chunks, metrics=reported)
    evaluated = run_schedule(case, chunks, forward_only=True)
    for reports in trained, evaluated:
        found = [comm.all_reduce(report["sum"].clone(), groups.cp).item() for report in reports]
        assert found == pytest.approx([sums[i] for i in own] if models[-1].post_process else [], rel=1e-9)
        assert all(report.get("returned") == report.get("copies") for report in reports)
    by_stage = comm.all_gather_objects(reported, groups.pp)
    for index, *shares in zip(own, *by_stage, strict=True):
        assert_close({key: value for share in shares for key, value in share.items()}, metrics[index])
    for placed in (placed for model in models for placed in placed_tensors(model)):
        compare_gradient(case, placed, grads)
    parallel_state.destroy_model_parallel()
    return grads


def compare_gradient(case, placed, grads):
    expected = grads[placed.sharding.copy_of or placed.key] * case.grad_scale
    found = placed.tensor.main_grad
    for dim in range(found.ndim):
        if found.shape[dim] != expected.shape[dim]:
            expected = expected.chunk(case.tp, dim)[parallel_state.get_tensor_model_parallel_rank()]
    assert_close(found, expected, msg=lambda text: f"{placed.key} in {case}: {text}")


def check_cases(cases):
    return [check_case(case) for case in cases]


def test_two_stages_give_the_gradients_of_one_process():
    """With two ranks, activations and gradients of different chunks travel between the same pair."""
    cases = [
        Case(pp=2, tied=True, grad_scale=1024.0),
        Case(pp=2, vpp=2),
        Case(pp=2, vpp=2, microbatches=3, tied=True, overlap=True, loss="per token", grad_scale=8.0),
        Case(pp=2, vpp=2, microbatches=1, loss="pair"),
        Case(pp=2, microbatches=2, placement={"num_layers_in_first_pipeline_stage": 1}),
        Case(pp=2, vpp=3, microbatches=3, placement={"pipeline_model_parallel_layout": "E|t||tt|t|L"}),
        Case(pp=2, vpp=2, microbatches=5, placement={"variable_seq_lengths": True}),
        Case(
            pp=2,
            vpp=2,
            microbatches=2,
            placement={
                "recompute_granularity": "full",
                "recompute_method": "uniform",
                "recompute_num_layers": 1,
            },
        ),
    ]
    launch(2, check_cases, cases)


def test_one_rank_accumulates_each_kind_of_loss():
    launch(1, check_cases, [Case(loss=loss, grad_scale=3.0) for loss in LOSSES])


def test_a_masked_context_parallel_shard_changes_nothing():
    launch(2, check_cases, [Case(2, cp=2, loss=loss, mask="empty shard") for loss in LOSSES])


def test_a_fully_masked_batch_gives_zero_gradients():
    no_router_losses = {"moe_aux_loss_coeff": 0.0, "moe_z_loss_coeff": None}
    cases = [Case(1, cp=2, loss=loss, mask="nothing", model=no_router_losses) for loss in LOSSES]
    assert not any(grad.any() for grads in launch(2, check_cases, cases)[0] for grad in grads.values())


def test_the_router_losses_keep_their_strength():
    """With no other loss, on stages that never see the loss function too."""
    cases = [
        Case(microbatches, lm_weight=0.0, loss=loss, grad_scale=4.0, **layout)
        for loss, microbatches, layout in [
            ("pair", 1, {"pp": 2}),
            ("token mean", 4, {"pp": 2}),
            ("per token", 4, {"pp": 2}),
            ("token mean", 1, {"cp": 2}),
            ("per token", 4, {}),
        ]
    ]
    for grads in launch(2, check_cases, cases)[0]:
        routers = [grad for key, grad in grads.items() if "router" in key]
        assert len(routers) == 4 and all(grad.abs().max() > 1e-4 for grad in routers)


@pytest.mark.more
def test_pipelines_combine_with_the_other_axes():
    cases = [
        Case(5, pp=4, tied=True),
        Case(3, pp=4, vpp=2, placement={"pipeline_model_parallel_layout": "E|t|t|||t|t|L"}),
        Case(2, pp=4, placement={"variable_seq_lengths": True}),
        Case(6, pp=2, vpp=2, tied=True, overlap=True),
        Case(2, pp=2, cp=2, loss="per token"),
        Case(2, pp=2, tp=2),
    ]
    launch(4, check_cases, cases)


def reduced_precision_losses(fields, pp):
    case = Case(2)
    config = make_config(case, pipeline_model_parallel_size=pp, **fields)
    [model] = make_chunks(case, config)
    reports = get_forward_backward_func()(
        forward_step_func=partial(forward_step, case),
        data_iterator=(make_batch(case, index) for index in range(2)),
        model=Float16Module(config, model) if config.bf16 else model,
        num_microbatches=2,
        seq_length=LENGTH,
        micro_batch_size=ROWS,
    )
    return [report["sum"].item() for report in reports]


def check_reduced_precision():
    for fields in [
        {"params_dtype": torch.bfloat16, "bf16": True},
        {"params_dtype": torch.bfloat16, "bf16": True, "fp32_residual_connection": True},
        {"params_dtype": torch.float32, "enable_autocast": True, "autocast_dtype": torch.bfloat16},
    ]:
        expected = reduced_precision_losses(fields, 1)
        parallel_state.initialize_model_parallel(1, 2)
        found = reduced_precision_losses(fields, 2)
        assert found == (expected if parallel_state.is_pipeline_last_stage() else [])
        parallel_state.destroy_model_parallel()


def test_activations_travel_in_the_dtype_of_the_residual_stream():
    launch(2, check_reduced_precision)
