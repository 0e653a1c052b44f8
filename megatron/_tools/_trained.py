"""A checkpoint as a tokenizer and a whole model in one process, for the tools that need no model flags."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing
from megatron.core._base import hardware
from megatron.core._base.errors import UserError
from megatron.core._base.options import Config, defaults, options, tool_option
from megatron.core._base.roles import OF_THE_MODEL, OF_THE_RUN
from megatron.core.dist_checkpointing import _checksums
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt._builder import build_model
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.tokenizers import MegatronTokenizer
from megatron.training._checkpoint import saved_flags, store, vocabulary
from megatron.training._checkpoint.own_parts import OwnParts
from megatron.training._flags.tokenizer import TokenizerConfig
from megatron.training.tokenizer import build_tokenizer


@dataclass
class TrainedConfig(Config):
    """The checkpoint."""

    load: str | None = tool_option(None, "A run's --save folder, or one iter_* folder in it.", required=True)
    ckpt_step: int | None = tool_option(None, "Load this iteration instead of the latest.", min=0)
    moe_router_class: str | None = tool_option(None, "As in training, if the model has a router of your own.")
    spec: list[str] | None = tool_option(None, "As in training, if the model has layers of your own.")
    trust_remote_code: bool = tool_option(False, "Let a tokenizer that is Python code run.")


@dataclass(frozen=True)
class Trained:
    """A verified checkpoint. Its weights are not read until `load_model`."""

    folder: Path
    state: dict[str, Any]
    """Its common state."""
    saved: dict[str, Any]
    """Its flags, as the model was built."""
    tokenizer: MegatronTokenizer
    config: GPTConfig
    """The whole model in fp32. It drops no tokens, as a capacity is meant for a training batch."""

    @property
    def iteration(self) -> int:
        return int(self.state["iteration"])

    def load_model(self) -> GPTModel:
        """Give the model on the accelerator, in evaluation mode. Its logits have no padding columns."""
        model = build_model(self.config).to(hardware.accelerator()).eval()
        require_same_code(OwnParts.of_model([model], self.saved), self.state, self.folder)
        weights = list(model.sharded_state_dict().values())
        dist_checkpointing.load({"model": vocabulary.with_any_rows(weights)}, self.folder)
        return model


def require_same_code(ours: OwnParts, state: dict[str, Any], folder: Path) -> None:
    if (theirs := OwnParts.in_checkpoint(state)) is None:
        return
    if differing := [*theirs.code_that_is_not_in(ours), *ours.code_that_is_not_in(theirs), *theirs.hooks]:
        raise UserError(
            f"The model in {folder} and the one that these flags build differ in "
            f"{', '.join(differing)}. Run it with the code that trained it."
        )


def locate(load: str, step: int | None, flag: str = "--load", only_flags: bool = False) -> Path:
    """Find the checkpoint's own folder and verify it; with `only_flags`, all but its tensors."""
    if folder := store.find(Path(load), step, only_flags, falls_back=False):
        return folder
    way_out = "give a run's --save folder"
    if Path(load, "config.json").is_file():
        way_out = "a Hugging Face model needs `megatron convert --loader hf` first"
    raise UserError(f"{flag} {load} holds no checkpoint; {way_out}.")


def find(flags: Namespace, flag: str = "--load", one_of_several: bool = False) -> Trained:
    """Open the checkpoint that the fields of `TrainedConfig` name. Errors call `flags.load` `flag`.

    If it is `one_of_several`, the flags may name code that only the others were trained with.
    """
    folder = locate(flags.load, flags.ckpt_step, flag)
    state = dist_checkpointing.load_common_state_dict(folder)
    saved = saved_flags.of_model(state, folder)
    tokenizer_flags = saved_flags.tokenizer_flags(state, folder)
    tokenizer = build_tokenizer(TokenizerConfig(**tokenizer_flags, trust_remote_code=flags.trust_remote_code))
    config = _model_config(saved, flags, tokenizer.vocab_size, one_of_several)
    return Trained(folder, state, saved, tokenizer, config)


def _model_config(
    saved: dict[str, Any], flags: Namespace, vocab_size: int, one_of_several: bool
) -> GPTConfig:
    model = {name: saved[name] for name in defaults(OF_THE_RUN, GPTConfig)}
    for field, declared in options(GPTConfig):
        if declared.names_code and (saved[field.name] or not one_of_several):
            model[field.name] = getattr(flags, field.name)
    if changes := saved_flags.differences({**saved, **model}, saved, OF_THE_MODEL):
        way_out = "Give the checkpoint's values if you trust that code; a checkpoint never causes an import."
        raise UserError(
            "\n  ".join([f"The model differs from that in {flags.load}:", *changes.values(), way_out])
        )
    model |= saved_flags.DROPLESS
    config = GPTConfig.from_flags(model | {"make_vocab_size_divisible_by": 1}, vocab_size)
    config.perform_initialization = False
    return config


def checked_output(output: str, is_ours: Callable[[Path], bool]) -> Path:
    """Resolve a tool's `--output`. It may replace a .json file or an earlier result, and nothing else."""
    path = Path(output).resolve()
    if folder := next((folder for folder in path.parents if _is_checkpoint(folder)), None):
        raise UserError(f"--output {output} is inside the checkpoint {folder}; give a file outside it.")
    if path.exists() and not path.is_file():
        raise UserError(f"--output {output} is not a file; give one, such as results.json.")
    if path.exists() and path.stat().st_size and path.suffix != ".json" and not is_ours(path):
        raise UserError(f"--output {output} exists and holds something else; give a .json file.")
    return path


def _is_checkpoint(folder: Path) -> bool:
    return (folder / _checksums.FILE).is_file() and any(folder.glob("*.distcp"))
