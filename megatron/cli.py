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

from megatron._tools._jobs import JOBS, example, usage
from megatron.core._base.drafts import replacing
from megatron.core._base.errors import ConfigError, RunError, UserError

__all__ = ["main"]

_HELP = {"-h", "--help"}
_SECONDS_FOR_FIRST_RANK_TO_REPORT = 10


def main(argv: Sequence[str] | None = None) -> None:
    """Run the job that `argv` names, by default from the process's arguments."""
    if argv is None:
        argv = sys.argv[1:]
    job, *flags = argv or ["--help"]
    if job in _HELP:
        print(example("pretrain"), usage(), sep="\n")
        return
    if job not in JOBS:
        sys.exit(f"error: there is no job named {job!r}.\n{usage()}")
    if _HELP.intersection(flags):
        print(example(job))
    try:
        importlib.import_module(f"megatron.{JOBS[job].module}").main(flags)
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
        with suppress(OSError), replacing(Path(name)) as file:  # A full disk must not hide the error itself.
            file.write(json.dumps({"message": {"message": cause, "extraInfo": details}}).encode())


if __name__ == "__main__":
    main()
