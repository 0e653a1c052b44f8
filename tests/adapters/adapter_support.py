"""The stand-ins are only ever imported in a forked rank, so no other test can find them installed."""

import sys
from pathlib import Path

from megatron.core._kernels import _adapters

LIBRARIES = "grouped_gemm", "apex", "amp_C", "fused_layer_norm_cuda", "transformer_engine", "fla", "deep_ep"


def install(runs_on="cpu"):
    sys.path.insert(0, str(Path(__file__).with_name("stand_ins")))
    _adapters.DEVICE_TYPE = runs_on


def uninstall():
    """As on a machine without the libraries, even if this one has the real ones."""
    sys.modules.update(dict.fromkeys(LIBRARIES))
