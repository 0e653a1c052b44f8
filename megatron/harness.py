"""Importing this registers our checkpoints with lm-evaluation-harness, as the model "megatron-moe"."""

from megatron.core._base.errors import require

require("lm_eval", needed_for="megatron.harness", install="pip install lm-eval")

from megatron._tools.evaluate.harness import MegatronMoE  # noqa: E402

__all__ = ["MegatronMoE"]
