"""`--metrics-file`: one line of JSON for each step."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from megatron.core._base.drafts import replacing
from megatron.core._base.errors import UserError
from megatron.training._messages import only_a_warning

NAME = "metrics.jsonl"
_START = b'{"iteration": '
_BYTES_TO_RECOGNISE = 1 << 20


class MetricsFile:
    """Writes the lines that follow the checkpoint at `iteration`.

    Damaged lines are dropped, as are those of a run that went on past it. A file of which nothing would
    remain belongs to another run, and is kept under a number. A failed write is only a warning.
    """

    def __init__(self, path: Path, iteration: int) -> None:
        self._path = path.resolve()
        self._last = (-1, 0)
        """The iteration of the last line, and the byte at which that starts."""
        self._file: BinaryIO | None = None
        self.went_back = False
        with self._tolerant():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch()
            if self._path.stat().st_size:
                self._keep_up_to(iteration)
            self._file = self._path.open("r+b")

    def _keep_up_to(self, iteration: int) -> None:
        with self._path.open("rb") as old, replacing(self._path) as new:
            for line in old:
                if (step := _iteration_of(line)) is None:
                    continue
                if step > iteration or not iteration:
                    self.went_back = True
                else:
                    self._last = step, new.tell()
                    new.write(line)
            if not new.tell():
                numbers = range(1, len(list(self._path.parent.iterdir())) + 1)
                copies = (Path(f"{self._path}.{number}") for number in numbers)
                self._path.rename(next(copy for copy in copies if not copy.exists()))

    def write(self, iteration: int, fields: Mapping[str, Any]) -> None:
        """Start the line of `iteration`, or add to it if it is the last. Findings accumulate."""
        if (file := self._file) is None:
            return
        with self._tolerant():
            record: dict[str, Any] = {"iteration": iteration, "findings": []}
            if self._last[0] == iteration:
                file.seek(self._last[1])
                record = json.loads(file.readline())
                file.truncate(file.seek(self._last[1]))
            else:
                self._last = iteration, file.seek(0, 2)
            record |= {**fields, "findings": [*record.get("findings", ()), *fields.get("findings", ())]}
            try:
                text = json.dumps(record, default=str, allow_nan=False)
            except ValueError:
                text = json.dumps(_strict(record), default=str)
            file.write(f"{text}\n".encode())
            file.flush()

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with self._tolerant():
                file.close()

    @contextmanager
    def _tolerant(self) -> Iterator[None]:
        """Give up the file after a failed write."""
        with only_a_warning(self._path):
            try:
                yield
            except OSError:
                self._file = None
                raise


def _iteration_of(line: bytes) -> int | None:
    """Return None for a line that is not one of ours, whole."""
    try:
        record = json.loads(line)
    except ValueError:
        return None
    is_ours = line.endswith(b"\n") and isinstance(record, dict) and "findings" in record
    return record.get("iteration") if is_ours and isinstance(record.get("iteration"), int) else None


def is_foreign(path: Path) -> bool:
    """Say whether a file has content that no run wrote."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_BYTES_TO_RECOGNISE)
    return bool(start) and not (_START in start and b'"findings": [' in start)


def _strict(value: Any) -> Any:
    """Put None for NaN and infinity, which JSON lacks. Our lists hold neither."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def locate(run: Path) -> Path:
    """Find the metrics file of `run`, which is that file or a `--save` folder."""
    path = run / NAME if run.is_dir() else run
    if not path.is_file():
        raise UserError(f"There is no {path}; give a run's --save folder or its --metrics-file.")
    return path


def read(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each step with its line number. The last line may be unfinished."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                record = json.loads(line)
            except ValueError:
                record = None
            if isinstance(record, dict) and isinstance(record.get("iteration"), int):
                yield number, record
            elif line.strip() and line.endswith(b"\n"):
                raise not_metrics(path, number)


def not_metrics(path: Path, number: int) -> UserError:
    return UserError(f"Line {number} of {path} is not a step's metrics; give a run's --metrics-file.")
