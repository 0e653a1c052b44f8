"""`pretrain_gpt.py` for torchrun, but on the first attempt rank 1 dies in the middle of its second save."""

import os
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from megatron.cli import main


def die(event, arguments):
    if event == "open" and ".iter_0000004.partial" in str(arguments[0]):
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
        sys.addaudithook(die)
    main(["pretrain", *sys.argv[1:]])
