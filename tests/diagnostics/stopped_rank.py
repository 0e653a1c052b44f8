"""`pretrain_gpt.py`, but rank 0 is stopped in step 3."""

import os
import signal
import sys

from staging import before, once

from megatron.cli import main
from megatron.core.transformer.moe.router import TopKRouter

before(TopKRouter, "forward", once(lambda: os.kill(os.getpid(), signal.SIGSTOP), 0, 3))
main(["pretrain", *sys.argv[1:]])
