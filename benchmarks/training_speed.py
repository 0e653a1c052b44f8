"""Whole training steps of `pretrain_gpt.py` against Hugging Face's models, on uniformly random tokens.

The contenders take turns, each in a fresh process, so that drift in the machine's speed reaches all alike.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks import _runs

PEER_SCRIPT = Path(__file__).with_name("peer_hf.py")
_TUNED_MALLOC = f"mmap_max=0 trim_threshold={2**34} top_pad={2**26} hugetlb=1"
PEERS = {
    "peer": {},
    "peer, tuned malloc": {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{s}" for s in _TUNED_MALLOC.split())},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=_runs.models(), help="default: the Mixtrals")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--stock-only", action="store_true", help="leave out the peer with tuned malloc")
    args = parser.parse_args()
    models = _runs.models()
    peers = ["peer"] if args.stock_only else list(PEERS)
    for name in args.models or _runs.mixtrals():
        tokens = models[name]["batch_size"] * models[name]["seq_length"]
        speeds, memory, gemm = defaultdict(list), defaultdict(list), []
        with tempfile.TemporaryDirectory() as folder:
            flags = _runs.flags_on_random_tokens(models[name], Path(folder))
            for _ in range(args.rounds):
                for peer in peers:
                    run = _runs.python(PEER_SCRIPT, "--model", name, environment=PEERS[peer])
                    result = json.loads(run.output.splitlines()[-1])
                    speeds[peer].append(result["tokens_per_s"])
                    memory[peer].append(result["peak_rss_mb"])
                    gemm.append(result["gemm_gflops"])
                ours = _runs.pretrain(flags)
                speeds["ours"].append(tokens / ours.median_step)
                memory["ours"].append(ours.peak_megabytes)
        share = median(speeds["ours"]) * result["model_flops_per_token"] / median(gemm) / 1e9
        print(
            f"{name}: {median(speeds['ours']):.0f} tokens/s, {median(memory['ours']):.0f} MB, "
            f"{share:.2f} of a GEMM rate of {median(gemm):.0f} GFLOP/s"
        )
        for peer in peers:
            ratios = [ours / theirs for ours, theirs in zip(speeds["ours"], speeds[peer], strict=True)]
            print(
                f"  against {peer} ({median(speeds[peer]):.0f} tokens/s, {median(memory[peer]):.0f} MB): "
                f"speed {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}), "
                f"memory {median(memory['ours']) / median(memory[peer]):.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
