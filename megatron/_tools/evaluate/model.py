"""A checkpoint's model, in the layout that the flags ask for."""

from megatron._tools import _trained
from megatron.core import dist_checkpointing
from megatron.training import _gpt, checkpointing, training
from megatron.training._checkpoint import same_model
from megatron.training._checkpoint.own_parts import OwnParts
from megatron.training._flags import validation
from megatron.training._flags.args import Args
from megatron.training._loop import Trainer
from megatron.training._monitor import summary
from megatron.training.utils import print_rank_0


def load(args: Args) -> Trainer:
    """Give a trainer without an optimizer, on ranks that have started. `args` come from `flags.read`."""
    assert args.load
    folder = _trained.locate(args.load, None)
    state = dist_checkpointing.load_common_state_dict(folder)
    trainer = training.build_trainer(args, _gpt.model_provider, training.built_in_step(args))
    own = OwnParts.of_model(trainer.model, validation.values(args))
    _trained.require_same_code(own, state, folder)
    args.allow_resume_changes = True  # Only what was typed can differ now, and it is printed.
    weights = checkpointing.weights_of(trainer.model)
    request = same_model.loadable(args, state, folder, own, weights, new_run=False)
    dist_checkpointing.load({"model": request.weights}, folder)
    print_rank_0(f"loaded {folder} (iteration {state['iteration']})")
    print_rank_0(summary.describe_model(validation.model_config(args), trainer.model))
    return trainer
