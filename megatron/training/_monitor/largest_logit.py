"""The whole model's largest attention logit in the last step, for the log."""

from collections.abc import Sequence
from typing import Any

import torch

from megatron.core._base import hardware
from megatron.core._parallel import comm
from megatron.core.transformer._qk_clip import largest_logits_in
from megatron.core.transformer._settings.attention import watches_logits
from megatron.core.utils import get_model_config
from megatron.training._monitor.totals import Totals


def as_totals(model: Sequence[Any]) -> Totals:
    """Give it on all ranks, if a flag asks. It stays on the device."""
    if not watches_logits(get_model_config(model[0])):
        return {}
    zero = torch.zeros(1, dtype=torch.float64, device=hardware.accelerator())
    largest = torch.cat([zero, *(logits.of_last_step for logits in largest_logits_in(model))]).amax(0, True)
    comm.all_reduce(largest, model[0].pg_collection.pp, "max")
    return {("max_attention_logit", 0): torch.cat([largest, torch.ones_like(largest)])}
