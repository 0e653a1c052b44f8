"""Validation over whole sets, and over several sets that are reported apart."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from megatron.core._base.errors import UserError
from megatron.core.datasets.gpt_dataset import GPTDataset
from megatron.training._data import streams
from megatron.training._flags.args import Args


@dataclass(frozen=True)
class Filled:
    """A dataset, followed by samples that count for nothing, so that all ranks run out together."""

    dataset: Any
    multiple: int

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.multiple) * self.multiple

    def __getitem__(self, number: int) -> dict[str, Any]:
        is_real = number < len(self.dataset)
        sample = self.dataset[number if is_real else 0]
        if not isinstance(sample, Mapping) or "loss_mask" not in sample:
            raise UserError(
                "--full-validation needs samples with a loss_mask, to leave out those that it adds."
            )
        loss_mask = torch.as_tensor(sample["loss_mask"])
        everywhere = torch.ones_like(loss_mask, dtype=torch.bool)
        if is_real:
            return {"padding_mask": ~everywhere, **sample}
        nothing = {"padding_mask": everywhere, "loss_mask": torch.zeros_like(loss_mask)}
        return {**sample, **nothing}


def require_whole(dataset: Any) -> None:
    for member in streams.members(dataset):
        if isinstance(member, GPTDataset) and not member.is_whole:
            raise UserError(
                "--full-validation would miss tokens of this validation set. Build it with "
                "GPTDatasetConfig(full_validation=args.full_validation)."
            )


def labels(args: Args, count: int) -> list[str]:
    """Give what follows "validation" in the name of each set's loss."""
    names = args.validation_set_names or list(map(str, range(count)))
    if len(names) != count:
        raise UserError(
            f"--validation-set-names has {len(names)} names for {count} validation sets; give one for each."
        )
    return [f"-{name}" for name in names]
