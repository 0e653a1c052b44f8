"""From text to a Mixture-of-Experts model, a sample of its writing and a report. `make demo` runs this.

Each step is printed as the command that you would type.
"""

import argparse
import importlib.util
import itertools
import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics

import torch

ROOT = Path(__file__).resolve().parents[1]
MODEL = """
    --num-layers 3 --hidden-size 128 --num-attention-heads 4 --seq-length 128 --max-position-embeddings 128
    --num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 128 --moe-aux-loss-coeff 0.01
    --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --hidden-dropout 0 --attention-dropout 0 --moe-token-dispatcher-type alltoall
    --global-batch-size 16 --lr 4e-3 --min-lr 4e-4 --lr-decay-style cosine --lr-warmup-fraction 0.05
    --adam-beta2 0.95 --weight-decay 0.1 --split 90,10,0 --eval-iters 8 --log-throughput
"""
MADE = (
    "checkpoints",
    "checkpoints.new",
    "tokenizer.model",
    "corpus_text_document.*",
    "report.html",
    "python.jsonl",
    "passages.jsonl",
)
LIBRARY_CHARACTERS = 1_500_000
PASSAGE_CHARACTERS = 3000
FEWEST_DOCUMENTS = 10
MOST_SECONDS_FOR_A_STEP = 24 * 3600


def python_text() -> Iterator[str]:
    """Mix Python's documentation topics with its standard library: text that every machine has."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    code = "".join(path.read_text("utf-8") for path in files)[:LIBRARY_CHARACTERS]
    texts = [code, "\n".join(dict.fromkeys(topics.values()))]
    passages = [
        (start / len(text), text[start : start + PASSAGE_CHARACTERS])
        for text in texts
        for start in range(0, len(text), PASSAGE_CHARACTERS)
    ]
    return (passage for _, passage in sorted(passages))  # Mixed, so that validation sees both kinds.


def write_lines(path: Path, texts: Iterable[str]) -> Path:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def with_enough_documents(corpus: Path, folder: Path) -> Path:
    """Cut a corpus of very few documents, such as one book, into more: validation gets whole ones."""
    if corpus.suffix == ".gz" or not corpus.is_file():
        return corpus
    with corpus.open(encoding="utf-8-sig") as file:
        lines = list(itertools.islice(filter(str.strip, file), FEWEST_DOCUMENTS))
    if len(lines) == FEWEST_DOCUMENTS:
        return corpus
    documents = [json.loads(line)["text"] for line in lines]
    text = "\n".join("\n".join(each) if isinstance(each, list) else each for each in documents)
    size = min(len(text) // FEWEST_DOCUMENTS or 1, PASSAGE_CHARACTERS)
    return write_lines(folder / "passages.jsonl", (text[i : i + size] for i in range(0, len(text), size)))


def run(title: str, *words: object) -> None:
    command = [str(word) for word in words]
    print(f"\n== {title}\n$ python {shlex.join(command)}", flush=True)
    if status := subprocess.run([sys.executable, *command], timeout=MOST_SECONDS_FOR_A_STEP).returncode:
        sys.exit(status)


def stamps(out: Path) -> dict[str, int]:
    """List the files that the demo would replace, with the times at which they were written."""
    paths = (path for name in MADE for top in out.glob(name) for path in [top, *top.rglob("*")])
    return {str(path.relative_to(out)): path.stat().st_mtime_ns for path in paths if path.is_file()}


@contextmanager
def owning(out: Path) -> Iterator[None]:
    """Refuse to replace what the demo did not make, and keep a list of what it makes."""
    record = out / ".made-by-the-demo.json"
    ours = json.loads(record.read_text()) if record.exists() else {}
    if others := [name for name, stamp in stamps(out).items() if ours.get(name) != stamp]:
        sys.exit(
            f"error: the demo would replace {out / others[0]}, which it did not make; give another --out."
        )
    out.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        record.write_text(json.dumps(stamps(out)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help='JSON lines with a "text" field; default: Python itself')
    parser.add_argument("--out", type=Path, default=Path("runs/demo"), help="folder for everything made")
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()
    with owning(args.out):
        show(args)


def show(args: argparse.Namespace) -> None:
    corpus = args.data.expanduser() if args.data else write_lines(args.out / "python.jsonl", python_text())
    draft = args.out / "checkpoints.new"
    tools = Path(os.path.relpath(ROOT / "tools"))
    tokenizer_file = args.out / "tokenizer.model"
    tokenizer = "--tokenizer-type", "SentencePieceTokenizer", "--tokenizer-model", tokenizer_file
    gpus = torch.cuda.device_count()
    ranks = max(n for n in (1, 2, 4, 8) if n <= gpus) if gpus else 2
    os.environ.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // ranks, 1)))

    run(
        "Train a tokenizer",
        *(tools / "train_tokenizer.py", "--input", corpus, "--output-prefix", args.out / "tokenizer"),
        *("--vocab-size", 2048, "--overwrite"),
    )
    corpus = with_enough_documents(corpus, args.out)  # Only now, since the tool above explains bad lines.
    run(
        "Tokenize the text",
        *(tools / "preprocess_data.py", "--input", corpus, "--output-prefix", args.out / "corpus"),
        *(*tokenizer, "--append-eod", "--overwrite"),
    )
    shutil.rmtree(draft, ignore_errors=True)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    run(
        f"Train 8 experts on {ranks} expert-parallel ranks",
        *("-m", "megatron.cli", "launch", ranks, *MODEL.split(), *tokenizer),
        *("--expert-model-parallel-size", ranks, "--micro-batch-size", 16 // ranks),
        *("--train-iters", args.steps, "--log-interval", max(args.steps // 10, 1)),
        *("--data-path", args.out / "corpus_text_document", "--save", draft),
        *(["--bf16"] if gpus and torch.cuda.is_bf16_supported() else []),
    )
    shutil.rmtree(args.out / "checkpoints", ignore_errors=True)  # An earlier demo's, kept until now.
    saved = draft.rename(args.out / "checkpoints")
    prompt = [] if args.data else ["--prompt", "The return statement"]
    run("Sample from it", tools / "generate.py", "--load", saved, "--top-k", 20, "--ignore-eod", *prompt)
    report = [tools / "report.py", saved, "--output", args.out / "report.html"]
    if importlib.util.find_spec("matplotlib"):
        run("Draw the run", *report)
    else:
        print(f"\nFor a report of the run: pip install matplotlib && python {shlex.join(map(str, report))}")


if __name__ == "__main__":
    main()
