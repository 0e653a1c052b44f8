"""How many layers each pipeline stage holds. Stage j runs on pipeline rank j % PP, as its chunk j // PP."""

import re
from typing import Protocol

from megatron.core._base.divisors import divisor_list

MAX_LAYOUT_LENGTH = 100_000
_LAYOUT_FLAG = "--pipeline-model-parallel-layout"
_NAMES = {"embedding": "E", "decoder": "t", "loss": "L", "mtp": "m"}
_REPETITION = re.compile(
    r"\((?P<group>[EtmL|]*)\)(?:\*(?P<group_times>\d{1,6}))?"  # (tt|) or (tt|)*2
    r"|(?P<letter>[EtmL|])\*(?P<letter_times>\d{1,6})"  # t*3
)


class Placement(Protocol):
    """The fields of `TransformerConfig` that place its layers."""

    num_layers: int
    mtp_num_layers: int | None
    pipeline_model_parallel_size: int
    virtual_pipeline_model_parallel_size: int | None
    pipeline_model_parallel_layout: str | None
    num_layers_in_first_pipeline_stage: int | None
    num_layers_in_last_pipeline_stage: int | None
    account_for_embedding_in_pipeline_split: bool
    account_for_loss_in_pipeline_split: bool


def layers_per_stage(config: Placement) -> list[int]:
    """Count each stage's layers. A ValueError tells the user if they cannot be placed as `config` asks."""
    layers = config.num_layers
    ranks = config.pipeline_model_parallel_size
    chunks = config.virtual_pipeline_model_parallel_size or 1
    layout = config.pipeline_model_parallel_layout
    first = config.num_layers_in_first_pipeline_stage
    last = config.num_layers_in_last_pipeline_stage
    embedding = config.account_for_embedding_in_pipeline_split
    loss = config.account_for_loss_in_pipeline_split
    uneven = first is not None or last is not None
    ways_in_use = [layout is not None, uneven, embedding or loss]
    if sum(ways_in_use) > 1:
        raise ValueError(
            f"{_LAYOUT_FLAG}, --decoder-first/last-pipeline-num-layers and --account-for-*-in-pipeline-split "
            "are three ways to place layers; use one."
        )
    if layout is not None:
        return _from_layout(
            layout, layers, depths=config.mtp_num_layers or 0, wanted=ranks * chunks, ranks=ranks
        )
    if uneven:
        return _with_uneven_ends(layers, ranks, chunks, first, last)
    return _evenly(layers, ranks, chunks, embedding, loss)


def _evenly(layers: int, ranks: int, chunks: int, embedding: bool, loss: bool) -> list[int]:
    """Give all stages equal shares. The `embedding` and the `loss` may each take the place of a layer."""
    stages = ranks * chunks
    units = layers + int(embedding) + int(loss)
    if units % stages:
        counted = f" (with the embedding and loss counted, {units})" if units != layers else ""
        virtual = f" x {chunks} virtual stages" if chunks > 1 else ""
        sizes = divisor_list(units)
        raise ValueError(
            f"--num-layers {layers}{counted} cannot be split over --pipeline-model-parallel-size "
            f"{ranks}{virtual}; stage counts that work: {sizes}. Or place the layers with {_LAYOUT_FLAG}."
        )
    counts = [units // stages] * stages
    if embedding:
        counts[0] -= 1
    if loss:
        counts[-1] -= 1
    return counts


def layout_stages(layout: str | list[list[str]]) -> list[str]:
    """List one string of letters per stage: "Et|(tt|)*2L" gives Et, tt, tt, L."""
    if not isinstance(layout, str):
        return ["".join(_NAMES.get(name, "?") for name in stage) for stage in layout]
    text = re.sub(r"[,\s'\"\\]", "", layout)
    for _ in range(text.count("*") + text.count("(")):
        text = _REPETITION.sub(_repeat, text, count=1)
        if len(text) > MAX_LAYOUT_LENGTH:
            raise ValueError(f"{_LAYOUT_FLAG} expands to over {MAX_LAYOUT_LENGTH} entries; check its counts.")
    return text.split("|")


def _repeat(match: re.Match[str]) -> str:
    text = match["group"] or match["letter"] or ""
    times = int(match["group_times"] or match["letter_times"] or 1)
    return text * min(times, MAX_LAYOUT_LENGTH + 1)


def _from_layout(
    layout: str | list[list[str]], layers: int, depths: int, wanted: int, ranks: int
) -> list[int]:
    stages = layout_stages(layout)
    given = f"{_LAYOUT_FLAG} {layout}"
    is_in_order = re.fullmatch("Et*m*L", "".join(stages))
    if not (is_in_order and stages[0].startswith("E") and stages[-1].endswith("L")):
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
    rest = layers - sum(ends.values())
    middle = ranks - len(ends)
    share = rest // max(middle, 1)
    if rest < 0 or middle < 0 or share * middle != rest:
        raise ValueError(
            f"{given} leaves {rest} of --num-layers {layers} for the other {middle} ranks of "
            f"--pipeline-model-parallel-size {ranks}; choose counts that leave them equal shares."
        )
    counts = [share] * middle
    if first is not None:
        counts.insert(0, first)
    if last is not None:
        counts.append(last)
    if any(count % chunks for count in counts):
        raise ValueError(
            f"{given} gives the ranks {counts} layers; each must divide into {chunks} virtual stages."
        )
    return [count // chunks for count in counts] * chunks
