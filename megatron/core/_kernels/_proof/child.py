"""The process in which kernels prove themselves: `python -m ...child FD`, with the request on stdin.

It answers on FD, first that it is ready and then once for each job. It ends at the first kernel that fails,
since that may have spoilt its memory or its CUDA context.
"""

import json
import math
import signal
import sys
from multiprocessing.connection import Connection

import torch

from megatron.core._base import hardware
from megatron.core._kernels._proof.cache import Verdict
from megatron.core._kernels._proof.case import Case, Workload
from megatron.core._kernels._proof.comparison import as_refusal, fault

_LONGEST_REASON = 200


def main() -> None:
    request = json.load(sys.stdin)
    answers = Connection(int(sys.argv[1]), readable=False)
    lifetime = math.ceil(2 * request["seconds"])  # The parent kills it sooner, unless the parent has gone.
    signal.alarm(lifetime)
    device, workload = torch.device(request["device"]), Workload(*request["workload"])
    hardware.use(device)
    answers.send_bytes(b"ready")
    for case, kernel in request["jobs"]:
        signal.alarm(lifetime)
        verdict = _judge(Case.from_json(case), kernel, device, workload)
        answers.send_bytes(json.dumps(verdict).encode())
        if verdict.problem:
            return


def _judge(case: Case, kernel: str, device: torch.device, workload: Workload) -> Verdict:
    try:
        problem = fault(case, kernel, device, workload)
    except torch.OutOfMemoryError:
        return Verdict("its proof does not fit the GPU's free memory", lasts=False)
    except Exception as error:  # Such as a missing compiler, which the user may yet install.
        reason = " ".join(str(error).split())[:_LONGEST_REASON]
        return Verdict(f"it failed with {type(error).__name__}: {reason}", lasts=False)
    return Verdict(as_refusal(problem), lasts=True)


if __name__ == "__main__":
    main()
