"""Whether each operation's back ends are right and stay within their buffers, by the trials of the proof."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from megatron._tools.gpu_check.runner import Record, Setup
from megatron.core._base.options import options
from megatron.core._base.wording import dtype_name
from megatron.core._kernels._proof.case import Case, Trial, Workload
from megatron.core._kernels._proof.comparison import fault_in
from megatron.core._kernels._proof.experts import ExpertsCase
from megatron.core._kernels._proof.replay import GRAPH, ReplayCase
from megatron.core._kernels.dispatch import ExpertRanks
from megatron.core.transformer import TransformerConfig, _kernel_cases

EXPERTS = ExpertsCase.operation
_EXPERT_COUNT = 5
_RAGGED_WIDTHS, _TOY_WIDTHS, _WIDE_WIDTHS = (528, 400), (16, 16), (4112, 2064)
"""Hidden and ffn sizes that end inside a tile."""
_WORKLOAD, _TOY_WORKLOAD = Workload(520, 2), Workload(4, 2)


def _configs(setup: Setup) -> list[TransformerConfig]:
    """Return configs that between them use every operation, in both 16-bit dtypes."""
    hidden, ffn = _TOY_WIDTHS if setup.toy else _RAGGED_WIDTHS
    shared: dict[str, Any] = {
        "num_layers": 1,
        "hidden_size": hidden,
        "num_attention_heads": 4,
        "num_query_groups": 2,
        "kv_channels": 16 if setup.toy else 128,
        "num_moe_experts": _EXPERT_COUNT,
        "moe_ffn_hidden_size": ffn,
        "moe_shared_expert_intermediate_size": ffn,
        "hidden_dropout": 0.1,
        "attention_dropout": 0.0,
    }
    like_qwen = TransformerConfig(
        bf16=True,
        params_dtype=torch.bfloat16,
        normalization="RMSNorm",
        qk_layernorm=True,
        activation_func=F.silu,
        gated_linear_unit=True,
        add_bias_linear=False,
        moe_aux_loss_coeff=0.01,
        **shared,
    )
    like_gpt = TransformerConfig(
        fp16=True, params_dtype=torch.float16, moe_router_load_balancing_type="sinkhorn", **shared
    )
    return [like_qwen, like_gpt]


def cases(setup: Setup, operation: str | None = None) -> list[Case]:
    vocabulary = 64 if setup.toy else 9088
    requests = []
    for config in _configs(setup):
        requests += _kernel_cases.of_model(config, vocabulary)
        ranks = ExpertRanks((config.num_moe_experts or 0) // _EXPERT_COUNT, owners=_EXPERT_COUNT, sharers=2)
        requests.append(_kernel_cases.dispatch(config, ranks, ranks_per_node=1))  # One rank's side.
    return [request.case for request in requests if operation in (None, request.case.operation)]


def back_ends(setup: Setup) -> list[tuple[str, str]]:
    """List each operation with every back end that its flag can name."""
    choices = {declared.flags[0]: declared.choices for _, declared in options(TransformerConfig)}
    pairs = []
    for case in cases(setup):
        names = setup.backends if case.operation == EXPERTS else choices[case.flag]
        pairs += [(case.operation, name) for name in names or () if name != "auto"]
    return list(dict.fromkeys(pairs))


def _suitable(setup: Setup, operation: str, backend: str) -> list[Case]:
    return [case for case in cases(setup, operation) if case.obstacle(backend, setup.device) is None]


def _workload(setup: Setup) -> Workload:
    return _TOY_WORKLOAD if setup.toy else _WORKLOAD


def _verdict(case: Case, trial: Trial, backend: str) -> Record:
    problem = fault_in(trial, backend, case.dtype)
    return {"case": f"{dtype_name(case.dtype)}, {trial.name}", "ok": problem is None, "problem": problem}


def trials(setup: Setup, operation: str, backend: str) -> Iterator[Record]:
    suitable = _suitable(setup, operation, backend)
    if not suitable:
        yield {"unsuitable": cases(setup, operation)[0].obstacle(backend, setup.device)}
    for case in suitable:
        for trial in case.trials(setup.device, _workload(setup)):
            yield _verdict(case, trial, backend)


def replay(setup: Setup, operation: str, backend: str) -> Iterator[Record]:
    """Replay a back end in a CUDA graph.

    A kernel that makes the host wait cannot be captured. That is no fault, as training needs no graph.
    """
    if setup.device.type != "cuda":
        yield {"skipped": "it needs a GPU"}
        return
    case = ReplayCase.of(_suitable(setup, operation, backend)[0], backend)
    try:
        for trial in case.trials(setup.device, _workload(setup)):
            yield _verdict(case, trial, GRAPH)
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        yield {"skipped": "it makes the host wait"}


def large(setup: Setup, operation: str, backend: str) -> Iterator[Record]:
    """Try the experts on over 2^31 elements. Theirs is the one buffer whose offsets can need 64 bits."""
    hidden, ffn = _TOY_WIDTHS if setup.toy else _WIDE_WIDTHS
    small = _suitable(setup, operation, backend)[0]
    assert isinstance(small, ExpertsCase)
    case = replace(small, hidden=hidden, ffn=ffn)
    tokens = 20 if setup.toy else 2**31 // (hidden * case.topk) + 1000
    balanced = next(case.trials(setup.device, Workload(tokens)))
    yield _verdict(case, balanced, backend) | {"rows": tokens * case.topk}


def memcheck(setup: Setup, operation: str, backend: str) -> Iterator[Record]:
    """Run the trials under NVIDIA's sanitizer, which needs every tensor in an allocation of its own."""
    places = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
    tool = None if setup.toy else shutil.which("compute-sanitizer", path=places)
    if tool is None and not setup.toy:
        yield {"skipped": "compute-sanitizer is not installed"}
        return
    # Libraries probe the driver with calls that are meant to fail.
    sanitizer = [tool, "--error-exitcode", "1", "--report-api-errors", "no"] if tool else []
    done = subprocess.run(  # The runner limits its time.
        [*sanitizer, sys.executable, "-m", __name__, setup.device.type, operation, backend],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    record: Record = {"ok": done.returncode == 0, "sanitizer": tool or "none"}
    if done.returncode:
        record |= {"problem": "see the JSON file", "traceback": (done.stdout + done.stderr)[-4000:]}
    yield record


def _under_the_sanitizer(device: str, operation: str, backend: str) -> None:
    setup = Setup(torch.device(device), [], "", toy=device == "cpu")
    for trial in _suitable(setup, operation, backend)[0].trials(setup.device, _workload(setup)):
        trial.run(backend)
    torch.get_device_module(setup.device).synchronize()


if __name__ == "__main__":
    _under_the_sanitizer(*sys.argv[1:])
