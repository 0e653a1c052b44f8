"""`megatron merge`: the .bin/.idx pairs of a folder, joined in the order of their names."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from megatron._tools._corpus import prepare_output
from megatron.core._base.errors import UserError
from megatron.core._base.options import Config, tool_option
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from megatron.training._flags.command_line import build, parse


@dataclass
class MergeConfig(Config):
    """Files."""

    input: str = tool_option(None, "The folder that holds the pairs.", required=True)
    output_prefix: str = tool_option(None, "Writes PREFIX.bin and PREFIX.idx.", required=True)
    overwrite: bool = tool_option(False, "Replace files of other content at --output-prefix.")
    multimodal: bool = tool_option(False, "Token files hold text only.", unsupported=True)


def main(argv: Sequence[str]) -> None:
    args = parse(argv, [MergeConfig], "megatron merge", "Concatenate the .bin/.idx pairs of a folder.")
    config = build(MergeConfig, args)
    folder = Path(config.input)
    files = [path for suffix in ("bin", "idx") for path in folder.glob(f"[!.]*.{suffix}") if path.is_file()]
    prefixes = sorted({str(path.with_suffix("")) for path in files})
    if not prefixes:
        raise UserError(f"--input {folder} is not a folder with .bin/.idx pairs in it.")
    if Path(config.output_prefix).resolve() in [Path(prefix).resolve() for prefix in prefixes]:
        raise UserError(
            f"--output-prefix {config.output_prefix} is one of the pairs in --input {folder}. Write to "
            "another folder, or remove that pair if an earlier merge made it."
        )
    # Opening every pair finds a damaged one before any copying.
    dtypes = [IndexedDataset(prefix).dtype for prefix in prefixes]
    prepare_output(config.output_prefix)
    with IndexedDatasetBuilder(f"{config.output_prefix}.bin", dtypes[0]) as builder:
        for prefix in tqdm(prefixes, unit="pair", leave=False, disable=None):
            builder.add_index(prefix)
        builder.finalize(f"{config.output_prefix}.idx", overwrite=config.overwrite)
    print(f"Merged {len(prefixes):,} pairs. Train with --data-path {shlex.quote(config.output_prefix)}")
