"""The line at the start of a run that says what `megatron convert --saver hf` will make of it."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron.core._base.errors import UserError
from megatron.core._parallel import comm
from megatron.core.dist_checkpointing._format import read_json
from megatron.core.dist_checkpointing._ranks import reason
from megatron.core.models._families import choice, own
from megatron.core.models._families.flags import config_of, naming_code
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer._features import has_capacity
from megatron.training._checkpoint import saved_flags
from megatron.training._checkpoint.own_parts import OwnParts
from megatron.training._flags import validation
from megatron.training._flags.args import Args
from megatron.training.global_vars import get_tokenizer


def describe(args: Args, model: Sequence[Any]) -> str:
    """Call it once the checkpoint is loaded, which may name the model's family. It is a collective."""
    flags = validation.values(args)
    parts = OwnParts.of_model(model, flags)
    if comm.rank(comm.world()) != 0:
        return ""
    if code := [*parts.code, *naming_code(flags)]:
        text = f"none, as the model has code of your own ({', '.join(code)})"
    elif not any(isinstance(module, GPTModel) for module in model[0].modules()):
        text = "none, as the model is no GPTModel"
    else:
        text = _of_flags(args, {**flags, **parts.settings})
    return f"{'export:':<12}{text}"


def _of_flags(args: Args, flags: dict[str, Any]) -> str:
    original = getattr(args, "_recorded", {}).get("hugging_face", {}).get("config.json")
    try:
        config = config_of({**flags, **saved_flags.DROPLESS})
        export = choice.choose(config, original, lambda: _tokenizer_class(args))
    except UserError as error:
        return f"none. {error}"
    except Exception as error:  # No run should end for the sake of this line.
        return f"unknown ({reason(error)})"
    text = f"as {export.kind} ({export.family.architecture})"
    if export.kind == own.KIND:
        text = "with a modelling file, for trust_remote_code, as no published family fits"
    if flags["mtp_num_layers"] and not export.ours.mtp_num_layers:
        text += ", without its multi-token prediction"
    if args.num_moe_experts and has_capacity(args):
        text += "; only with --dropless, since this run drops tokens"
    return text


def _tokenizer_class(args: Args) -> str | None:
    """Judge by the files that a checkpoint will hold, as the converter does."""
    if args.tokenizer_type != "HuggingFaceTokenizer":
        return None if args.tokenizer_type == "NullTokenizer" else args.tokenizer_type
    with tempfile.TemporaryDirectory() as folder:
        get_tokenizer().save(Path(folder))
        saved = read_json(Path(folder, "tokenizer", "tokenizer_config.json"))
    return saved.get("tokenizer_class", args.tokenizer_type)
