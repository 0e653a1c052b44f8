"""On a rehearsed card, `auto` passes over what cannot be trusted, on all ranks alike."""

import logging
import os
import re
import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from planted_kernels import OTHER_MACHINE

from megatron.core._base.errors import UserError
from megatron.core._kernels._proof import cache, choice, prover
from megatron.core._kernels._proof.attention import AttentionCase
from megatron.core._kernels._proof.case import Workload
from megatron.core._kernels._proof.choice import Request, decide_for_a_run
from megatron.core._kernels._proof.experts import ExpertsCase
from megatron.core._parallel import comm
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer
from support import rehearsal
from support.trainer import MOCK, MOE, TINY

pytest.importorskip("triton")

CASE = ExpertsCase(dtype=torch.bfloat16, experts=2, hidden=16, ffn=16, topk=2, function="silu", gated=True)
OTHERS_IN_TORCH = " ".join(
    f"--{operation}-kernel torch"
    for operation in ("router", "attention", "norm", "rope", "activation", "dropout", "loss")
)
RUN = TINY, MOCK, MOE, OTHERS_IN_TORCH, "--bf16 --train-iters 2 --attention-dropout 0"


def decide(asked="auto", case=CASE, workload=Workload(8, 1)):  # noqa: B008
    """The kernel, its basis, and the reasons against those that failed their proofs."""
    choice._decided.clear()
    (decision,) = decide_for_a_run([Request(case, asked)], torch.device("cuda", dist.get_rank()), workload)
    failed = {refusal.kernel: refusal.reason for refusal in decision.refusals if refusal.failed_its_proof}
    return decision.kernel, decision.basis, failed


def forbid_children():
    subprocess.Popen = None


def impatient():
    os.environ["MEGATRON_PROOF_SECONDS"] = "40"


@pytest.mark.more
def test_wrong_crashing_and_hanging_kernels_are_passed_over():
    """The wait for the hanging one is longer than the run's own timeout."""
    flags = *RUN, "--expert-model-parallel-size 2 --distributed-timeout-minutes 0.5"
    planted = {"prepare_proofs": "proof.planted_kernels:wrong_crashing_and_hanging", "prepare": impatient}
    run = rehearsal.pretrain(*flags, ranks=2, **planted)
    assert "experts: grouped_mm;" in run.output
    assert re.search(
        "passed over triton_fused for experts: it is wrong on this machine.* off by 0.03", run.output
    )
    assert "passed over triton for experts: it crashed with Segmentation fault" in run.output
    assert "passed over triton_grouped_mm for experts: it hung" in run.output
    assert not run.launches
    named = rehearsal.pretrain(*flags, "--moe-kernel grouped_mm", ranks=2)
    assert run.column("lm loss") == named.column("lm loss") and len(run.steps) == 2


def on_two_machines():
    if dist.get_rank() >= 1:
        socket.gethostname = lambda: "other"
        os.environ[OTHER_MACHINE] = "1"
    if dist.get_rank() == 2:
        forbid_children()
    return decide(), decide()


@pytest.mark.more
def test_a_kernel_that_is_wrong_on_one_machine_is_used_on_none():
    """The machines share the cache, where the one's pass must not hide the other's failure."""
    planted = "proof.planted_kernels:wrong_on_the_other_machine"
    by_rank = rehearsal.launch(3, on_two_machines, prepare_proofs=planted)
    assert by_rank[0] == by_rank[1] == by_rank[2]
    first, second = by_rank[0]
    assert first[:2] == ("triton_grouped_mm", "proved now")
    assert second[:2] == ("triton_grouped_mm", "proved earlier")
    assert first[2]["triton_fused"].startswith("on the machine of rank 1, it is wrong")
    assert "as recorded in" in second[2]["triton_fused"]


def cold_then_warm_then_changed():
    results, start = [decide("grouped_mm")], subprocess.Popen
    forbid_children()
    results.append(decide("grouped_mm"))
    subprocess.Popen = start
    results.append(decide("grouped_mm", workload=Workload(16, 1)))
    torch.cuda.get_device_name = lambda device: "Another card"
    return [basis for _, basis, _ in [*results, decide("grouped_mm")]]


@pytest.mark.more
def test_a_verdict_holds_for_one_card_and_shape():
    (bases,) = rehearsal.launch(1, cold_then_warm_then_changed, prepare_proofs="proof.planted_kernels:wrong")
    assert bases == ["proved now", "proved earlier", "proved now", "proved now"]


def logged(function, *arguments):
    lines, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("megatron").addHandler(handler)
    return function(*arguments), lines


def without_a_cache():
    os.environ["MEGATRON_PROOF_CACHE"] = os.path.join(os.devnull, "proofs")
    return [decide("grouped_mm"), decide("grouped_mm")]


@pytest.mark.more
def test_a_cache_that_cannot_be_written_costs_one_line():
    ((results, (line,)),) = rehearsal.launch(1, logged, without_a_cache)
    assert results == [("grouped_mm", "proved now", {})] * 2
    assert "Set MEGATRON_PROOF_CACHE" in line


def decide_and_list_the_cache():
    return decide(), [name.split("-")[1] for name in os.listdir(os.environ["MEGATRON_PROOF_CACHE"])]


@pytest.mark.more
def test_a_missing_compiler_is_named_and_not_remembered():
    planted = "proof.planted_kernels:no_compiler"
    (((kernel, _, failed), kept),) = rehearsal.launch(1, decide_and_list_the_cache, prepare_proofs=planted)
    assert kernel == "grouped_mm" and kept == ["grouped_mm"]
    assert len(failed) == 3 and all("Failed to find C compiler" in reason for reason in failed.values())


def without_triton():
    for name in [name for name in sys.modules if name.startswith("megatron.core._kernels._triton")]:
        del sys.modules[name]
    sys.modules["triton"] = None


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"capability": (7, 0)}, "needs an Ampere GPU"),
        pytest.param({"prepare": without_triton}, "pip install triton", marks=pytest.mark.more),
    ],
    ids=["an old card", "no Triton"],
)
def test_a_machine_that_cannot_run_triton_says_so_once_and_trains(settings, reason):
    run = rehearsal.pretrain(TINY, MOCK, MOE, "--fp16 --train-iters 2", limits_waits=False, **settings)
    assert run.output.count(reason) == 1 and "experts: grouped_mm;" in run.output
    assert len(run.steps) == 2 and not run.launches


def test_torchs_own_grouped_gemm_is_proved_too():
    planted = "proof.planted_kernels:wrong_grouped_mm"
    ((kernel, _, failed),) = rehearsal.launch(1, decide, capability=(7, 0), prepare_proofs=planted)
    assert kernel == "torch" and "is off by" in failed["grouped_mm"]


def test_a_wrong_kernel_that_is_asked_for_by_name_stops_all_ranks():
    planted = "proof.planted_kernels:wrong"
    run = rehearsal.pretrain(*RUN, "--moe-kernel triton_fused", ranks=2, check=False, prepare_proofs=planted)
    assert run.status and not run.steps
    assert "--moe-kernel triton_fused cannot be used: it is wrong on this machine" in run.output


def with_a_broken_interpreter():
    prover.CHILD[:] = [sys.executable, "-c", "raise SystemExit('no torch here')"]
    return decide()


def test_a_child_that_does_not_start_leaves_plain_torch():
    planted = "proof.planted_kernels:wrong"
    ((kernel, _, failed),) = rehearsal.launch(1, with_a_broken_interpreter, prepare_proofs=planted)
    assert kernel == "torch" and "no torch here" in failed["grouped_mm"]


@pytest.mark.parametrize("seconds", ["0", "-1", "inf", "nan", "soon"])
def test_a_bad_time_limit_is_refused(monkeypatch, seconds):
    monkeypatch.setenv("MEGATRON_PROOF_SECONDS", seconds)
    with pytest.raises(UserError, match="give a number of seconds above 0"):
        prover.seconds_allowed()


def layer_of_a_library_user(is_moved):
    config = TransformerConfig(
        num_layers=1,
        hidden_size=16,
        num_attention_heads=2,
        ffn_hidden_size=16,
        num_moe_experts=2,
        activation_func=F.silu,
        router_kernel="torch",
        params_dtype=torch.bfloat16,
        use_cpu_initialization=is_moved,
    )
    choice.Workload = lambda: Workload(8, 1)  # The interpreter would take minutes for the usual one.
    model_parallel_cuda_manual_seed(1)
    layer = MoELayer(config).cuda() if is_moved else MoELayer(config)
    forbid_children()
    x = torch.ones(4, 1, 16, dtype=torch.bfloat16, device="cuda")
    layer(x)[0].sum().backward()
    return layer.experts.kernel.name_for(x), sum(rehearsal.kernels.launches.values())


@pytest.mark.more
@pytest.mark.parametrize("is_moved", [False, True], ids=["built on the card", "moved to it"])
def test_a_library_layer_gets_its_proof_before_forward(is_moved):
    planted = "proof.planted_kernels:wrong"
    (((kernel, launches), (line,)),) = rehearsal.launch(
        1, logged, layer_of_a_library_user, is_moved, prepare_proofs=planted
    )
    assert kernel == "triton_grouped_mm" and launches
    assert line.startswith("experts: passed over triton_fused, as it is wrong")


def test_a_layer_built_on_meta_and_given_its_weights_chooses_like_any_other():
    config = TransformerConfig(num_layers=1, hidden_size=16, num_attention_heads=2, num_moe_experts=2)
    model_parallel_cuda_manual_seed(1)
    plain, x = MoELayer(config), torch.randn(4, 1, 16)
    with torch.device("meta"):
        layer = MoELayer(config)
    layer.load_state_dict(plain.state_dict(), assign=True)
    assert layer(x)[0].equal(plain(x)[0])
    assert layer.experts.kernel.name_for(x) == "cpp"


def groups_made_and_freed():
    comm.new_groups = mock.Mock(wraps=comm.new_groups)
    backends, comm.destroy = [], lambda group: backends.append(dist.get_backend(group))
    decide("torch")
    return comm.new_groups.call_count, backends


def test_the_ranks_agree_over_nccl_and_free_that_group():
    assert rehearsal.launch(2, groups_made_and_freed) == [(1, ["nccl"])] * 2


@pytest.mark.parametrize(
    ("variable", "value"), [("CC", "no-such-compiler"), ("TRITON_INTERPRET", "yes"), ("PATH", "")]
)
def test_a_verdict_does_not_hold_with_another_toolchain(monkeypatch, tmp_path, variable, value):
    monkeypatch.setattr(cache.hardware, "card", lambda device: "a card")
    (tmp_path / "gcc").touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    before = cache.place(CASE, "triton", torch.device("cuda"), Workload())
    monkeypatch.setenv(variable, value)
    assert cache.place(CASE, "triton", torch.device("cuda"), Workload()) != before


def test_a_library_that_fails_at_import_is_passed_over(tmp_path, monkeypatch):
    (tmp_path / "flash_attn.py").write_text("raise RuntimeError('built for another torch')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(cache.hardware, "capability", lambda device: (8, 0))
    case = AttentionCase(dtype=torch.bfloat16, heads=2, groups=2, key_size=64, value_size=64)
    assert "built for another torch" in case.obstacle("flash_attn_2", torch.device("cuda"))
