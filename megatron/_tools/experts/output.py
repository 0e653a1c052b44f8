"""Where a study is written: to --output, and beside the run's checkpoints, but never into one."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from megatron._report import study
from megatron._report.study import Study
from megatron._tools import _trained
from megatron.core._base.drafts import replacing
from megatron.core._base.errors import UserError
from megatron.training._checkpoint import store


@contextmanager
def destinations(output: str | None, load: str, checkpoint: Path) -> Iterator[Callable[[Study], list[str]]]:
    """Give the function that writes, and says where. A bad `output` is refused before the work begins."""
    run = Path(os.path.abspath(checkpoint)).parent
    is_in_a_run = checkpoint != Path(load) or (run / store.TRACKER).is_file()
    with ExitStack() as stack:
        file = None
        if output:
            path = _trained.checked_output(output, study.is_study)
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(replacing(path))
            except OSError as error:
                raise UserError(f"Cannot write --output {output} ({error.strerror}); give another.") from None

        def write(found: Study) -> list[str]:
            written = []
            if file:
                found.write(file)
                written.append(f"Wrote {output}.")
            problem = _keep_in(run, found) if is_in_a_run else f"{checkpoint} is in no run's folder"
            if not problem:
                shown = Path(load) if checkpoint != Path(load) else run
                return [*written, f"Wrote {shown / study.NAME}; `megatron report {shown}` draws it."]
            if output:
                return [*written, f"note: {problem}; `megatron report {output}` draws that file."]
            return [f"warning: {problem}, so nothing was written; give --output FILE."]

        yield write


def _keep_in(run: Path, found: Study) -> str | None:
    """Return what prevented it, if anything did."""
    path = run / study.NAME
    try:
        if path.exists() and not study.is_study(path):
            return f"{path} is another program's file"
        with replacing(path) as file:
            found.write(file)
    except OSError as error:
        return f"{path} cannot be written ({error.strerror})"
    return None
