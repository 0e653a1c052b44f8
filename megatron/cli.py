"""The `megatron` command. `pretrain_gpt.py` and the scripts in `tools/` call it too."""

import importlib
import json
import os
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from megatron.core._base.errors import ConfigError, RunError, UserError

__all__ = ["main"]

_JOBS = {
    "pretrain": ("training._pretrain", "train a GPT or Mixture-of-Experts model"),
    "launch": ("_tools.launch", "pretrain on several ranks of this machine, without torchrun"),
    "preprocess": ("_tools.preprocess", "tokenize a corpus into a .bin/.idx pair"),
    "merge": ("_tools.merge", "concatenate .bin/.idx pairs"),
    "train-tokenizer": ("_tools.train_tokenizer", "train a SentencePiece tokenizer"),
    "plan": ("_tools.plan", "work out whether a run fits, and which layouts would"),
    "verify-layout": ("_tools.verify_layout", "prove that a parallel layout trains the same model"),
    "gpu-check": ("_tools.gpu_check", "train on this GPU, then check and time every kernel"),
    "convert": ("_tools.convert", "convert weights to and from Hugging Face, and from Megatron-LM"),
    "describe": ("_tools.describe", "print what a checkpoint holds and check its sums"),
    "average": ("_tools.average", "average the weights of several checkpoints"),
    "evaluate": ("_tools.evaluate", "measure a checkpoint's loss on whole data sets, or run benchmarks"),
    "experts": ("_tools.experts", "show what a checkpoint's routers have learned"),
    "report": ("_tools.report", "draw runs as one HTML page"),
    "generate": ("_tools.generate", "sample text from a checkpoint"),
}
_USAGE = "usage: megatron JOB [flags]   (megatron JOB --help lists a job's flags)\n\n" + "\n".join(
    f"  {name:<17}{purpose}" for name, (_, purpose) in _JOBS.items()
)
_SECONDS_FOR_FIRST_RANK_TO_REPORT = 10


def main(argv: Sequence[str] | None = None) -> None:
    """Run the job that `argv` names, by default from the process's arguments."""
    if argv is None:
        argv = sys.argv[1:]
    job, *flags = argv or ["--help"]
    if job in ("-h", "--help"):
        print(_USAGE)
        return
    if job not in _JOBS:
        sys.exit(f"error: there is no job named {job!r}.\n{_USAGE}")
    module, _ = _JOBS[job]
    try:
        importlib.import_module(f"megatron.{module}").main(flags)
    except ConfigError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            # Every rank finds the same problems. torchrun ends the rest once the first has printed them.
            time.sleep(_SECONDS_FOR_FIRST_RANK_TO_REPORT)
        _tell_torchrun(str(error))
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except (UserError, RunError, OSError) as error:
        where = f" on rank {os.environ.get('RANK')}" if os.environ.get("WORLD_SIZE", "1") != "1" else ""
        _tell_torchrun(str(error))
        sys.exit(f"error{where}: {error}")
    except Exception:
        _tell_torchrun(traceback.format_exc())
        raise
    except KeyboardInterrupt:
        sys.exit(130)


def _tell_torchrun(cause: str) -> None:
    """Write the file that torchrun's closing summary quotes. Half a file would end its restarts."""
    if name := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        details = {"py_callstack": cause, "timestamp": str(int(time.time()))}
        with suppress(OSError):  # A full disk must not hide the error itself.
            draft = Path(f"{name}.draft")
            draft.write_text(json.dumps({"message": {"message": cause, "extraInfo": details}}))
            draft.replace(name)


if __name__ == "__main__":
    main()
