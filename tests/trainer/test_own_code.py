"""Scripts written for Megatron: their own modules, providers and settings under our trainer."""

import contextlib
import dataclasses
import io
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from megatron.core import mpu
from megatron.core._base.errors import UserError
from megatron.core._base.options import options
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.training import _gpt, get_args, get_model, initialize_megatron, pretrain
from megatron.training._data import gpt_datasets
from megatron.training._flags.no_effect import NoEffectFlags
from megatron.training.arguments import core_transformer_config_from_args, parse_args, validate_args
from megatron.training.utils import get_batch_on_this_cp_rank, get_batch_on_this_tp_rank
from support import trainer
from support.ranks import launch
from support.trainer import MOCK, MOE, NULL_TOKENIZER, TINY, Run, words


def script(argv, *arguments):
    sys.argv = ["train.py", *argv]
    torch.manual_seed(torch.distributed.get_rank() + len(argv))  # Fresh interpreters differ; forks do not.
    before = torch.get_rng_state()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        pretrain(*arguments)
    assert torch.equal(torch.get_rng_state(), before)
    return output.getvalue()


def run_script(ranks, flags, *arguments):
    return Run("".join(launch(ranks, script, words(*flags), *arguments)), 0)


def torch_model():
    return nn.Sequential(nn.Embedding(100, 16), nn.Dropout(0.3), nn.Linear(16, 100))


def random_tokens(sizes):
    return [torch.randint(100, (size, 8)) for size in sizes]


def copying_step(batches, model):
    tokens = next(batches)
    loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    return loss, lambda loss: (loss, {"lm loss": loss})


def test_plain_torch_modules_train_alike_on_any_ranks_and_after_a_resume(tmp_path):
    parts = random_tokens, torch_model, ModelType.encoder_or_decoder, copying_step
    flags = TINY, NULL_TOKENIZER, "--save", tmp_path, "--load", tmp_path
    whole = run_script(1, flags[:2], *parts).column("lm loss")
    first = run_script(2, (*flags, "--exit-interval 2"), *parts).column("lm loss")
    rest = run_script(2, (*flags, "--tensor-model-parallel-size 2"), *parts).column("lm loss")
    assert first + rest == pytest.approx(whole, rel=1e-5) and len(first) == 2


def megatrons_provider(pre_process=True, post_process=True):
    args = get_args()
    assert not args.use_legacy_models and args.spec is None and args.split == "969,30,1"
    return GPTModel(
        core_transformer_config_from_args(args),
        get_gpt_layer_local_spec(args.num_experts, args.moe_grouped_gemm, False, False, args.normalization),
        args.padded_vocab_size,
        args.max_position_embeddings,
        pre_process,
        post_process,
        args.fp16_lm_cross_entropy,
        share_embeddings_and_output_weights=True,
    )


@pytest.mark.parametrize("provider", [megatrons_provider, None])
def test_a_model_given_only_the_padded_size_still_ignores_the_padding(corpus, provider):
    flags = TINY, MOE, corpus.replace("--split 8,1,1", "")
    parts = None, gpt_datasets.datasets, ModelType.encoder_or_decoder, _gpt.forward_step, provider
    own = run_script(2, (*flags, "--tensor-model-parallel-size 2"), *parts)
    assert own.column("lm loss") == pytest.approx(trainer.pretrain(*flags).column("lm loss"), rel=1e-5)


def first_weights(argv):
    sys.argv = ["train.py", *argv]
    initialize_megatron()
    (chunk,) = get_model(lambda config: nn.ModuleList([MoELayer(config), nn.Linear(4, 4)]))
    return chunk.module[0].router.weight, chunk.module[1].weight


def test_pipeline_stages_of_ones_own_do_not_start_as_copies():
    first, second = launch(2, first_weights, words(TINY, MOE, MOCK, "--pipeline-model-parallel-size 2"))
    assert not any(torch.equal(*pair) for pair in zip(first, second, strict=True))


def test_stages_whose_names_would_collide_in_a_checkpoint_are_refused_before_training(tmp_path):
    flags = TINY, NULL_TOKENIZER, "--pipeline-model-parallel-size 2 --save", tmp_path
    with pytest.raises(AssertionError, match=r"stages have a weight named 0\.weight"):
        run_script(2, flags, random_tokens, torch_model, ModelType.encoder_or_decoder, copying_step)


def uneven_data(sizes):
    return random_tokens([sizes[0] + torch.distributed.get_rank(), 0, 0])


def test_datasets_that_differ_between_ranks_are_refused():
    parts = uneven_data, torch_model, ModelType.encoder_or_decoder, copying_step
    with pytest.raises(AssertionError, match="17 samples on rank 1 and 16 on rank 0"):
        run_script(2, (TINY, NULL_TOKENIZER), *parts)


def marked_parameters():
    mpu.initialize_model_parallel(2)
    sizes = {"num_layers": 1, "hidden_size": 4, "num_attention_heads": 2, "tensor_model_parallel_size": 2}
    config, ddp_config = TransformerConfig(**sizes, sequence_parallel=True), DistributedDataParallelConfig()
    for name, value in ("tensor_model_parallel", True), ("allreduce", False):
        layer = nn.Linear(1, 1)
        setattr(layer.weight, name, value)
        with pytest.raises(UserError, match=f"weight is marked {name}"):
            DistributedDataParallel(config, ddp_config, layer)
    layer = nn.Linear(1, 1)
    layer.weight.sequence_parallel = True
    model = DistributedDataParallel(config, ddp_config, layer)
    model(torch.tensor([mpu.get_tensor_model_parallel_rank() + 2.0])).backward()
    finalize_model_grads([model])
    return layer.weight.main_grad.item(), layer.bias.main_grad.item()


def test_megatrons_marks_on_a_parameter_are_honoured_or_refused():
    assert launch(2, marked_parameters) == [(2 + 3, 1)] * 2


def test_a_setting_has_one_value_under_both_of_its_names(monkeypatch):
    def extra(parser):
        parser.set_defaults(num_layers=9, seed=7)

    monkeypatch.setattr(sys, "argv", ["train.py", *words(TINY, MOCK, "--ddp-bucket-size 5")])
    args = parse_args(extra)
    assert args.num_experts is None
    args.num_experts = 4
    validate_args(args, {"norm_epsilon": 1e-3, "ddp_bucket_size": 6})
    config = core_transformer_config_from_args(args)
    assert (config.num_moe_experts, config.layernorm_epsilon, config.num_layers) == (4, 1e-3, 2)
    assert (args.bucket_size, args.seed, args.num_workers) == (5, 7, 2)


def test_every_moe_hint_is_also_a_field_of_the_config():
    hints = {field.name for field, _ in options(NoEffectFlags) if field.name.startswith("moe_")}
    assert hints and hints <= {field.name for field in dataclasses.fields(TransformerConfig)}


def test_flags_that_a_script_has_validated_are_still_checked_against_the_machine():
    flags = words(TINY, NULL_TOKENIZER, "--save /dev/null/run")
    with pytest.raises(AssertionError, match="--save /dev/null/run cannot be written"):
        launch(1, validating_script, flags)


def validating_script(argv):
    sys.argv = ["train.py", *argv]
    args = validate_args(parse_args())
    pretrain(args, random_tokens, ModelType.encoder_or_decoder, copying_step, torch_model)


def test_a_scripts_own_data_parallel_size_flag_does_not_turn_validation_off(monkeypatch):
    def extra(parser):
        parser.add_argument("--data-parallel-size", type=int)

    monkeypatch.setattr(sys, "argv", ["train.py", *words(TINY, MOCK, "--hidden-dropout 2")])
    with pytest.raises(UserError, match="--hidden-dropout 2"):
        validate_args(parse_args(extra))


def step_with_an_occasional_report(batches, model):
    loss, _ = copying_step(batches, model)
    number = get_args().iteration + 1
    return loss, lambda loss: (loss, {"lm loss": loss} | ({"probe": number} if number % 2 == 0 else {}))


def test_a_value_that_only_some_steps_report_is_averaged_over_those():
    parts = random_tokens, torch_model, ModelType.encoder_or_decoder, step_with_an_occasional_report
    run = run_script(1, (TINY, NULL_TOKENIZER, "--train-iters 10 --log-interval 5"), *parts)
    assert [step.get("probe") for step in run.steps] == [None, (2 + 4) / 2, (6 + 8 + 10) / 3]


class WithChildNamedModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.module, self.head = nn.Embedding(100, 16), nn.Linear(16, 100)

    def forward(self, tokens):
        return self.head(self.module(tokens))


def test_a_model_with_a_child_named_module_is_not_taken_for_a_wrapper():
    parts = random_tokens, WithChildNamedModule, ModelType.encoder_or_decoder, copying_step
    assert "parameters: 3,300 total" in run_script(1, (TINY, NULL_TOKENIZER, "--bf16"), *parts).output


def megatrons_step(batches, model):
    batch = get_batch_on_this_cp_rank(get_batch_on_this_tp_rank(batches))
    tokens, labels, loss_mask, attention_mask, position_ids = batch.values()
    return model(tokens, position_ids, attention_mask, labels=labels), partial(_gpt._loss, loss_mask)


def test_megatrons_batch_helpers_keep_documents_apart(corpus):
    flags = TINY, corpus, "--reset-attention-mask --init-method-std 0.3 --context-parallel-size 2"
    own = run_script(2, flags, None, gpt_datasets.datasets, ModelType.encoder_or_decoder, megatrons_step)
    assert own.column("lm loss") == trainer.pretrain(*flags, ranks=2).column("lm loss")


def only_24_samples(sizes):
    return random_tokens([24, 0, 0])


def consumed_after_resuming(root, data, first, second):
    parts = data, torch_model, ModelType.encoder_or_decoder, copying_step
    flags = TINY.replace("--train-iters 4", ""), NULL_TOKENIZER, "--save", root, "--load", root
    run_script(1, (*flags, first, "--exit-interval 2"), *parts)
    return run_script(1, (*flags, second, "--override-opt_param-scheduler"), *parts).column(
        "consumed samples"
    )


@pytest.mark.parametrize(
    ("data", "length", "batches", "consumed"),
    [
        (random_tokens, "--train-iters 4", (8, 4), [20, 24]),
        (only_24_samples, "--train-iters 4", (4, 8), [16, 24]),
        (random_tokens, "--train-samples 24", (8, 4), [20, 24]),
        (random_tokens, "--train-samples 24", (4, 8), [16, 24]),
    ],
)
def test_a_resume_with_another_batch_size_counts_from_the_checkpoint(
    data, length, batches, consumed, tmp_path
):
    flags = [f"{length} --global-batch-size {size}" for size in batches]
    assert consumed_after_resuming(tmp_path, data, *flags) == consumed


def test_a_resume_that_would_run_out_of_data_is_refused_at_the_start(tmp_path):
    flags = "--train-iters 3 --global-batch-size 8", "--train-iters 5 --global-batch-size 4"
    with pytest.raises(AssertionError, match="needs 28 training samples, but the data has 24"):
        consumed_after_resuming(tmp_path, only_24_samples, *flags)


READS_THAT_STICK = """
import time, torch
from megatron.training import pretrain

class Data(list):
    def __getitem__(self, index):
        time.sleep(600 * (index >= 4))
        return torch.ones(1)

def step(batches, model):
    return model(next(batches)).sum(), lambda loss: (loss, {"lm loss": loss})

pretrain(lambda _: [Data(range(99)), None, None], lambda: torch.nn.Linear(1, 1), None, step)
"""


@pytest.mark.parametrize(
    ("steps", "status", "text"),
    [(1, 0, "lm loss"), pytest.param(2, 1, "micro-batch took over", marks=pytest.mark.more)],
)
def test_a_stuck_read_does_not_keep_the_process_alive(steps, status, text):
    """With one step it is only a read ahead, for which nothing waits."""
    flags = words(TINY, NULL_TOKENIZER, f"--train-iters {steps} --distributed-timeout-minutes 0.02")
    done = subprocess.run(
        [sys.executable, "-c", READS_THAT_STICK, *flags], capture_output=True, text=True, timeout=200
    )
    assert done.returncode == status and text in done.stdout + done.stderr, done.stderr
