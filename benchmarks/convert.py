"""Time and peak memory of `megatron convert`, on a Mixtral of 4 GB and one of 0.4 GB in bf16.

Each conversion is a process of its own, timed beside a synced copy of the same files. The interpreter's share
is what converting a model of one megabyte takes. Needs three times the larger model's size on disk.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SIZES = {"1 MB": (64, 128, 1, 1000), "0.4 GB": (512, 1792, 7, 32000), "4 GB": (1024, 3584, 21, 32000)}
"""Hidden size, expert width, layers and vocabulary."""
EXPERTS = 8


def write_model(folder: Path, size: str) -> None:
    """Write random weights, in a file for each layer."""
    import torch
    from safetensors.torch import save_file

    hidden, width, layers, vocabulary = SIZES[size]
    layer: dict[str, tuple[int, ...]] = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    layer |= {f"self_attn.{x}_proj": (hidden if x in "qo" else hidden // 4, hidden) for x in "qkvo"}
    expert = {"w1": (width, hidden), "w2": (hidden, width), "w3": (width, hidden)}
    layer |= {f"block_sparse_moe.experts.{e}.{k}": v for e in range(EXPERTS) for k, v in expert.items()}
    layer["block_sparse_moe.gate"] = (EXPERTS, hidden)
    tables = dict.fromkeys(("model.embed_tokens", "lm_head"), (vocabulary, hidden))
    files: list[Mapping[str, tuple[int, ...]]] = [tables | {"model.norm": (hidden,)}]
    files += [{f"model.layers.{i}.{name}": shape for name, shape in layer.items()} for i in range(layers)]
    values = torch.randn(vocabulary * hidden, generator=torch.Generator().manual_seed(0)).bfloat16()
    folder.mkdir()
    places: dict[str, str] = {}
    for number, shapes in enumerate(files):
        tensors = {f"{k}.weight": values[: torch.Size(v).numel()].view(v).clone() for k, v in shapes.items()}
        save_file(tensors, folder / f"model-{number}.safetensors")
        places |= dict.fromkeys(tensors, f"model-{number}.safetensors")
    config = {"model_type": "mixtral", "vocab_size": vocabulary, "max_position_embeddings": 4096}
    config |= {"hidden_size": hidden, "intermediate_size": width, "num_hidden_layers": layers}
    config |= {"num_attention_heads": 16, "num_key_value_heads": 4}
    config |= {"num_local_experts": EXPERTS, "num_experts_per_tok": 2}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def run(*words: object) -> tuple[float, float, float]:
    """Return a script's seconds, CPU seconds and peak megabytes."""
    # A child inherits its parent's peak, so this process never imports torch.
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{words} failed")
    peak_bytes = usage.ru_maxrss if sys.platform == "darwin" else usage.ru_maxrss * 1024
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak_bytes / 1e6


def copy_seconds(source: Path, target: Path) -> float:
    start = time.perf_counter()
    for path in shutil.copytree(source, target).iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
    seconds = time.perf_counter() - start
    shutil.rmtree(target)
    return seconds


def measure(size: str, folder: Path, flags: list[str]) -> None:
    run(__file__, "--write", size, "--folder", folder / "hf")
    megabytes = sum(path.stat().st_size for path in (folder / "hf").iterdir()) / 1e6
    copying = copy_seconds(folder / "hf", folder / "copy")
    for source, target, saver in ("hf", "core", "core"), ("core", "back", "hf"):
        paths = "--load-dir", folder / source, "--save-dir", folder / target
        seconds, cpu, peak = run(ROOT / "tools/checkpoint/convert.py", "--saver", saver, *paths, *flags)
        times = f"{seconds:.1f} | {cpu:.1f} | {copying:.1f}"
        print(f"| {megabytes:,.0f} | {source} to {saver} | {times} | {peak:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--folder", type=Path, help="where to put the temporary files")
    parser.add_argument("--max-shard-size", default="256")
    parser.add_argument("--verify", action="store_true", help="include the comparison of both sides")
    parser.add_argument("--write", choices=SIZES, help="only write that model to --folder")
    args = parser.parse_args()
    if args.write:
        write_model(args.folder, args.write)
        return
    print("| Model (MB) | Direction | Seconds | CPU seconds | Copy (s) | Peak memory (MB) |")
    print("|---|---|---|---|---|---|")
    flags = ["--max-shard-size", args.max_shard_size, "--verify" if args.verify else "--no-verify"]
    for size in args.sizes:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            measure(size, Path(folder), flags)


if __name__ == "__main__":
    main()
