"""The real command lines of `compat/launches.json` in the folder of outside text."""

import json

from support.reference import outside_text

VOCABULARIES = {
    "mixtral-8x7b": 32000,
    "llama3-8b-fp8-mock": 128256,
    "mixtral-8x7b-2024": 32000,
    "sinkhorn-grouped-gemm-2024": 50257,
    "gpt-345m-fp16-2024": 50257,
    "sinkhorn-tp2-cp2-pp2-ep2": 50257,
    "deepseek-v2-lite": 102400,
    "qwen3-30b-a3b": 151936,
    "deepseek-v3-fp8": 129280,
    "llm-jp-8x1.8b": 99574,
    "swiss-ai-llama3-8b": 131072,
    "flame-moe-290m": 50277,
}


def launch_named(name):
    return next(
        one
        for one in json.loads(outside_text("compat/launches.json").read_text())["launches"]
        if one["id"] == name
    )


def plan_flags(name):
    one = launch_named(name)
    return [*one["argv"], "--world-size", str(one["world_size"]), "--vocab-size", str(VOCABULARIES[name])]


def without(argv, *flags):
    """`argv` less these flags and their values."""
    kept, dropping = [], False
    for word in argv:
        dropping = word in flags if word.startswith("--") else dropping
        if not dropping:
            kept.append(word)
    return kept
