"""The trainer's flags, for tools that reason about a run of `--world-size` ranks without starting it."""

from collections.abc import Sequence

from megatron.core._base.options import Config
from megatron.training._checkpoint import inheritance, sources
from megatron.training._flags import validation
from megatron.training._flags.args import Args
from megatron.training._flags.tokenizer import TokenizerConfig
from megatron.training._messages import log


def read(argv: Sequence[str], prog: str, tool: type[Config]) -> Args:
    """Read and check them, with those of `tool`.

    They need name no tokenizer, data, learning rate or run length.
    """
    return checked(validation.read(argv, prog, tool=tool), tool)


def checked(args: Args, tool: type[Config]) -> Args:
    if args.use_checkpoint_args:
        if folder := sources.unverified(args):
            inheritance.adopt(args, sources.Source(folder, only_weights=True))
        else:
            log.warning("--use-checkpoint-args finds no checkpoint here, so the model is that of the flags.")
    if args.train_iters is None and args.train_samples is None:
        args.train_iters = 2**31
    if args.lr is None:
        args.lr = max(args.min_lr, args.lr_warmup_init)
    return validation.validate(args, validation.BuiltInModel, first=[tool], skip=[TokenizerConfig])
