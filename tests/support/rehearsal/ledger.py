"""Lets ranks compare what each is about to communicate, without communicating."""

import os
from collections import Counter

import torch.distributed as dist

_NO_MORE = "nothing more"


class Ledger:
    """Every rank makes one on the same `folder`. All who use a channel must make the same entries in it."""

    def __init__(self, folder):
        self._folder = folder
        self.entries = Counter()
        """How many this rank has made, by channel."""

    def agree(self, channel, operation):
        """A symbolic link is an atomic note: the first rank to get here writes it, and the rest compare."""
        self.entries[channel] += 1
        note = os.path.join(self._folder, f"{channel}, operation {self.entries[channel]}")
        try:
            os.symlink(operation, note)
        except FileExistsError:
            if (other := os.readlink(note)) != operation:
                raise AssertionError(
                    f"Ranks disagree on {os.path.basename(note)}: {operation} here, {other} elsewhere."
                ) from None

    def close(self):
        for channel in list(self.entries):
            self.agree(channel, _NO_MORE)


def name_of(group):
    return f"group {group.group_name} {dist.get_process_group_ranks(group)}"


def describe(tensor):
    return f"{tensor.dtype} {list(tensor.shape)}"
