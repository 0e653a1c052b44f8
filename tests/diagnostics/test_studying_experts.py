"""`megatron experts`: its counts against transformers and planted routers, its files, and its page."""

import errno
import json
import os
import shutil
from collections import Counter
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import torch
from pages import Page

from megatron._tools import _trained
from megatron._tools.experts import measures, samples, token_texts
from megatron._tools.experts.choices import Choices
from megatron.core.tokenizers._libraries import GPT2BPETokenizer, SentencePieceTokenizer
from megatron.core.transformer.moe.router import TopKRouter
from support import token_files
from support.trainer import MOE, pretrain_each, run_here, words


class Planted(TopKRouter):
    def choose(self, logits):
        experts = torch.tensor([1, 3]).expand(len(logits), 2)
        return experts, logits.softmax(-1).gather(1, experts)


class Greedy(TopKRouter):
    """Expert 0 gets every token, and in a pass of one short sample the others do too."""

    def routing(self, logits, padding_mask=None):
        probs = logits.flatten(0, -2).softmax(-1)
        is_chosen = (torch.arange(4) < (4 if len(probs) < 16 else 1)).expand_as(probs)
        return probs * is_chosen, is_chosen


@pytest.fixture(scope="module")
def folder(tiny_moe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    unbalanced = f"{tiny_moe} --moe-aux-loss-coeff 0"
    runs = {
        "plain": f"{tiny_moe} --save-interval 2",
        "dense": tiny_moe.replace(MOE, ""),
        "wide": f"{tiny_moe} --num-experts 200 --metrics-file {folder / 'wide.jsonl'}",
        "sinkhorn": f"{unbalanced} --moe-router-load-balancing-type sinkhorn --moe-layer-freq [0,1]",
        "bias": f"{unbalanced} --moe-router-enable-expert-bias --moe-router-score-function sigmoid "
        "--moe-router-bias-update-rate 0.01 --moe-expert-capacity-factor 0.5 --bf16",
        "quantiles": f"{unbalanced} --moe-router-load-balancing-type quantile_balancing --moe-latent-size 8",
        "mtp": f"{tiny_moe} --mtp-num-layers 2 --position-embedding-type rope",
        "documents": f"{tiny_moe} --dataloader-inter-document-masking",
        "Planted": f"{tiny_moe} --moe-router-class {__name__}:Planted",
        "Greedy": f"{unbalanced} --moe-router-class {__name__}:Greedy",
    }
    pretrain_each([(flags, "--save", folder / name) for name, flags in runs.items()])
    token_files.write(folder / "data", np.random.default_rng(0).integers(0, 20, (101, 4)))
    return folder


def experts(*flags, check=True):
    run = run_here(words("experts", *flags))
    assert bool(run.status) != check, run.output
    return run.output


def study(folder, name, *flags):
    experts("--load", folder / name, "--data-path", folder / "data", *flags)
    return json.loads((folder / name / "experts.json").read_text())


def planted(monkeypatch, plant):
    """Call `plant` on each model that the tool loads."""
    load = _trained.Trained.load_model

    def load_and_plant(trained):
        model = load(trained)
        plant(model)
        return model

    monkeypatch.setattr(_trained.Trained, "load_model", load_and_plant)


def mixtral(seed, root):
    """Import a random one, and return it too."""
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = MixtralConfig(**sizes, vocab_size=30, num_hidden_layers=2, initializer_range=0.3)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = MixtralForCausalLM(config).eval()
    model.save_pretrained(root / f"hf{seed}")
    run = run_here(
        words("convert --loader hf --load-dir", root / f"hf{seed}", "--save-dir", root / str(seed))
    )
    assert run.status == 0, run.output
    return model


@torch.no_grad()
def their_choices(model, stream, layer):
    windows = torch.tensor(stream).split(24)
    logits = [model(ids[None], output_router_logits=True).router_logits[layer] for ids in windows]
    return [set(pair) for pair in torch.cat(logits).topk(2).indices.tolist()]


def test_an_imported_models_counts_are_those_of_transformers(tmp_path):
    pytest.importorskip("transformers")
    first, second = mixtral(1, tmp_path), mixtral(2, tmp_path)
    random = np.random.default_rng(0)
    streams = random.integers(0, 12, 307), random.integers(8, 30, 200)
    paths = [
        token_files.write(tmp_path / f"set{n}", np.split(ids, [5, 5, 90])) for n, ids in enumerate(streams)
    ]
    flags = "--seq-length 24 --compare", tmp_path / "2", "--output", tmp_path / "out.json"
    assert "all 507 tokens" in experts("--load", tmp_path / "1", "--data-path", *paths, *flags)
    layers, ids = json.loads((tmp_path / "out.json").read_text())["layers"], np.concatenate(streams)
    assert [layer["layer"] for layer in layers] == [0, 1]
    for number, layer in enumerate(layers):
        by_set = [their_choices(first, stream, number) for stream in streams]
        ours = [*by_set[0], *by_set[1]]
        theirs = [pair for stream in streams for pair in their_choices(second, stream, number)]
        assert layer["load_by_data_set"] == [[sum(e in c for c in own) for e in range(8)] for own in by_set]
        assert layer["co_activation"] == [
            [sum({i, j} <= c for c in ours) for j in range(8)] for i in range(8)
        ]
        assert layer["load"] == np.diag(layer["co_activation"]).tolist()
        common = sum(len(a & b) for a, b in zip(ours, theirs, strict=True))
        assert layer["agreement"]["same"] == common / (2 * 507) < layer["agreement"]["renumbered"]
        counts = Counter((expert, token) for token, pair in zip(ids, ours, strict=True) for expert in pair)
        typical = [(expert, token) for expert, own in enumerate(layer["typical_tokens"]) for token in own]
        assert typical and all(t["count"] == counts[e, t["id"]] for e, t in typical)
        assert all(t["occurrences"] == np.sum(ids == t["id"]) for _, t in typical)
    assert run_here(words("report", tmp_path / "1")).status == 0  # It has no metrics.
    assert "Co-activation" in Page(tmp_path / "1/report.html").text


@pytest.mark.parametrize(("name", "layers"), [("sinkhorn", [1]), ("bias", [0, 1]), ("quantiles", [0, 1])])
def test_offsets_and_biases_count_and_nothing_is_dropped(folder, monkeypatch, name, layers):
    with_it, without = Counter(), Counter()

    def count(router, inputs):
        logits = (inputs[0] @ router.weight.T + router.bias).flatten(0, 1)
        if name == "bias":
            scores = logits.sigmoid() + router.expert_bias
        else:
            scores = logits + (router.sinkhorn_offsets if name == "sinkhorn" else -router.qb_beta)
        for counter, values in ((with_it, scores), (without, logits)):
            counter.update((router.layer_number - 1, e) for e in values.topk(2).indices.flatten().tolist())

    planted(
        monkeypatch,
        lambda m: [m.decoder.layers[n].mlp.router.register_forward_pre_hook(count) for n in layers],
    )
    found = {layer["layer"]: layer["load"] for layer in study(folder, name)["layers"]}
    assert found == {layer: [with_it[layer, expert] for expert in range(4)] for layer in layers}
    assert with_it != without


def test_a_prediction_layers_choices_belong_to_the_token_that_it_embeds(folder, monkeypatch):
    def route_by_the_embedding_alone(model):
        for depth in model.mtp.layers:
            depth.eh_proj.weight[:, 32:] = 0
            depth.mtp_model_layer.self_attention.linear_proj.weight.zero_()

    planted(monkeypatch, route_by_the_embedding_alone)
    layers = study(folder, "mtp")["layers"]
    expected = [(False, 404), (False, 404), (True, 404 - 26), (True, 404 - 2 * 26)]
    assert [(layer["is_mtp"], layer["tokens"]) for layer in layers] == expected
    for layer in layers[2:]:
        typical = [token for own in layer["typical_tokens"] for token in own]
        assert len(typical) > 8 and all(token["count"] == token["occurrences"] for token in typical)


def test_documents_are_kept_apart_if_they_were_in_training(folder):
    def same_as_alone(name):
        return study(folder, name)["layers"] == study(folder, name, "--seq-length 4")["layers"]

    assert same_as_alone("documents") and not same_as_alone("plain")


def test_routers_of_your_own_are_counted_and_compared_with_ours(folder):
    refusal = experts("--load", folder / "Planted", "--data-path", folder / "data", check=False)
    assert "--moe-router-class" in refusal and "never causes an import" in refusal
    usual = study(folder, "plain")["layers"][0]["load"]
    flags = f"--moe-router-class {__name__}:Planted --compare", folder / "plain"
    layer = study(folder, "Planted", *flags)["layers"][0]
    assert layer["load"] == [0, 404, 0, 404] and layer["dead_experts"] == [0, 2]
    assert layer["typical_tokens"] == [[]] * 4
    assert layer["agreement"]["same"] == pytest.approx(layer["agreement"]["by_chance"])
    assert layer["agreement"]["same"] == (usual[1] + usual[3]) / 808
    greedy = study(folder, "Greedy", f"--moe-router-class {__name__}:Greedy")["layers"][0]
    assert greedy["load"] == [404, 4, 4, 4]


def test_more_experts_than_a_byte_can_number_are_told_apart(folder):
    for layer in study(folder, "wide")["layers"]:
        assert sum(layer["load"]) == 808 and any(layer["load"][128:])
        assert np.sum(layer["co_activation"], 1).tolist() == [2 * load for load in layer["load"]]


def test_a_typical_token_is_not_merely_frequent():
    everywhere, mostly, only, rare = 7, 2**30, 5, 6
    counts = {(everywhere, 0): 1000, (everywhere, 1): 1000, (mostly, 1): 80, (mostly, 0): 20}
    counts |= {(only, 1): 50, (rare, 1): 2, (9, 0): 112}
    ids, chosen = np.repeat(list(counts), list(counts.values()), 0).T
    found = measures.typical_tokens(ids, chosen[:, None], np.bincount(chosen, minlength=3), str)
    assert [[token.id for token in own] for own in found] == [[9], [only, mostly], []]


def test_renumbered_experts_agree_fully():
    chosen = np.random.default_rng(0).random((500, 4)).argsort(1)[:, :2]
    everywhere = np.ones(500, bool)
    for numbers in map(np.array, permutations(range(4))):
        found = measures.agreement(Choices(chosen, everywhere), Choices(numbers[chosen], everywhere), 4)
        assert found.renumbered == 1 and (found.same == 1) == (list(numbers) == [0, 1, 2, 3])


def test_a_large_set_is_sampled_evenly_and_weights_share_the_tokens(tmp_path):
    prefix = str(token_files.write(tmp_path / "counting", np.split(np.arange(10_000), [3, 3, 4567])))
    data = samples.read(["3", prefix, "1", prefix], 130, 10, 10_000)
    assert [(own.tokens, own.total_tokens) for own in data.sets] == [(90, 10_000), (30, 10_000)]
    assert [list(s.ids) for s in data.samples[9:]] == [list(range(n, n + 10)) for n in (1660, 5000, 8330)]
    assert [list(s.ids) for s in samples.read([prefix], 2, 10, 10_000).samples] == [[5000, 5001]]


def test_tokens_are_shown_as_in_mid_sentence_and_parts_of_characters_as_bytes(tmp_path):
    pytest.importorskip("tokenizers")
    (tmp_path / "vocab").write_text(json.dumps({"Ġthe": 0, "Ċ": 1, "âĢ": 2, "Ã©": 3}))
    (tmp_path / "merges").write_text("")
    bpe = GPT2BPETokenizer(tmp_path / "vocab", tmp_path / "merges")
    assert [token_texts.of(bpe, token) for token in range(4)] == [" the", "\n", "\\xe2\\x80", "é"]
    settings = {"vocab_size": 280, "hard_vocab_limit": False, "byte_fallback": True, "model_type": "bpe"}
    lines = iter(["the cat the hat"] * 9)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_prefix=tmp_path / "sp", minloglevel=2, **settings
    )
    pieces = (model := SentencePieceTokenizer(tmp_path / "sp.model")).pieces()
    shown = [token_texts.of(model, pieces.index(piece)) for piece in ("▁the", "at", "<0xE2>", "</s>")]
    assert shown == [" the", "at", "<0xE2>", "</s>"]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def run(folder, tmp_path):
    return shutil.copytree(folder / "plain", tmp_path / "run", ignore=shutil.ignore_patterns("experts.json"))


def test_the_report_finds_the_study_and_its_tokens_and_names_stay_text(folder, run, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(token_texts, "of", lambda _, token: "</code><script>$\\x{$\x1b\u202e\u6f22")
    documents = np.random.default_rng(0).integers(0, 9, (9, 99))
    hostile = token_files.write(tmp_path / "<img src=x>$_$\x1b\udcff", documents)
    before = contents(run)
    output = experts(
        "--load", run / "iter_0000004", "--data-path", folder / "data", hostile, "--compare", run
    )
    assert contents(run).items() > before.items() and contents(run).keys() - before == {Path("experts.json")}
    assert run_here(words("report", run)).status == 0
    page = Page(run / "report.html")
    assert not {"script", "img"} & {*page.tags} and page.tags.count("details") == 2
    assert all(title in page.text for title in ("Load by layer", "Load by data set", "Co-activation", "Loss"))
    for text in (output, page.text):
        assert (
            "<img src=x>$_$\\x1b\\udcff" in text
            and "\\x1b\\u202e\u6f22" in text
            and "</code><script>" in text
        )
        assert "100.0% of the choices" in text and not {*"\x1b\u202e"} & {*text}

    shutil.copy(run / "iter_0000002/checksums.json", run / "iter_0000004")
    assert "about another checkpoint" in run_here(words("report", run)).output
    assert "details" not in Page(run / "report.html").tags
    (run / "experts.json").write_text((run / "experts.json").read_text()[:-9])
    assert "experts.json is not what `megatron experts` writes" in run_here(words("report", run)).output


@pytest.mark.more
def test_the_report_finds_the_study_from_a_metrics_file_elsewhere(folder):
    pytest.importorskip("matplotlib")
    study(folder, "wide")
    assert run_here(words("report", folder / "wide.jsonl")).status == 0
    assert "What the routers learned" in Page(folder / "report.html").text


def test_a_read_only_run_works_with_an_output(folder, run, tmp_path, monkeypatch):
    def open_but_not_for_writing(path, mode="r", *more, open=Path.open, **keywords):  # Root ignores modes.
        if run in path.parents and "r" not in mode:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return open(path, mode, *more, **keywords)

    monkeypatch.setattr(Path, "open", open_but_not_for_writing)
    flags, before = ("--load", run, "--data-path", folder / "data", "--compare-step 2"), contents(run)
    assert "nothing was written; give --output" in experts(*flags)
    assert "warning" not in experts(*flags, "--output", tmp_path / "new/out.json") and contents(run) == before
    found = json.loads((tmp_path / "new/out.json").read_text())
    assert found["compared_with"]["iteration"] == 2 and 0.5 < found["layers"][0]["agreement"]["same"] < 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--load {folder}/dense", "is dense"),
        ("--compare {folder}/dense", "is dense"),
        ("--compare {folder}/wide", "differ in --num-experts (4 and 200)"),
        ("--compare {folder}/sinkhorn", "the layers that are dense ([] and [0])"),
        ("--compare {run}/nothing", "--compare {run}/nothing holds no checkpoint"),
        ("--compare-step 3", "holds 2, 4"),
        ("--data-path {folder}/nothing", "Cannot find"),
        ("--data-path {run}/../foreign", "token id 100, outside"),
        ("--data-path {run}/../empty", "holds no tokens"),
        ("--data-path 0 {folder}/data", "above 0"),
        ("--data-path {folder}/data {folder}/data --max-tokens 1", "leaves no token"),
        ("--seq-length 17", "exceed the 16 positions"),
        ("--output {run}/iter_0000002/checksums.json", "inside the checkpoint"),
        ("--output {run}/metrics.jsonl", "holds something else"),
        ("--output {run}/metrics.jsonl/out.json", "Cannot write --output"),
        ("--output {run}", "is not a file"),
    ],
)
def test_bad_input_is_named_and_nothing_is_lost(folder, run, flags, message):
    token_files.write(run.parent / "foreign", [[1, 100]])
    token_files.write(run.parent / "empty", [[]])
    (run / "earlier.json").write_text("{}")
    before, usual = contents(run), f"--load {run} --data-path {folder}/data --output {run}/earlier.json"
    assert message.format(run=run) in experts(usual, flags.format(folder=folder, run=run), check=False)
    assert contents(run) == before


def test_a_model_that_padded_its_experts_to_capacity_can_be_studied_and_sampled(tiny_moe, tmp_path):
    capacity = "--moe-expert-capacity-factor 0.5 --moe-pad-expert-input-to-capacity"
    pretrain_each([(tiny_moe, capacity, "--save", tmp_path / "padded")])
    token_files.write(tmp_path / "data", [range(16)])
    found = study(tmp_path, "padded")
    assert {sum(layer["load"]) for layer in found["layers"]} == {16 * found["top_k"]}
    sampled = run_here(words("generate --max-new-tokens 1 --load", tmp_path / "padded"))
    assert sampled.status == 0, sampled.output
