"""The jobs of the `megatron` command, and the examples with which their `--help` starts."""

import textwrap
from typing import NamedTuple


class Job(NamedTuple):
    module: str
    """Under `megatron`. It has a `main(argv)`."""
    purpose: str
    example: str
    """What follows `megatron JOB`. Each line of it is a line of the command."""


_MODEL = """--num-layers 2 --hidden-size 64 --num-attention-heads 4 --num-experts 8
    --seq-length 64 --max-position-embeddings 64 --micro-batch-size 8"""
_RUN = f"""{_MODEL} --moe-aux-loss-coeff 0.01
    --mock-data --tokenizer-type NullTokenizer --vocab-size 256 --lr 3e-3 --train-iters 100 --save run"""

JOBS = {
    "pretrain": Job("training._pretrain", "train a GPT or Mixture-of-Experts model", _RUN),
    "launch": Job(
        "_tools.launch",
        "pretrain on several ranks of this machine, without torchrun",
        f"2 --expert-model-parallel-size 2\n{_RUN}",
    ),
    "preprocess": Job(
        "_tools.preprocess",
        "tokenize a corpus into a .bin/.idx pair",
        """--input corpus.jsonl --output-prefix corpus --append-eod
        --tokenizer-type SentencePieceTokenizer --tokenizer-model tokenizer.model""",
    ),
    "merge": Job("_tools.merge", "concatenate .bin/.idx pairs", "--input shards --output-prefix corpus"),
    "train-tokenizer": Job(
        "_tools.train_tokenizer",
        "train a SentencePiece tokenizer",
        "--input corpus.jsonl --output-prefix tokenizer --vocab-size 8192",
    ),
    "plan": Job(
        "_tools.plan",
        "work out whether a run fits, and which layouts would",
        """--world-size 16 --device h100 --search --bf16 --vocab-size 32000
        --num-layers 24 --hidden-size 2048 --num-attention-heads 16 --num-experts 32
        --seq-length 4096 --max-position-embeddings 4096 --micro-batch-size 1 --global-batch-size 256""",
    ),
    "verify-layout": Job(
        "_tools.verify_layout",
        "prove that a parallel layout trains the same model",
        f"--world-size 4 --expert-model-parallel-size 2 --pipeline-model-parallel-size 2\n{_MODEL}",
    ),
    "gpu-check": Job(
        "_tools.gpu_check", "train on this GPU, then check and time every kernel", "--output gpu_check.json"
    ),
    "convert": Job(
        "_tools.convert",
        "convert weights to and from Hugging Face, and from Megatron-LM",
        "--saver hf --load-dir run --save-dir run-hf",
    ),
    "describe": Job("_tools.describe", "print what a checkpoint holds and check its sums", "--load run"),
    "average": Job(
        "_tools.average", "average the weights of several checkpoints", "--load run --last 3 --save averaged"
    ),
    "evaluate": Job(
        "_tools.evaluate",
        "measure a checkpoint's loss on whole data sets, or run benchmarks",
        "--load run --data-path corpus_text_document --output losses.json",
    ),
    "experts": Job(
        "_tools.experts",
        "show what a checkpoint's routers have learned",
        "--load run --data-path corpus_text_document",
    ),
    "report": Job("_tools.report", "draw runs as one HTML page", "run other-run --output report.html"),
    "generate": Job(
        "_tools.generate",
        "sample text from a checkpoint",
        '--load run --prompt "Once upon a time" --top-k 20',
    ),
}


def example(name: str) -> str:
    lines = f"megatron {name} {JOBS[name].example}".splitlines()
    command = " \\\n    ".join(line.strip() for line in lines)
    return f"example:\n{textwrap.indent(command, '  ')}\n"


def usage() -> str:
    jobs = (f"  {name:<17}{job.purpose}" for name, job in JOBS.items())
    return "\n".join(["usage: megatron JOB [flags]   (megatron JOB --help lists a job's flags)\n", *jobs])
