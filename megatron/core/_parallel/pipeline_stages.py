"""How many layers each pipeline stage holds. Stage j runs on pipeline rank j % PP, as its chunk j // PP."""

import re
from typing import Any

from megatron.core._base.divisors import divisor_list

MAX_LAYOUT_LENGTH = 100_000
_LAYOUT_FLAG = "--pipeline-model-parallel-layout"
_NAMES = {"embedding": "E", "decoder": "t", "loss": "L", "mtp": "m"}


def layers_per_stage(config: Any) -> list[int]:
    """Raises ValueError, with a message for the user, if the layers cannot be placed as `config` asks."""
    layers, ranks = config.num_layers, config.pipeline_model_parallel_size
    chunks = config.virtual_pipeline_model_parallel_size or 1
    first, last = config.num_layers_in_first_pipeline_stage, config.num_layers_in_last_pipeline_stage
    embedding, loss = (
        config.account_for_embedding_in_pipeline_split,
        config.account_for_loss_in_pipeline_split,
    )
    uneven = first is not None or last is not None
    if (config.pipeline_model_parallel_layout is not None) + uneven + (embedding or loss) > 1:
        raise ValueError(
            f"{_LAYOUT_FLAG}, --decoder-first/last-pipeline-num-layers and --account-for-*-in-pipeline-split "
            "are three ways to place layers; use one."
        )
    if config.pipeline_model_parallel_layout is not None:
        depths = config.mtp_num_layers or 0
        return _from_layout(config.pipeline_model_parallel_layout, layers, depths, ranks * chunks, ranks)
    if uneven:
        return _with_uneven_ends(layers, ranks, chunks, first, last)
    stages, units = ranks * chunks, layers + embedding + loss
    if units % stages:
        counted = f" (with the embedding and loss counted, {units})" if units != layers else ""
        virtual = f" x {chunks} virtual stages" if chunks > 1 else ""
        sizes = divisor_list(units)
        raise ValueError(
            f"--num-layers {layers}{counted} cannot be split over --pipeline-model-parallel-size "
            f"{ranks}{virtual}; stage counts that work: {sizes}. Or place the layers with {_LAYOUT_FLAG}."
        )
    return [units // stages - embedding * (j == 0) - loss * (j == stages - 1) for j in range(stages)]


def layout_stages(layout: str | list[list[str]]) -> list[str]:
    """One string of letters per stage: "Et|(tt|)*2L" gives Et, tt, tt, L."""
    if not isinstance(layout, str):
        return ["".join(_NAMES.get(name, "?") for name in stage) for stage in layout]
    text = re.sub(r"[,\s'\"\\]", "", layout)
    for _ in range(text.count("*") + text.count("(")):
        text = re.sub(r"(?:\(([EtmL|]*)\)(?:\*(\d{1,6}))?|([EtmL|])\*(\d{1,6}))", _repeat, text, count=1)
        if len(text) > MAX_LAYOUT_LENGTH:
            raise ValueError(f"{_LAYOUT_FLAG} expands to over {MAX_LAYOUT_LENGTH} entries; check its counts.")
    return text.split("|")


def _repeat(match: re.Match[str]) -> str:
    return (match[1] or match[3] or "") * min(int(match[2] or match[4] or 1), MAX_LAYOUT_LENGTH + 1)


def _from_layout(
    layout: str | list[list[str]], layers: int, depths: int, wanted: int, ranks: int
) -> list[int]:
    stages = layout_stages(layout)
    given = f"{_LAYOUT_FLAG} {layout}"
    if not (re.fullmatch("Et*m*L", "".join(stages)) and stages[0][:1] == "E" and stages[-1][-1:] == "L"):
        raise ValueError(
            f"{given} must begin with E, end with L and have layers (t) between, as in Et|(tt|)*2tL."
        )
    if "m" in "".join(stages[:-1]) or stages[-1].count("m") not in (0, depths):
        raise ValueError(
            f"{given} must have one m for each of --mtp-num-layers {depths}, on the last stage, before L."
        )
    counts = [stage.count("t") for stage in stages]
    if sum(counts) != layers:
        raise ValueError(
            f"{given} has {sum(counts)} layers, but --num-layers is {layers}; change one of them."
        )
    if len(stages) != wanted:
        raise ValueError(
            f"{given} has {len(stages)} stages; give a multiple of --pipeline-model-parallel-size {ranks}, "
            "and no other virtual-stage flag."
        )
    return counts


def _with_uneven_ends(layers: int, ranks: int, chunks: int, first: int | None, last: int | None) -> list[int]:
    ends = {end: count for end, count in (("first", first), ("last", last)) if count is not None}
    given = " and ".join(f"--decoder-{end}-pipeline-num-layers {count}" for end, count in ends.items())
    rest, middle = layers - sum(ends.values()), ranks - len(ends)
    if rest < 0 or middle < 0 or (rest % middle if middle else rest):
        raise ValueError(
            f"{given} leaves {rest} of --num-layers {layers} for the other {middle} ranks of "
            f"--pipeline-model-parallel-size {ranks}; choose counts that leave them equal shares."
        )
    by_rank = [first, *[rest // max(middle, 1)] * middle, last]
    counts = [count for count in by_rank if count is not None]
    if any(count % chunks for count in counts):
        raise ValueError(
            f"{given} gives the ranks {counts} layers; each must divide into {chunks} virtual stages."
        )
    return [count // chunks for count in counts] * chunks
