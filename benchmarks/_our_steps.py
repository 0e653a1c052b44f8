"""Our side of `benchmarks.training_speed`: the trainer, which waits for its turn after each update.

From one wait to the next lies a whole step, with its log line, its diagnostics and the next batch.
"""

import sys
from typing import Any
from unittest.mock import patch

from benchmarks._turns import wait_for_turn
from megatron import cli
from megatron.core.optimizer import MegatronOptimizer


def main() -> None:
    update = MegatronOptimizer.step

    def update_and_wait(*arguments: Any, **keywords: Any) -> Any:
        result = update(*arguments, **keywords)
        if not wait_for_turn():
            sys.exit()
        return result

    with patch.object(MegatronOptimizer, "step", update_and_wait):
        cli.main(["pretrain", *sys.argv[1:]])


if __name__ == "__main__":
    main()
