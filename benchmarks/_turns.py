"""Processes that take training steps in turns, timed by one clock. Each sleeps while another has the turn."""

import os
import resource
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

_READY = "ready for a step"


def wait_for_turn() -> bool:
    """In a contender: say that the last step is over, and sleep. False means that no more are wanted."""
    print(_READY, flush=True)
    return bool(sys.stdin.readline())


class Contender:
    """A fresh interpreter that calls `wait_for_turn` between its steps."""

    def __init__(self, words: Sequence[object], environment: Mapping[str, str]) -> None:
        self._command = [sys.executable, *map(str, words)]
        self._process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            cwd=Path(__file__).resolve().parents[1],
            env=os.environ | dict(environment),
        )
        self.output = ""

    def wait(self, limit: float) -> None:
        """Wait until it asks for its next turn. Raise TimeoutError after `limit` seconds."""
        pipe = self._process.stdout
        deadline = time.monotonic() + limit
        start = len(self.output)
        assert pipe is not None
        while _READY not in self.output[start:]:
            if not select.select([pipe], [], [], max(deadline - time.monotonic(), 0))[0]:
                raise TimeoutError
            if not (text := pipe.read(1 << 16)):
                sys.exit(f"{' '.join(self._command)} failed:\n{self.output}")
            self.output += text.decode(errors="replace")

    def step(self, limit: float) -> float:
        """Let it take one step, and return the seconds. Raise TimeoutError after `limit` of them."""
        assert self._process.stdin is not None
        start = time.perf_counter()
        self._process.stdin.write(b"\n")
        self.wait(limit)
        return time.perf_counter() - start

    def stop(self) -> resource.struct_rusage:
        """End the process, and return what it has used."""
        os.kill(self._process.pid, signal.SIGKILL)
        _, status, usage = os.wait4(self._process.pid, 0)
        self._process.returncode = os.waitstatus_to_exitcode(status)
        return usage

    def __enter__(self) -> "Contender":
        return self

    def __exit__(self, *_: object) -> None:
        if self._process.returncode is None:
            self.stop()
