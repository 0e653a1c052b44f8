"""Turn SmolLM2 into a Mixture of 8 Experts, which starts at the dense model's loss and trains on.

Needs `pip install transformers protobuf`, the Hugging Face hub, and about 16 GB of memory.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import threading
from pathlib import Path
from pydoc_data.topics import topics

ROOT = Path(__file__).resolve().parents[1]
RUN = """
    --use-checkpoint-args --seq-length 128 --micro-batch-size 4 --global-batch-size 4 --split 90,10,0
    --hidden-dropout 0 --attention-dropout 0 --eval-iters 2 --log-interval 1
""".split()  # noqa: SIM905
MOE = "--moe-use-upcycling --num-experts 8 --moe-router-topk 2 --moe-aux-loss-coeff 0.01".split()  # noqa: SIM905
MOST_SECONDS_FOR_A_STEP = 24 * 3600


def run(title: str, *words: object) -> str:
    command = [str(word) for word in words]
    print(f"\n== {title}\n$ python {shlex.join(command)}", flush=True)
    lines = []
    with subprocess.Popen([sys.executable, "-u", *command], stdout=subprocess.PIPE, text=True) as process:
        deadline = threading.Timer(MOST_SECONDS_FOR_A_STEP, process.kill)
        deadline.daemon = True
        deadline.start()
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode:
        sys.exit(process.returncode)
    return "".join(lines)


def validation_loss(title: str, *flags: object) -> float:
    return float(re.findall(r"lm loss value: (\S+)", run(title, "pretrain_gpt.py", *RUN, *flags))[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a dense model on the hub")
    parser.add_argument("--data", type=Path, help='JSON lines with a "text" field; default: Python\'s manual')
    parser.add_argument("--out", type=Path, default=Path("runs/upcycle"), help="folder for everything made")
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()
    out, text = args.out.resolve(), args.data and args.data.resolve()
    out.mkdir(parents=True, exist_ok=True)
    os.chdir(ROOT)
    if text is None:
        text = out / "text.jsonl"
        text.write_text("".join(json.dumps({"text": t}) + "\n" for t in dict.fromkeys(topics.values())))

    if not (out / "dense").exists():
        folders = "--load-dir", args.model, "--save-dir", out / "dense"
        run("Import the dense model", "tools/checkpoint/convert.py", "--loader", "hf", *folders)
    tokenizer = "--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", args.model
    files = "--input", text, "--output-prefix", out / "data", "--workers", 1, "--append-eod"
    run("Tokenize", "tools/preprocess_data.py", *files, *tokenizer)

    start = ["--pretrained-checkpoint", out / "dense", "--data-path", out / "data_text_document"]
    start += ["--train-iters", args.steps, "--lr", 5e-5, "--eval-interval", args.steps + 1]
    dense = validation_loss("Evaluate the dense model", *start, "--skip-train")
    upcycled = validation_loss("Evaluate its copy with experts", *start, *MOE, "--skip-train")
    trained = validation_loss("Train that", *start, *MOE, "--save", out / "moe", "--no-save-optim")
    print(
        f"\nValidation loss: dense {dense:.5f}, upcycled {upcycled:.5f}, {args.steps} steps on {trained:.5f}"
    )
    print(
        f"Export it: python tools/checkpoint/convert.py --saver hf --load-dir {out / 'moe'} --save-dir FOLDER"
    )


if __name__ == "__main__":
    main()
