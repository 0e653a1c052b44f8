"""Importing NVIDIA's checkpoints: five that Megatron-LM wrote, and other variants built by its rules."""

import argparse
import collections
import datetime
import io
import itertools
import json
import os
import pickle
import re
import shutil
import signal
import zipfile

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from conversions import (
    assert_bitwise,
    convert,
    our_logits,
    refusal,
    safetensors_in,
    their_logits,
    weights_of,
)

from megatron.core import dist_checkpointing
from support.reference import REFERENCE, load_case, relative_error

REFERENCES = ["torch_single", "torch_tp2_ep2", "torch_pp2", "torch_dist_single", "torch_dist_tp2_ep2"]
_LOCAL_EXPERT = r"\.local_experts\.(\d+)\."


def reference(case):
    """The case's settings as a namespace of the command line would hold them, its weights and its tensors."""
    description, tensors = load_case("gpt", case)
    config, model = description["config"], description["model"]
    args = {k: v for k, v in config.items() if k not in ("activation_func", "num_moe_experts")}
    args |= {
        k: v for k, v in model.items() if k in ("position_embedding_type", "rotary_base", "rotary_percent")
    }
    args |= {
        "num_experts": config.get("num_moe_experts"),
        "swiglu": config.get("gated_linear_unit", False),
        "bias_gelu_fusion": config.get("bias_activation_fusion", False),
        "group_query_attention": not config.get("multi_latent_attention") and "num_query_groups" in config,
        "untie_embeddings_and_output_weights": not model.get("share_embeddings_and_output_weights"),
        "max_position_embeddings": model["max_sequence_length"],
        "tokenizer_type": "NullTokenizer",
        "vocab_size": model["vocab_size"],
    }
    state = {k.removeprefix("state."): v for k, v in tensors.items() if k.startswith("state.")}
    return args, state, tensors


def stacked(state):
    """With the experts of a layer in one tensor."""
    experts = {}
    for key, tensor in state.items():
        if match := re.search(_LOCAL_EXPERT, key):
            experts.setdefault(key.replace(match[0], "."), {})[int(match[1])] = tensor
    others = {key: tensor for key, tensor in state.items() if ".local_experts." not in key}
    return others | {key: torch.stack([each[e] for e in sorted(each)]) for key, each in experts.items()}


def engine_names(state, args):
    """As Transformer Engine's layers name their norms."""
    renamed = {}
    for key, tensor in state.items():
        if args.get("multi_latent_attention"):
            key = re.sub(r"\.(q|kv)_layernorm\.", r".linear_\1_up_proj.layer_norm_", key)
        else:
            key = key.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
        if key.partition("pre_mlp_layernorm")[0] + "mlp.router.weight" not in state:
            key = key.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
        renamed[key.replace("mtp_model_layer", "transformer_layer")] = tensor
    return renamed


def slice_of(key, tensor, rank, ranks, gated):
    if "layer_norm" in key or "layernorm" in key:
        return tensor
    if re.search(r"(linear_proj|linear_fc2)\.weight", key):
        return tensor.chunk(ranks, 1)[rank]
    if "linear_fc1" in key and gated:
        return torch.cat([half.chunk(ranks)[rank] for half in tensor.chunk(2)])
    by_rows = (
        "word_embeddings|output_layer|linear_qkv|linear_fc1|_up_proj|kv_down_proj|eh_proj|softmax_offset"
    )
    return tensor.chunk(ranks)[rank] if re.search(by_rows, key) else tensor


def rank_state(state, args, layers, is_first, is_last, tp_rank, ep_rank):
    tp, etp = args["tensor_model_parallel_size"], args["expert_tensor_parallel_size"]
    per_rank, local = (args["num_experts"] or 0) // args["expert_model_parallel_size"], {}
    is_gated = args["swiglu"] or args.get("quick_geglu")
    if is_last and not is_first and "output_layer.weight" not in state:
        state = state | {"output_layer.weight": state["embedding.word_embeddings.weight"]}
    for key, tensor in state.items():
        if layer := re.match(r"decoder\.layers\.(\d+)\.", key):
            if int(layer[1]) not in layers:
                continue
            key = key.replace(layer[0], f"decoder.layers.{layers.index(int(layer[1]))}.")
        elif not (is_first if key.startswith("embedding") else is_last):
            continue
        if not (expert := re.search(_LOCAL_EXPERT, key)):
            local[key] = slice_of(key, tensor, tp_rank, tp, is_gated).clone()
        elif int(expert[1]) // per_rank == ep_rank:
            key = key.replace(expert[0], f".local_experts.{int(expert[1]) % per_rank}.")
            local[key] = slice_of(key, tensor, tp_rank % etp, etp, is_gated).clone()
    return local


def engine_experts(local):
    return {re.sub(_LOCAL_EXPERT + "(.+)", r".\2\1", key): tensor for key, tensor in local.items()}


def grouped_experts(local):
    grouped = {}
    for key, tensor in stacked(local).items():
        if match := re.search(r"\.experts\.linear_fc(\d)\.weight", key):
            key, flat = key.replace(match[0], f".experts.weight{match[1]}"), tensor.mT.flatten()
            tensor = flat.view(tensor.shape[2], -1) if match[1] == "1" else flat.view(-1, tensor.shape[1])
        grouped[key] = tensor
    return grouped


def legacy_model(local):
    names = {
        "linear_qkv": "query_key_value",
        "linear_proj": "dense",
        "pre_mlp_layernorm": "post_attention_norm",
    }
    names |= {"linear_fc1": "dense_h_to_4h", "linear_fc2": "dense_4h_to_h", "input_layernorm": "input_norm"}
    names |= {"final_layernorm": "final_norm"}
    model = {"embedding": {}, "encoder": {}}
    for key, tensor in local.items():
        root, *path = (names.get(word, word) for word in key.split("."))
        if root == "embedding":
            model["embedding"][path[0]] = {"weight": tensor}
        elif root == "decoder":
            model["encoder"][".".join(path)] = tensor
    return {"language_model": model, "word_embeddings_for_head": {"weight": local.get("output_layer.weight")}}


def write_ranks(root, args, state, tp=1, pp=1, vp=1, ep=1, etp=None, form=dict, **more):
    """The ranks of Megatron's default order that would write a file."""
    etp, folder = etp or tp, root / "iter_0000007"
    sizes = {"tensor_model": tp, "pipeline_model": pp, "expert_model": ep, "expert_tensor": etp}
    args = args | {f"{axis}_parallel_size": size for axis, size in sizes.items()}
    stages = [part.tolist() for part in torch.arange(args["num_layers"]).tensor_split(pp * vp)]
    for stage, rank in itertools.product(range(pp), range(max(tp, ep * etp))):
        tp_rank, ep_rank = rank % tp, rank // etp % ep
        content = {"args": argparse.Namespace(**args), "iteration": 7, "checkpoint_version": 3.0, **more}
        content["rng_state"] = [{"np_rng_state": numpy.random.RandomState(0).get_state()}]
        for chunk in range(vp):
            place = chunk * pp + stage
            local = rank_state(state, args, stages[place], place == 0, place == pp * vp - 1, tp_rank, ep_rank)
            content[f"model{chunk}" if vp > 1 else "model"] = form(local) | {
                "x._extra_state": io.BytesIO(b"1")
            }
        path = folder / (f"mp_rank_{tp_rank:02d}" + f"_{stage:03d}" * (pp > 1) + f"_{ep_rank:03d}" * (ep > 1))
        path.mkdir(parents=True)
        torch.save(content, path / "model_optim_rng.pt")
    (root / "latest_checkpointed_iteration.txt").write_text("7\n")
    return root


@pytest.mark.parametrize("name", REFERENCES)
def test_what_megatron_wrote_imports_exactly(name, tmp_path):
    _, state, tensors = reference("mixtral")
    output = convert(REFERENCE / f"checkpoint/{name}", tmp_path / "core", "--loader core --verify")
    assert "checked the writing" in output
    assert_bitwise(weights_of(tmp_path / "core"), stacked(state))
    assert (
        relative_error(our_logits(tmp_path / "core", tokens=tensors["tokens"].long()), tensors["logits"])
        < 2e-5
    )


def test_megatrons_checkpoint_goes_straight_to_hugging_face(tmp_path):
    source, tensors = REFERENCE / "checkpoint/torch_dist_tp2_ep2", reference("mixtral")[2]
    assert "MixtralForCausalLM" in convert(source / "iter_0000010", tmp_path / "hf", "--saver hf --verify")
    assert relative_error(their_logits(tmp_path / "hf", tensors["tokens"].long()), tensors["logits"]) < 2e-5


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ("mixtral", {"tp": 2, "pp": 2, "ep": 2, "form": engine_experts}),
        ("mixtral", {"tp": 2, "ep": 2, "form": grouped_experts}),
        ("mixtral", {"tp": 2, "ep": 4, "etp": 1}),
        ("shared_expert_qk_norm", {"tp": 2, "pp": 2, "vp": 2, "ep": 2}),
        ("shared_expert_qk_norm", {"pp": 3}),
        ("mla_yarn", {"tp": 2, "ep": 2}),
        ("mla_mtp", {"tp": 2, "pp": 2, "form": engine_experts}),
        ("llama_qkv_bias_partial_rope", {"tp": 2}),
        ("gpt2", {"tp": 2, "pp": 2}),
        ("gpt2", {"tp": 2, "pp": 2, "form": legacy_model}),
    ],
)
def test_every_layout_and_implementation_of_the_torch_format(case, layout, tmp_path):
    args, state, tensors = reference(case)
    named = state if layout.get("form") is legacy_model else engine_names(state, args)
    convert(write_ranks(tmp_path / "theirs", args, named, **layout), tmp_path / "core")
    assert_bitwise(weights_of(tmp_path / "core"), stacked(state))
    assert (
        relative_error(our_logits(tmp_path / "core", tokens=tensors["tokens"].long()), tensors["logits"])
        < 2e-5
    )


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("case", ["shared_expert_qk_norm", "mla_mtp"])
def test_torch_dist_with_numbered_layers_an_optimizer_and_common_pt(case, tmp_path):
    args, state, _ = reference(case)
    folder = tmp_path / "theirs/release"
    keys = {
        k.replace(".experts.", ".experts.experts."): v for k, v in stacked(engine_names(state, args)).items()
    }
    keys["optimizer.state.exp_avg.output_layer.weight"] = torch.ones(3)
    keys["chained_1.optimizer.distributed.dp_group_idx_0.gbuf_idx_0.exp_avg"] = torch.ones(3)
    dcp.save(keys | {"rng_state/shard_0.0_1.1": io.BytesIO(b"1")}, checkpoint_id=folder)
    torch.save({"args": argparse.Namespace(**args), "checkpoint_version": 3.0}, folder / "common.pt")
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    (folder.parent / "latest_checkpointed_iteration.txt").write_text("release")
    convert(folder.parent, tmp_path / "core")
    assert_bitwise(weights_of(tmp_path / "core"), stacked(state))


@pytest.mark.parametrize(
    ("has_biases", "layout"),
    [(True, {"tp": 2, "ep": 2, "form": engine_experts}), (False, {"tp": 2, "form": grouped_experts})],
)
def test_sinks_the_output_gate_quick_geglu_latent_experts_and_quantiles(has_biases, layout, tmp_path):
    args = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 4, "kv_channels": 6, "swiglu": False}
    args |= {"group_query_attention": True, "num_query_groups": 2, "max_position_embeddings": 32}
    args |= {"normalization": "RMSNorm", "position_embedding_type": "rope", "add_bias_linear": has_biases}
    args |= {"num_experts": 4, "moe_ffn_hidden_size": 10, "tokenizer_type": "NullTokenizer", "vocab_size": 50}
    new = {"softmax_type": "learnable", "attention_output_gate": True, "moe_latent_size": 8}
    new |= {"quick_geglu": True, "glu_linear_offset": 1.0, "activation_func_clamp_value": 7.0}
    new |= {"moe_router_load_balancing_type": "quantile_balancing"}
    linears = {"self_attention.linear_qkv": (72, 16), "self_attention.linear_proj": (16, 24)}
    linears |= {"mlp.router": (4, 16), "mlp.fc1_latent_proj": (8, 16), "mlp.fc2_latent_proj": (16, 8)}
    for expert in range(4):
        linears[f"mlp.experts.local_experts.{expert}.linear_fc1"] = 20, 8
        linears[f"mlp.experts.local_experts.{expert}.linear_fc2"] = 8, 10
    layer = {f"{name}.weight": shape for name, shape in linears.items()}
    layer |= {f"{name}.bias": shape[:1] for name, shape in linears.items() if has_biases}
    layer |= {"self_attention.core_attention.softmax_offset": (4,), "mlp.router.qb_beta": (4,)}
    layer |= {"input_layernorm.weight": (16,), "pre_mlp_layernorm.weight": (16,)}
    shapes = {f"decoder.layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= {"embedding.word_embeddings.weight": (50, 16), "decoder.final_layernorm.weight": (16,)}
    state = {name: torch.randn(shape) for name, shape in shapes.items()}
    convert(write_ranks(tmp_path / "theirs", args | new, state, **layout), tmp_path / "core")
    assert_bitwise(weights_of(tmp_path / "core"), stacked(state))
    saved = dist_checkpointing.load_common_state_dict(tmp_path / "core/iter_0000000")["args"]
    assert {name: saved[name] for name in new} == new


def test_latent_attention_is_imported_with_the_rounding_that_megatron_ran(tmp_path):
    args, state, _ = reference("mla_yarn")
    name = "yarn_correction_range_round_to_int"
    convert(write_ranks(tmp_path / "theirs", args | {name: False}, state), tmp_path / "core")
    assert dist_checkpointing.load_common_state_dict(tmp_path / "core/iter_0000000")["args"][name]


def test_without_a_tracker_the_newest_iteration_is_taken(tmp_path):
    args, state, _ = reference("gpt2")
    source = write_ranks(tmp_path / "theirs", args, state)
    (source / "latest_checkpointed_iteration.txt").unlink()
    [newest] = source.glob("iter_*")
    shutil.copytree(newest, source / "iter_0000000")
    assert f"from {newest}" in convert(source, tmp_path / "newest")
    assert "iter_0000000 in" in convert(source, tmp_path / "first", "--ckpt-step 0")


def test_padding_is_dropped_where_the_true_size_is_known(tmp_path):
    args, state, _ = reference("mixtral")
    source = write_ranks(tmp_path / "null", args | {"vocab_size": 50}, state, tp=2)
    convert(source, tmp_path / "hf", "--saver hf")
    assert torch.equal(safetensors_in(tmp_path / "hf")["lm_head.weight"], state["output_layer.weight"][:50])
    absent = {"tokenizer_type": "GPTSentencePieceTokenizer", "tokenizer_model": str(tmp_path / "gone.model")}
    source = write_ranks(tmp_path / "absent", args | absent, state, tp=2)
    (tmp_path / "vocab.json").write_text(json.dumps({str(n): n for n in range(41)}))
    for rows, flags in (
        (64, []),
        (45, ["--true-vocab-size 45"]),
        (41, ["--vocab-file", tmp_path / "vocab.json"]),
    ):
        assert "not here" in convert(source, tmp_path / str(rows), *flags)
        stored = dist_checkpointing.load_tensors_metadata(tmp_path / f"{rows}/iter_0000000")
        assert stored["output_layer.weight"].shape[0] == rows
    assert "65 tokens" in refusal(source, tmp_path / "core", "--true-vocab-size 65")


def test_settings_that_are_not_implemented_are_refused_by_name(tmp_path):
    args, state, _ = reference("gpt2")
    changes = {"apply_residual_connection_post_layernorm": True, "no_rope_freq": 4}
    changes |= {"glu_linear_offset": 1.0, "swiglu": True}
    message = refusal(write_ranks(tmp_path / "theirs", args | changes, state), tmp_path / "core")
    assert all(name in message for name in changes)


@pytest.mark.parametrize(
    ("name", "damaged", "named"),
    [
        ("torch_pp2", "mp_rank_00_001", "decoder.layers.1.input_layernorm.weight is missing"),
        ("torch_tp2_ep2", "mp_rank_01_001", "(expert 4) has shape (16, 32), not (32, 32)"),
        (
            "torch_tp2_ep2",
            "mp_rank_01_001/model_optim_rng.pt",
            "mp_rank_01_001/model_optim_rng.pt is unreadable",
        ),
        ("torch_dist_tp2_ep2", "__3_0.distcp", "__3_0.distcp is unreadable"),
        ("torch_dist_single", ".metadata", ".metadata is unreadable"),
    ],
)
def test_a_lost_folder_or_a_cut_file_is_named(name, damaged, named, tmp_path):
    source = tmp_path / "theirs"
    shutil.copytree(REFERENCE / f"checkpoint/{name}", source, copy_function=shutil.copyfile)
    for folder in filter(os.path.isdir, source.rglob("*")):
        folder.chmod(0o755)
    path = source / "iter_0000010" / damaged
    shutil.rmtree(path) if path.is_dir() else os.truncate(path, path.stat().st_size // 2)
    assert named in refusal(source, tmp_path / "core")


@pytest.mark.parametrize("lost", [["metadata.json"], ["metadata.json", ".metadata"]])
def test_an_unfinished_torch_dist_save_is_not_taken_for_a_damaged_one_of_ours(lost, tmp_path):
    source = REFERENCE / "checkpoint/torch_dist_single/iter_0000010"
    shutil.copytree(source, tmp_path / "theirs/iter_0000010", ignore=shutil.ignore_patterns(*lost))
    (tmp_path / "theirs/iter_0000010").chmod(0o755)
    message = refusal(tmp_path / "theirs", tmp_path / "core")
    assert "has no metadata.json" in message and "checksums.json" not in message


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_in_a_pickle_runs(tmp_path):
    args, state, _ = reference("gpt2")
    code = MakesAFolder(tmp_path / "ran")
    write_ranks(tmp_path / "torch", args, state, extra=code)
    (tmp_path / "dist").mkdir()
    (tmp_path / "dist/metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    (tmp_path / "dist/.metadata").write_bytes(pickle.dumps(code))
    for source in "torch", "dist":
        assert "posix.mkdir, which a checkpoint may not contain" in refusal(
            tmp_path / source, tmp_path / "core"
        )
    assert not (tmp_path / "ran").exists()


def test_settings_of_classes_on_the_allow_list_do_not_stand_in_the_way(tmp_path):
    args, state, _ = reference("gpt2")
    args |= {
        "activation": torch.nn.functional.silu,
        "counts": collections.defaultdict(int, seen=1),
        "exit_signal": signal.SIGTERM,
        "folder": tmp_path,
        "others": [frozenset({1}), {2}, range(3), slice(4), b"", numpy.float32(5), torch.device("cpu")],
        "timeout": datetime.timedelta(minutes=1),
    }
    parameters = {"form": lambda local: {key: torch.nn.Parameter(value) for key, value in local.items()}}
    convert(write_ranks(tmp_path / "theirs", args, state, **parameters), tmp_path / "core")
    assert_bitwise(weights_of(tmp_path / "core"), stacked(state))


@pytest.mark.parametrize(
    ("compression", "byteorder", "named"),
    [
        (zipfile.ZIP_DEFLATED, b"little", "it is compressed"),
        (zipfile.ZIP_STORED, b"little", "repacked"),
        (zipfile.ZIP_STORED, b"big", "big-endian"),
    ],
)
def test_an_archive_that_would_be_misread_is_refused(compression, byteorder, named, tmp_path):
    args, state, _ = reference("gpt2")
    [path] = write_ranks(tmp_path / "theirs", args, state).rglob("*.pt")
    with (
        zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old,
        zipfile.ZipFile(path, "w", compression) as new,
    ):
        for name in old.namelist():
            new.writestr(name, byteorder if name.endswith("/byteorder") else old.read(name))
    assert named in refusal(tmp_path / "theirs", tmp_path / "core")
