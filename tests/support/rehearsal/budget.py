"""Holds each training step to the table "Waiting for the GPU" in docs/kernels.md."""

from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.training._loop import Trainer
from support.rehearsal import faults, waits

steps = []
"""The waits of each step so far."""


def install(enforce):
    train_step = Trainer.train_step

    def watched(trainer, data):
        passes = []
        layers = [each for chunk in trainer.model for each in chunk.modules() if isinstance(each, MoELayer)]
        hooks = [layer.register_forward_pre_hook(lambda *_: passes.append(1)) for layer in layers]
        with waits.counted() as found:
            step = train_step(trainer, data)
        for hook in hooks:
            hook.remove()
        steps.append(found)
        if enforce and vars(trainer).setdefault("_first_step", step) is not step:
            _require_within_table(trainer.args, found, len(passes))
        return step

    Trainer.train_step = watched


def _require_within_table(args, found, layer_passes):
    """The first step is exempt, as it moves constants to the device."""
    allowed = 1
    if args.expert_model_parallel_size * args.expert_tensor_parallel_size > 1:
        allowed += layer_passes
    if len(found) > allowed:
        places = "; ".join(f"{wait.why} at {wait.file}:{wait.line}" for wait in found)
        faults.fail(
            f"a step waits for the device {len(found)} times, and the table allows {allowed}: {places}"
        )
