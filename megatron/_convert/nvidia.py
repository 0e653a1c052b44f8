"""The weights in a checkpoint of NVIDIA's Megatron-LM, in its `torch_dist` or its `torch` format."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron._convert import tokenizer, torch_files
from megatron._convert.model import (
    EMBEDDING,
    OUTPUT,
    Entry,
    Model,
    Part,
    require_same_tensors,
)
from megatron._convert.torch_files import Stored
from megatron.core._base.errors import UserError
from megatron.core._base.options import options
from megatron.core.dist_checkpointing import _checksums
from megatron.core.dist_checkpointing._format import COMMON_FILE, MARKER_FILE, read_json
from megatron.core.models._families.flags import config_of
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.transformer._layer_pattern import parse_layer_freq
from megatron.core.transformer._megatron_names import our_name
from megatron.training._checkpoint import store
from megatron.training._flags.tokenizer import NEEDED_FLAGS
from megatron.training._messages import log

_REFUSED = """
    apply_residual_connection_post_layernorm qk_l2_norm openai_gelu no_rope_freq softmax_scale use_mup
    experimental_attention_variant moe_apply_probs_on_input mtp_use_repeated_layer
    moe_mlp_glu_interleave_size moe_shared_expert_glu_interleave_size hybrid_override_pattern
    moe_router_topk_limited_devices hybrid_layer_pattern heterogeneous_layers_config_encoded_json
    """.split()  # noqa: SIM905
"""Settings that change what the weights compute, and that are not imported."""

_RENAMED = {
    r"^language_model\.(encoder|transformer)\.": "decoder.",
    r"^language_model\.": "",
    r"^word_embeddings_for_head\.": "output_layer.",
    r"\.(input|final)_norm\.": r".\1_layernorm.",
    r"\.post_attention_(layer)?norm\.": ".pre_mlp_layernorm.",
    r"\.(self_)?attention\.query_key_value\.": ".self_attention.linear_qkv.",
    r"\.(self_)?attention\.dense\.": ".self_attention.linear_proj.",
    r"\.dense_h_to_4h\.": ".linear_fc1.",
    r"\.dense_4h_to_h\.": ".linear_fc2.",
    r"\.experts\.experts\.": ".experts.",
}
"""Names that only their files have, most of them the legacy model's."""
_NOT_WEIGHTS = re.compile(r"(chained_\d+\.)?optimizer\..*|.*(_extra_state\d*|\.inv_freq|tokens_per_expert)")
_RANK_FILE = "model_optim_rng.pt"
_RankWeights = tuple[int, int, dict[str, Stored]]
"""A tensor-parallel rank, an expert-parallel rank, and what that rank holds of one virtual stage."""


def find(root: Path, iteration: int | None) -> Path | None:
    """Find the folder of NVIDIA's checkpoint that `root` is or names. None means that it is not theirs."""
    folders, faults = store.candidates(root, iteration)
    if faults or not folders or (folders == [root] and iteration is not None):
        return None
    folder = folders[0]
    if any(folder.glob("mp_rank_*")):
        return folder
    is_ours = (folder / COMMON_FILE).exists() or (folder / _checksums.FILE).exists()
    is_sharded = (folder / MARKER_FILE).is_file() or any(folder.glob("*.distcp"))
    return folder if is_sharded and not is_ours else None


def load(folder: Path, vocabulary: tokenizer.Tokenizer | None, positions: str | None) -> Model:
    """Open their checkpoint.

    It keeps only the path of the tokenizer, `vocabulary`, and an old one does not record `positions`.
    """
    paths = sorted(folder.glob("mp_rank_*"))
    store = None if paths else _store(folder)
    if store is None:
        state = torch_files.load(paths[0] / _RANK_FILE)
    elif (folder / "common.pt").exists():
        state = torch_files.load(folder / "common.pt")
    else:
        state = (store.object("common_state/shard_0_1") or [None])[0]
    saved = _saved_args(state, folder)
    config = _config({"position_embedding_type": positions or "learned_absolute"} | saved, folder)
    entries: dict[Part, Entry] = {}
    model = Model(config, 1, lambda part: entries[part].read(), vocabulary or _tokenizer(saved))
    entries |= _from_store(store) if store else _from_ranks(folder, saved, model)
    if not config.untie_embeddings_and_output_weights:
        entries.pop(Part(OUTPUT), None)  # The last pipeline stage's copy.
    rows = entries[Part(EMBEDDING)].shape[0] if Part(EMBEDDING) in entries else 1
    model = Model(config, rows, model.read, model.tokenizer, seq_length=saved.get("seq_length"))
    require_same_tensors(folder, model.shapes, {part: entry.shape for part, entry in entries.items()})
    return model.with_absent_offsets(())


def _store(folder: Path) -> torch_files.Store:
    if not (folder / MARKER_FILE).exists():
        raise UserError(
            f"{folder} has no {MARKER_FILE}, which Megatron-LM writes last: the save or the copy did not "
            "finish. Copy it again, or choose another iteration with --ckpt-step."
        )
    if (kind := read_json(folder / MARKER_FILE).get("sharded_backend")) != "torch_dist":
        raise UserError(f"{folder} is in the format {kind}. Have Megatron-LM save it as torch_dist or torch.")
    return torch_files.Store(folder)


def _saved_args(state: Any, folder: Path) -> dict[str, Any]:
    if not isinstance(state, dict) or not isinstance(state.get("args"), torch_files.Record):
        raise UserError(
            f"{folder} records no `args`, so its model is unknown. Save it with Megatron's trainer."
        )
    if (version := state.get("checkpoint_version", 3)) < 2:
        raise UserError(
            f"{folder} has checkpoint_version {version}. Have Megatron-LM load and save it again."
        )
    return {name: value for name, value in vars(state["args"]).items() if value is not None}


def _config(saved: dict[str, Any], folder: Path) -> GPTConfig:
    """Make our config from their `args`.

    Their namespace names a value after its flag or after its field, depending on the version.
    """
    flags: dict[str, Any] = {}
    for field, declared in options(GPTConfig):
        spellings = [flag[2:].replace("-", "_") for flag in declared.flags if field.default is not True]
        if names := [n for n in (*spellings, field.name) if n in saved]:
            flags[field.name] = saved[names[0]]
    if flags.get("multi_latent_attention"):  # Megatron's always rounds, whatever the flag says.
        flags.pop("yarn_correction_range_round_to_int", None)
    if (spec := saved.get("spec", ["local"])) != ["local"]:
        log.warning(
            f"{folder} was trained with --spec {spec}. It is converted as if those were the usual layers."
        )
    try:
        if refused := list(_unsupported(saved)):
            raise UserError(f"these are not supported: {', '.join(refused)}.")
        for pattern in "moe_layer_freq", "window_attn_skip_freq":
            if isinstance(flags.get(pattern), str):
                flags[pattern] = parse_layer_freq(flags[pattern])
        return config_of(flags)
    except ValueError as error:
        raise UserError(f"Cannot convert {folder} because of its settings: {error}") from None


def _unsupported(saved: dict[str, Any]) -> Iterator[str]:
    yield from (f"{name} = {saved[name]!r}" for name in _REFUSED if saved.get(name))
    if saved.get("glu_linear_offset") and saved.get("swiglu") and saved.get("bias_swiglu_fusion", True):
        yield "glu_linear_offset with bias_swiglu_fusion, whose kernels leave the offset out"


def _tokenizer(saved: dict[str, Any]) -> tokenizer.Tokenizer:
    kind = saved.get("tokenizer_type")
    if kind == "NullTokenizer":
        return tokenizer.Tokenizer(size=saved.get("vocab_size"))
    paths = {name: saved.get(name) for name in NEEDED_FLAGS.get(str(kind), ())}
    if paths and all(isinstance(path, str) and Path(path).exists() for path in paths.values()):
        return tokenizer.checked(str(kind), paths)
    log.info(
        f"The files of the checkpoint's {kind or 'tokenizer'} are not here, so the result has no tokenizer. "
        "To add one, give --tokenizer-model, or --vocab-file and --merge-file."
    )
    return tokenizer.Tokenizer()


def _our_name(name: str) -> str:
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return our_name(name)


def _from_store(store: torch_files.Store) -> dict[Part, Entry]:
    """List the tensors of a `torch_dist` checkpoint.

    Layers that are all alike are stacked on a leading axis, and experts on the next.
    """
    entries = {}
    for key, shape in store.shapes.items():
        if _NOT_WEIGHTS.fullmatch(key):
            continue
        by_layer = bool(re.match(r"decoder\.layers\.\D", key))
        by_expert = ".experts.experts." in key
        leading = by_layer + by_expert
        for index in itertools.product(*map(range, shape[:leading])):
            name = key.replace("layers.", f"layers.{index[0]}.", 1) if by_layer else key
            part = Part(_our_name(name), index[-1] if by_expert else None)
            entries[part] = Entry(shape[leading:], partial(store.read, key, index))
    return entries


def _from_ranks(folder: Path, saved: dict[str, Any], model: Model) -> dict[Part, Entry]:
    """List the tensors of a `torch` checkpoint.

    Each file numbers its layers and experts from 0, and has its tensor-parallel slice of each.
    """
    tp, pp, ep = (saved.get(f"{axis}_model_parallel_size", 1) for axis in ("tensor", "pipeline", "expert"))
    etp = saved.get("expert_tensor_parallel_size", tp)
    experts = (model.config.num_moe_experts or 0) // ep
    slices: dict[Part, dict[int, Stored]] = defaultdict(dict)
    token_width = model.config.moe_latent_size or model.config.hidden_size
    first_layer = 0
    for ranks in _stages(folder, pp, ep):
        layers = 0
        for tp_rank, ep_rank, weights in ranks:
            for name, stored in weights.items():
                if layer := re.fullmatch(r"decoder\.layers\.(\d+)(\..+)", name):
                    name = f"decoder.layers.{first_layer + int(layer[1])}{layer[2]}"
                    layers = max(layers, int(layer[1]) + 1)
                for (key, expert), piece in _by_expert(name, stored, experts, token_width):
                    part = Part(key, None if expert is None else ep_rank * experts + expert)
                    slices[part].setdefault(tp_rank if expert is None else tp_rank % etp, piece)
        first_layer += layers
    if absent := [rank for rank in range(tp) if rank not in slices.get(Part(EMBEDDING), range(tp))]:
        raise UserError(
            f"{folder} lacks the mp_rank_{absent[0]:02d}* folder that holds a part of the embedding."
        )
    return {
        part: _joined(part, [by_rank[r] for r in sorted(by_rank)], model) for part, by_rank in slices.items()
    }


def _stages(folder: Path, pp: int, ep: int) -> list[list[_RankWeights]]:
    """Read the virtual stages, in the order of their layers."""
    pattern = r"mp_rank_(?P<tp>\d+)"
    if pp > 1:
        pattern += r"_(?P<pp>\d+)"
    if ep > 1:
        pattern += r"_(?P<ep>\d+)"
    stages: dict[tuple[int, int], list[_RankWeights]] = defaultdict(list)
    for path in sorted(folder.glob("mp_rank_*")):
        if not (match := re.fullmatch(pattern, path.name)):
            raise UserError(f"{path} does not belong to a run with {pp} pipeline and {ep} expert ranks.")
        tp_rank, pp_rank, ep_rank = (int(match.groupdict().get(axis, 0)) for axis in ("tp", "pp", "ep"))
        for key, weights in torch_files.load(path / _RANK_FILE).items():
            if chunk := re.fullmatch(r"model(\d*)", str(key)):
                stages[int(chunk[1] or 0), pp_rank].append((tp_rank, ep_rank, dict(_flattened(weights))))
    return [stages[place] for place in sorted(stages)]


def _flattened(node: Any, name: str = "") -> Iterator[tuple[str, Stored]]:
    if isinstance(node, dict):
        for key, child in node.items():
            yield from _flattened(child, f"{name}.{key}" if name else str(key))
    elif isinstance(node, Stored) and not _NOT_WEIGHTS.fullmatch(name):
        yield _our_name(name), node


def _by_expert(name: str, stored: Stored, experts: int, hidden: int) -> Iterator[tuple[Part, Stored]]:
    """Split up SequentialMLP, TEGroupedMLP and GroupedMLP, whose [h, E x width] is really [E, h, width]."""
    if match := re.fullmatch(r"(.+\.experts\.)local_experts\.(\d+)\.(.+)", name):
        yield Part(match[1] + match[3], int(match[2])), stored
    elif match := re.fullmatch(r"(.+\.experts\.linear_fc[12]\.(?:weight|bias))(\d+)", name):
        yield Part(match[1], int(match[2])), stored
    elif (match := re.fullmatch(r"(.+\.experts\.)weight([12])", name)) and experts:
        shape = (experts, hidden, -1) if match[2] == "1" else (experts, -1, hidden)
        for expert, matrix in enumerate(stored.layout.view(shape).mT):
            yield Part(f"{match[1]}linear_fc{match[2]}.weight", expert), stored.view(matrix)
    else:
        yield Part(name), stored


def _joined(part: Part, slices: list[Stored], model: Model) -> Entry:
    """Join the slices along the dimension in which they are short. Each has its gate over its up rows."""
    shape = tuple(slices[0].layout.shape)
    short = [dim for dim, (a, b) in enumerate(zip(shape, model.shapes.get(part, ()), strict=False)) if a != b]
    if len(slices) == 1 or not (short or part.key in (EMBEDDING, OUTPUT)):
        return Entry(shape, slices[0].read)
    if any(other.layout.shape != shape for other in slices):
        raise UserError(f"The slices of {part} in {slices[0].path.parents[1]} differ in shape.")
    dim = short[0] if short else 0
    halves = 2 if model.config.gated_linear_unit and ".linear_fc1." in part.key else 1

    def read() -> Tensor:
        pieces = [stored.read().chunk(halves) for stored in slices]
        return torch.cat([piece[half] for half in range(halves) for piece in pieces], dim)

    return Entry((*shape[:dim], shape[dim] * len(slices), *shape[dim + 1 :]), read)
