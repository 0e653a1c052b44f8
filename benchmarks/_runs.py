"""What the benchmarks of whole training runs share: models, data and a timed `pretrain_gpt.py`."""

import json
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

ROOT = Path(__file__).resolve().parents[1]
WARM_UP_STEPS = 3
MOST_SECONDS = 3600


def models() -> dict[str, Any]:
    """Read the benchmark's models. Each is described twice: as a Hugging Face config and as our flags."""
    return json.loads(Path(__file__).with_name("models.json").read_text())


def mixtrals() -> dict[str, Any]:
    """Give the three small Mixtrals. Every other model states its `model_type`."""
    return {name: model for name, model in models().items() if "model_type" not in model}


def flags_on_random_tokens(model: Mapping[str, Any], folder: Path) -> list[str]:
    """Give the model's flags with uniformly random tokens, as the peer has, in place of the mock data."""
    vocabulary = model["hf_config"]["vocab_size"]
    prefix = folder / "random"
    builder = IndexedDatasetBuilder(f"{prefix}.bin", np.int32)
    random = np.random.default_rng(0)
    for _ in range(256):
        builder.add_document(random.integers(vocabulary, size=8192), [8192])
    builder.finalize(f"{prefix}.idx")
    flags = [word for word in " ".join(model["megatron_flags"]).split() if word != "--mock-data"]
    return [*flags, "--data-path", str(prefix), "--split", "1,0,0"]


@dataclass(frozen=True)
class Measured:
    output: str
    peak_megabytes: float
    """Resident memory of the largest process."""

    @property
    def step_seconds(self) -> list[float]:
        """Read the steps after the warm-up from the log."""
        found = re.findall(r"elapsed time per iteration \(ms\): ([\d.]+)", self.output)
        return [float(text) / 1000 for text in found[WARM_UP_STEPS:]]

    @property
    def median_step(self) -> float:
        return statistics.median(self.step_seconds)


def python(*words: object, environment: Mapping[str, str] | None = None) -> Measured:
    """Run a script in a fresh interpreter."""
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, *map(str, words)]
        variables = os.environ | dict(environment or {})
        process = subprocess.Popen(command, stdout=output, stderr=output, env=variables)
        limit = threading.Timer(MOST_SECONDS, process.kill)
        limit.start()
        _, status, usage = os.wait4(process.pid, 0)
        limit.cancel()
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        text = output.read()
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{text}")
    return Measured(text, peak_megabytes(usage))


def peak_megabytes(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def pretrain(flags: Sequence[object], ranks: int = 1, threads: int | None = None) -> Measured:
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", ranks] if ranks > 1 else []
    environment = {"OMP_NUM_THREADS": str(threads)} if threads else {}
    return python(*launcher, ROOT / "pretrain_gpt.py", *flags, environment=environment)
