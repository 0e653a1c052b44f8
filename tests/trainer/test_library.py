"""Megatron's names and calling patterns, as other trainers use them."""

import sys

import pytest
import torch

from support.ranks import launch
from support.reference import ROOT
from support.trainer import MOE, TINY, words


def test_the_page_of_public_names_is_current():
    """A name that leaves the page needs its upgrade step in the changelog."""
    from megatron._tools._api_page import page

    if (ROOT / "docs/api.md").read_text() != "\n".join(page()):
        pytest.fail("docs/api.md is out of date; run make docs")


def quick_start(folder):
    """The calls of Megatron 0.19's quick start: TP 2, mock data, torch's Adam, and a checkpoint."""
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDatasetConfig, MockGPTDataset
    from megatron.core.datasets.utils import compile_helpers
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.distributed.finalize_model_grads import finalize_model_grads
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.models.gpt.gpt_model import GPTModel
    from megatron.core.pipeline_parallel.schedules import get_forward_backward_func
    from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
    from megatron.core.tokenizers import MegatronTokenizer
    from megatron.core.transformer.transformer_config import TransformerConfig

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(2, 1)
    model_parallel_cuda_manual_seed(123)
    sizes = {"num_layers": 2, "hidden_size": 12, "num_attention_heads": 4}
    config = TransformerConfig(**sizes, use_cpu_initialization=True, pipeline_dtype=torch.float32)
    trained, fresh = (GPTModel(config, get_gpt_layer_local_spec(), 100, 64).to("cpu") for _ in range(2))
    model = DistributedDataParallel(config=config, ddp_config=DistributedDataParallelConfig(), module=trained)
    optimizer = torch.optim.Adam(model.parameters())
    compile_helpers()
    tokenizer = MegatronTokenizer.from_pretrained(metadata_path={"library": "null-text"}, vocab_size=64)
    data = GPTDatasetConfig(
        random_seed=0, sequence_length=64, tokenizer=tokenizer, mid_level_dataset_surplus=0.005
    )
    train, _, _ = BlendedMegatronDatasetBuilder(
        MockGPTDataset, [1000, None, None], lambda: True, data
    ).build()
    batches, losses = iter(torch.utils.data.DataLoader(train, batch_size=8, shuffle=True)), []

    def step(iterator, model):
        batch = next(iterator)
        inputs = batch["tokens"], batch["position_ids"], batch["attention_mask"]
        return model(*inputs, labels=batch["labels"]), lambda each: (each.mean(), {"lm loss": each.mean()})

    for _ in range(5):
        optimizer.zero_grad()
        shape = {"seq_length": 64, "decoder_seq_length": 64, "micro_batch_size": 8, "num_microbatches": 1}
        reports = get_forward_backward_func()(
            forward_step_func=step, data_iterator=batches, model=model, **shape
        )
        finalize_model_grads([model])
        optimizer.step()
        losses.append(reports[0]["lm loss"].item())
    dist_checkpointing.save(sharded_state_dict=trained.sharded_state_dict(prefix=""), checkpoint_dir=folder)
    fresh.load_state_dict(dist_checkpointing.load(fresh.sharded_state_dict(prefix=""), checkpoint_dir=folder))
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict(), rtol=0, atol=0)
    return losses


def test_the_loss_of_megatrons_quick_start_falls(tmp_path):
    for losses in launch(2, quick_start, str(tmp_path)):
        assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0] - 0.02


def own_trainer(argv):
    """The pieces of `pretrain`, called one by one."""
    from megatron.training import get_args, get_model, initialize_megatron
    from megatron.training._gpt import model_provider
    from megatron.training.checkpointing import load_checkpoint, save_checkpoint

    sys.argv = ["train.py", *argv]
    initialize_megatron(args_defaults={"seed": 5, "lr": 9.0})
    assert (get_args().seed, get_args().lr, get_args().padded_vocab_size) == (5, 1e-2, 128)
    model = get_model(model_provider)
    iteration, _ = load_checkpoint(model, None, None)
    save_checkpoint(iteration + 7, model, None, None, 0)
    return iteration, len(model)


def test_a_trainer_can_be_put_together_from_the_parts(corpus, tmp_path):
    layout = "--num-layers 4 --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"
    argv = words(TINY, MOE, corpus, layout, "--save", tmp_path / "run", "--load", tmp_path / "run")
    assert [launch(2, own_trainer, argv)[0] for _ in range(2)] == [(0, 2), (7, 2)]


def test_the_flag_reference_is_current():
    from megatron.training._flags.reference import page

    if (ROOT / "docs/flags.md").read_text() != "\n".join(page()):
        pytest.fail("docs/flags.md is out of date; run make docs")
