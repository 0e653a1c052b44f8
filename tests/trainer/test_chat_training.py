"""`--sft` from an imported model to an exported one, against `transformers` on each conversation alone."""

import copy
import json

import pytest
import torch

from megatron.cli import main
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.tokenizers._libraries import HuggingFaceTokenizer
from megatron.training._data.chat import ChatDataset, ChatDatasetConfig
from support.chats import CHATML, by_hand, chat, random_chats, write_chats, write_tokenizer
from support.ranks import launch
from support.trainer import MOCK, TINY, pretrain_each, run_here, words

CHATS = random_chats(60)
STEPS, LENGTH, LEARNING_RATE, Z_LOSS = 3, 128, 0.2, 0.05
TRAINING = f"""
    --sft --use-checkpoint-args --seq-length {LENGTH} --micro-batch-size 2 --global-batch-size 4 --seed 1
    --train-iters {STEPS} --optimizer sgd --sgd-momentum 0 --lr {LEARNING_RATE} --lr-decay-style constant
    --weight-decay 0 --clip-grad 0 --moe-aux-loss-coeff 0 --log-interval 1
"""
ONE_ROW = "--seq-length 16 --micro-batch-size 1 --global-batch-size 1"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("chat")


@pytest.fixture(scope="module")
def model(folder):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"vocab_size": 258, "num_hidden_layers": 2, "num_local_experts": 4}
    config = transformers.MixtralConfig(**sizes, initializer_range=0.2, max_position_embeddings=LENGTH)
    model = transformers.MixtralForCausalLM(config)
    model.save_pretrained(write_tokenizer(folder / "hf"))
    main(words("convert --loader hf --load-dir", folder / "hf", "--save-dir", folder / "imported"))
    write_chats(folder / "chats.jsonl", CHATS)
    return model


@pytest.fixture(scope="module")
def flags(folder, model):
    return [TRAINING, "--pretrained-checkpoint", folder / "imported"]


@pytest.fixture(scope="module")
def on_all_chats(folder, flags):
    return [
        *flags,
        f"--moe-z-loss-coeff {Z_LOSS} --split 1 --eval-iters 0 --data-path",
        folder / "chats.jsonl",
    ]


def conversations_by_micro_batch(folder):
    """Ask the dataset only which conversations share a row."""
    blend, tokenizer = ([str(folder / "chats.jsonl")], None), HuggingFaceTokenizer(str(folder / "hf"))
    config = ChatDatasetConfig(1, LENGTH, blend, split="1", tokenizer=tokenizer)
    data, _, _ = BlendedMegatronDatasetBuilder(ChatDataset, [4 * STEPS, 0, 0], lambda: True, config).build()
    rows = [data.document_index[slice(*data.sample_index[row : row + 2])] for row in data.shuffle_index]
    assert max(map(len, rows[:4])) > 1
    return [[CHATS[n] for n in (*rows[first], *rows[first + 1])] for first in range(0, 4 * STEPS, 2)]


def alone(model, chats):
    """The summed loss, the number of its tokens, and the z-loss of every layer, averaged over all inputs."""
    loss, count, squares = 0, 0, []
    for ids, labels in map(by_hand, chats):
        output = model(torch.tensor([ids]), labels=torch.tensor([labels]), output_router_logits=True)
        tokens = sum(label != -100 for label in labels)
        loss += (output.loss - model.router_aux_loss_coef * output.aux_loss) * tokens
        count += tokens
        squares.append(sum(logits[:-1].logsumexp(-1).square() for logits in output.router_logits))
    return loss, count, torch.cat(squares).mean()


@pytest.fixture(scope="module")
def expected(folder, model):
    """The loss of each step of plain gradient descent."""
    model, micro_batches, losses = copy.deepcopy(model), conversations_by_micro_batch(folder), []
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for step in range(STEPS):
        parts = [alone(model, chats) for chats in micro_batches[2 * step : 2 * step + 2]]
        tokens = sum(count for _, count, _ in parts)
        loss = sum(total for total, _, _ in parts) / tokens
        optimizer.zero_grad()
        (loss + Z_LOSS * sum(z_loss * count / tokens for _, count, z_loss in parts)).backward()
        optimizer.step()
        losses.append(loss.item())
    return pytest.approx(losses, rel=1e-5)


@pytest.fixture(scope="module")
def mtp(folder):
    """With no header, a conversation's first position has a loss, which the one before it could reach."""
    bare = write_tokenizer(folder / "bare", "{% for m in messages %}{{ m.content }}{% endfor %}")
    two = write_chats(folder / "two.jsonl", [chat("a", "bcdefgh"), chat("z", "yxwvu")])
    as_in_megatron = "--sft --tokenizer-type SFTTokenizer --sft-tokenizer-prompt-format default"
    model = "--mtp-num-layers 2 --position-embedding-type rope --hidden-dropout 0 --attention-dropout 0"
    return [TINY, model, as_in_megatron, "--tokenizer-model", bare, "--split 1 --data-path", two]


@pytest.fixture(scope="module")
def runs(folder, flags, on_all_chats, mtp):
    """All on one process, which then loads `transformers` only once."""
    saving = [*on_all_chats, "--save", folder / "run", "--load", folder / "run"]
    reworded = write_tokenizer(folder / "reworded", "Hi" + CHATML)
    halves = write_chats(folder / "a.jsonl", CHATS[:30]), write_chats(folder / "b.jsonl", CHATS[30:])
    blend = [*flags, "--split 8,2 --eval-iters 1 --eod-mask-loss --data-path 1", halves[0], "2", halves[1]]
    commands = {
        "first steps": [*saving, "--exit-interval 2"],
        "other template": [*saving, "--tokenizer-type HuggingFaceTokenizer --tokenizer-model", reworded],
        "resumed": saving,
        "blend": blend,
        "blend in single rows": [*blend, "--micro-batch-size 1"],
        "whole set": [*flags, "--skip-train --full-validation --valid-data-path", folder / "chats.jsonl"],
        "mtp packed": [*mtp, ONE_ROW],
        "mtp alone": [*mtp, "--seq-length 8 --micro-batch-size 2 --global-batch-size 2"],
        "flags": [TINY, MOCK, "--sft --reset-position-ids --sft-tokenizer-prompt-format nemotron-h-aligned"],
    }
    return dict(zip(commands, pretrain_each(commands.values(), check=False), strict=True))


def losses(run, name="lm loss"):
    assert run.status == 0, run.output
    return run.column(name)


def test_the_loss_is_that_of_transformers_and_survives_a_resume(runs, expected):
    assert losses(runs["first steps"]) + losses(runs["resumed"]) == expected


def test_a_resume_with_another_template_is_refused(runs):
    assert runs["other template"].status
    assert "The training data has other content" in runs["other template"].output


def test_a_blend_trains_and_validates_alike_for_any_micro_batch_size(runs):
    pairs, singles = runs["blend"], runs["blend in single rows"]
    assert losses(singles) == pytest.approx(losses(pairs), rel=1e-5)
    assert singles.evaluations == pytest.approx(pairs.evaluations, rel=1e-5)
    assert len(pairs.steps) == STEPS
    assert pairs.evaluations


@torch.no_grad()
def test_full_validation_counts_each_conversation_once(runs, model):
    loss, count, _ = alone(model, CHATS)
    run = runs["whole set"]
    assert list(run.evaluations.values()) == pytest.approx([loss.item() / count], rel=1e-5), run.output


@pytest.mark.more
def test_a_tuned_model_is_evaluated_on_conversations_without_the_flag(folder, runs):
    chats, output = folder / "chats.jsonl", folder / "losses.json"
    (run,) = launch(
        1, run_here, words("evaluate --load", folder / "run", "--data-path", chats, "--output", output)
    )
    assert not run.status, run.output
    answers = sum(label != -100 for _, labels in map(by_hand, CHATS) for label in labels)
    assert json.loads(output.read_text())[str(chats)]["tokens"] == answers


def test_multi_token_prediction_stays_in_its_conversation(runs):
    for name in ("lm loss", "mtp_1 loss", "mtp_2 loss"):
        assert losses(runs["mtp packed"], name) == pytest.approx(losses(runs["mtp alone"], name), rel=1e-5)


def test_flags_that_do_not_fit_are_refused(runs):
    for problem in ("--mock-data has no", "after each turn", "nemotron-h-aligned is not supported"):
        assert problem in runs["flags"].output


def test_an_export_keeps_the_template(folder, runs):
    main(words("convert --saver hf --load-dir", folder / "run", "--save-dir", folder / "exported"))
    ids, _ = HuggingFaceTokenizer(str(folder / "exported")).chat_template().tokenize(CHATS[0], None)
    assert ids.tolist() == by_hand(CHATS[0])[0]


@pytest.mark.more
def test_every_layout_has_the_loss_of_transformers(on_all_chats, expected, mtp, runs):
    layouts = [
        "--expert-model-parallel-size 2",
        "--tensor-model-parallel-size 2 --sequence-parallel",
        "--pipeline-model-parallel-size 2",
        "--context-parallel-size 2",
        "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
    ]
    commands = [[*on_all_chats, layout] for layout in layouts]
    *trained, split_mtp = pretrain_each([*commands, [*mtp, ONE_ROW, "--context-parallel-size 2"]], 2)
    for layout, run in zip(layouts, trained, strict=True):
        assert losses(run) == expected, layout
    assert losses(split_mtp, "mtp_2 loss") == pytest.approx(losses(runs["mtp alone"], "mtp_2 loss"), rel=1e-5)
