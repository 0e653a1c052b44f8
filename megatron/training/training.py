"""Training a model of one's own with the flags, loop and checkpoints of `pretrain_gpt.py`."""

import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist

from megatron.core import parallel_state
from megatron.core._base import hardware, rng
from megatron.core._base.errors import ConfigError, UserError
from megatron.core._parallel import comm
from megatron.core._step import microbatches
from megatron.core._step.timing import timed
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.distributed.distributed_data_parallel_config import Sharded, asked_for
from megatron.core.enums import ModelType
from megatron.core.models.gpt._config import has_own_code
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer.module import Float16Module, MegatronModule
from megatron.core.utils import get_model_config
from megatron.training import _gpt, _kernels, _scripts, arguments, checkpointing, initialize
from megatron.training._checkpoint import resolved_settings, save_folder
from megatron.training._data import splitting
from megatron.training._flags import command_line, schedules, sharded_weights, validation
from megatron.training._flags.args import Args
from megatron.training._loop import Trainer
from megatron.training._messages import outlasting_the_terminal
from megatron.training._monitor import export_line, summary
from megatron.training._plan import out_of_memory
from megatron.training.global_vars import get_args, get_timers
from megatron.training.utils import print_rank_0

__all__ = ["get_model", "pretrain"]


def pretrain(*positional: Any, **keywords: Any) -> None:
    """Read the process's flags, then build, train, save and evaluate. All of Megatron's signatures work:

        pretrain(train_valid_test_dataset_provider, model_provider, model_type, forward_step_func, ...)
        pretrain(cfg_container, train_valid_test_dataset_provider, model_provider, model_type, ...)
        pretrain(cfg_container, train_valid_test_dataset_provider, model_type, forward_step_func,
                 model_provider, ...)

    `cfg_container` is the result of `parse_args` or `pretrain_cfg_container_from_args`, or None. All go on
    with `process_non_loss_data_func` (unsupported), `extra_args_provider` and `args_defaults`. The keyword
    `get_embedding_ranks` must give the ends of the pipeline, and Megatron's other keywords must be None.
    """
    has_container = "cfg_container" in keywords or (positional and not callable(positional[0]))
    if has_container and len(positional) > 2 and callable(positional[2]):
        _pretrain(*positional[1:], **keywords, args=positional[0])  # type: ignore[misc]
    elif has_container:
        _pretrain_with_container(*positional, **keywords)
    else:
        _pretrain(*positional, **keywords)


def _pretrain_with_container(
    cfg_container: Args | None,
    train_valid_test_dataset_provider: Callable[..., Any],
    model_type: ModelType,
    forward_step_func: Callable[..., Any],
    model_provider: Callable[..., Any] | None = None,
    *rest: Any,
    **keywords: Any,
) -> None:
    providers = train_valid_test_dataset_provider, model_provider or _gpt.model_provider
    _pretrain(*providers, model_type, forward_step_func, *rest, **keywords, args=cfg_container)  # type: ignore[misc]


def _pretrain(
    train_valid_test_dataset_provider: Callable[..., Any],
    model_provider: Callable[..., Any],
    model_type: ModelType,
    forward_step_func: Callable[..., Any],
    process_non_loss_data_func: None = None,
    extra_args_provider: arguments.ExtraArgs | None = None,
    args_defaults: Mapping[str, Any] | None = None,
    args: Args | None = None,
    *,
    get_embedding_ranks: Callable[[list[int]], Any] | None = None,
    **others: Any,
) -> None:
    if given := [name for name, value in others.items() if value is not None and value is not False]:
        raise UserError(f"pretrain does not support {', '.join(given)}; leave that out.")
    if process_non_loss_data_func is not None:
        raise UserError("process_non_loss_data_func is not supported; report values from your loss function.")
    args = initialize.checked(args or arguments.read(extra_args_provider), defaults=args_defaults)
    if args._only_loads:
        raise ConfigError(["The run has no length; give --train-iters and --lr, or --skip-train."])
    args._has_own_script = True
    datasets = _scripts.checked_datasets(args, _seeded(args.seed)(train_valid_test_dataset_provider))
    if args.context_parallel_size > 1:
        forward_step_func = _scripts.LossOfOwnTokens(forward_step_func)
    run(args, datasets, model_provider, _seeded_by_sample(args, forward_step_func), get_embedding_ranks)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed torch's generators inside. Users' own code draws from them, and they differ between processes."""
    with ExitStack() as stack:
        for device in {torch.device("cpu"), hardware.accelerator()}:
            stack.enter_context(rng.borrowed_generator(device)).manual_seed(seed)
        yield


def _seeded_by_sample(args: Args, forward_step: Callable[..., Any]) -> Callable[..., Any]:
    """Seed each pass by its stage and its first sample.

    Torch's own dropout then agrees between tensor-parallel ranks, and repeats after a resume.
    """
    evaluations = itertools.count(-1, -1)

    def step(batches: Any, model: Any) -> Any:
        sample = microbatches.current().first_sample
        number = next(evaluations) if sample is None else int(sample)
        with _seeded(rng.derive_key(args.seed, _stage(), number)):
            return forward_step(batches, model)

    return step


def built_in_step(args: Args) -> Callable[..., Any]:
    """Give the step of `pretrain_gpt.py`. Only parts of the user's own need torch's generators seeded."""
    return _seeded_by_sample(args, _gpt.forward_step) if has_own_code(args) else _gpt.forward_step


def _stage() -> int:
    chunk = parallel_state.get_virtual_pipeline_model_parallel_rank() or 0
    ranks = parallel_state.get_pipeline_model_parallel_world_size()
    return chunk * ranks + parallel_state.get_pipeline_model_parallel_rank()


def get_model(
    model_provider_func: Callable[..., Any],
    model_type: ModelType = ModelType.encoder_or_decoder,
    wrap_with_ddp: bool = True,
) -> list[Any]:
    """Build this rank's model chunks, on the device and in the precision that the flags ask for.

    The provider gets those of `pre_process`, `post_process`, `vp_stage`, `config` and `pg_collection` that
    it takes. All ranks must call this together, as they first agree on their kernels.
    """
    args = get_args()
    config = validation.model_config(args)
    args._kernels = _kernels.choose(args, config)
    shards_weights = wrap_with_ddp and sharded_weights.in_effect(args) is Sharded.WEIGHTS
    with DistributedDataParallel.deferred_weights() if shards_weights else nullcontext():
        model = _chunks(args, config, model_provider_func)
    if not wrap_with_ddp:
        return model
    ddp_config = _ddp_config(args)
    return [DistributedDataParallel(get_model_config(chunk), ddp_config, chunk) for chunk in model]


def _ddp_config(args: Args) -> DistributedDataParallelConfig:
    settings = {"check_for_nan_in_grad": args.check_for_nan_in_loss_and_grad}
    if sharded_weights.in_effect(args) != asked_for(args):
        settings |= {"use_megatron_fsdp": False, "use_torch_fsdp2": False}
    return command_line.build(DistributedDataParallelConfig, args, **settings)


def _chunks(args: Args, config: Any, model_provider_func: Callable[..., Any]) -> list[Any]:
    chunks = args.virtual_pipeline_model_parallel_size
    model = []
    for vp_stage in range(chunks) if chunks else [None]:
        parallel_state.set_virtual_pipeline_model_parallel_rank(vp_stage)
        offered = {
            "pre_process": parallel_state.is_pipeline_first_stage(ignore_virtual=False),
            "post_process": parallel_state.is_pipeline_last_stage(ignore_virtual=False),
            "vp_stage": vp_stage,
            "config": config,
            "pg_collection": parallel_state.default_groups(),
        }
        parameters = inspect.signature(model_provider_func).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        # Layers that do not know their place in the pipeline would start equal on every stage.
        stage = _stage()
        with _seeded(args.seed + 100 * stage), rng.scope(f"stage {stage}") if stage else nullcontext():
            chunk = model_provider_func(**{k: v for k, v in offered.items() if takes_all or k in parameters})
        if args._has_own_script:
            _scripts.require_the_dense_layers(chunk)
        if args._only_loads:
            _scripts.watch_learned_positions(chunk)
        chunk = chunk.to(hardware.accelerator())
        vars(chunk).setdefault("config", config)
        if not hasattr(chunk, "sharded_state_dict"):  # A plain torch module.
            chunk.pg_collection = offered["pg_collection"]
            chunk.sharded_state_dict = MethodType(MegatronModule.sharded_state_dict, chunk)
        model.append(Float16Module(config, chunk) if args.fp16 or args.bf16 else chunk)
    return model


def build_trainer(
    args: Args, model_provider: Callable[..., Any], forward_step: Callable[..., Any]
) -> Trainer:
    model = get_model(model_provider, wrap_with_ddp=not args.skip_train)
    optimizer = scheduler = None
    if not args.skip_train:
        optimizer_config = command_line.build(
            OptimizerConfig,
            args,
            fp16=args.fp16,
            bf16=args.bf16,
            params_dtype=args.params_dtype,
            use_distributed_optimizer=args.use_distributed_optimizer,
            log_num_zeros_in_grad=args.log_num_zeros_in_grad,
            timers=get_timers(),
        )
        optimizer = get_megatron_optimizer(optimizer_config, model)
        scheduler = schedules.learning_rate_schedule(args, optimizer, args.global_batch_size)
    for config in map(get_model_config, model):
        config.timers, config.finalize_model_grads_func = get_timers(), finalize_model_grads
        config.grad_scale_func = optimizer and optimizer.scale_loss
    return Trainer(args, model, optimizer, scheduler, forward_step, args._position)


@contextmanager
def started(args: Args) -> Iterator[None]:
    """Start the ranks, and end their groups afterwards unless the caller had begun them."""
    owns_process_group = not dist.is_initialized()
    with outlasting_the_terminal():
        initialize.start(args)
        yield
    if owns_process_group and dist.is_initialized():
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def run(
    args: Args,
    datasets: Callable[..., Any],
    model_provider: Callable[..., Any],
    forward_step: Callable[..., Any],
    get_embedding_ranks: Callable[[list[int]], Any] | None = None,
) -> None:
    with started(args), ExitStack() as stack:
        if get_embedding_ranks:
            _scripts.require_usual_embedding_ranks(args, get_embedding_ranks)
        if args.save and not args.skip_train:
            stack.enter_context(save_folder.claimed(Path(args.save)))
        with out_of_memory.explained(args):
            _build_and_train(args, datasets, model_provider, forward_step)


def _require_distinct_keys(model: list[Any]) -> None:
    """Refuse stages that share a weight's name, or the first save would fail. It is a collective."""
    own = [{t.key for t in checkpointing.weights_of([chunk]) if t.replica_id == 0} for chunk in model]
    stages = itertools.chain(*comm.all_gather_objects(own, parallel_state.default_groups().pp))
    if shared := [key for key, count in Counter(itertools.chain(*stages)).items() if count > 1]:
        raise UserError(
            f"Several pipeline stages have a weight named {min(shared)}, so --save cannot tell them apart. "
            "Name layers by their number in the whole model, as in an nn.ModuleDict."
        )


def _build_and_train(
    args: Args,
    datasets: Callable[..., Any],
    model_provider: Callable[..., Any],
    forward_step: Callable[..., Any],
) -> None:
    with timed(get_timers(), "model-and-optimizer-setup", 0):
        trainer = build_trainer(args, model_provider, forward_step)
    if args._has_own_script:
        _scripts.watch_masks(args, trainer.model)
    if args.save:
        _require_distinct_keys(trainer.model)
    print_rank_0(summary.describe(args, trainer.model))
    trainer.position.iteration, trainer.flops = checkpointing.load_checkpoint(
        trainer.model, trainer.optimizer, trainer.scheduler
    )
    print_rank_0(export_line.describe(args, trainer.model))
    if args.save and trainer.optimizer and args.iteration < args.train_iters:
        optimizer = {} if args.no_save_optim else trainer.optimizer.sharded_state_dict()
        state = {"model": checkpointing.weights_of(trainer.model), "optimizer": optimizer}
        save_folder.require_room(Path(args.save), state)
    with timed(get_timers(), "train/valid/test-data-iterators-setup", 0):
        splits = splitting.build(args, datasets, len(trainer.model), trainer.failures)
    print_rank_0(summary.describe_data(args, splits))
    resolved_settings.write(args, args._source)
    get_timers().log(
        ["model-and-optimizer-setup", "load-checkpoint", "train/valid/test-data-iterators-setup"], 0
    )
    with ExitStack() as stack:
        trainer.run(stack, *splits)
    if trainer.optimizer:
        for chunk in trainer.model:
            chunk.finish_param_sync()
