"""`--profile`: a trace of a few steps, with the phases named."""

from pathlib import Path

import torch
from torch._C._profiler import _ExperimentalConfig

from megatron.core._base.phases import Recorder
from megatron.training._flags.args import Args
from megatron.training._messages import only_a_warning
from megatron.training.utils import print_rank_0


class Profiler:
    def __init__(self, args: Args, recorder: Recorder) -> None:
        self._args, self._recorder = args, recorder
        self._trace: torch.profiler.profile | None = None
        first = max(args.profile_step_start, args.iteration)
        last = min(args.profile_step_end, args.train_iters)
        self.steps = range(first + 1, last + 1) if args.profile else range(0)
        self._ranks = [
            rank for rank in args.profile_ranks or range(args.world_size) if rank < args.world_size
        ]
        if args.profile and not (self.steps and self._ranks):
            print_rank_0(
                "note:       --profile will trace nothing, as this run has none of its steps or ranks; set "
                "--profile-step-start, --profile-step-end and --profile-ranks"
            )

    def between_steps(self) -> None:
        if self._args.iteration + 1 not in self.steps:
            self.close()
        elif self._trace is None and self._args.rank in self._ranks:
            is_paired = self._args.overlap_moe_expert_parallel_comm  # Backward then has its own thread.
            options = _ExperimentalConfig(profile_all_threads=True) if is_paired else None
            self._trace = torch.profiler.profile(acc_events=True, experimental_config=options)
            self._trace.start()
            self._recorder.annotates = True

    def close(self) -> None:
        args, trace = self._args, self._trace
        if trace is None:
            return
        self._trace = None
        self._recorder.annotates = False
        trace.stop()
        path = Path(args.tensorboard_dir or args.save or ".", f"rank{args.rank}.pt.trace.json")
        with only_a_warning(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            trace.export_chrome_trace(str(path))
            print(f"profile: wrote {path}; open it in Perfetto or chrome://tracing", flush=True)
