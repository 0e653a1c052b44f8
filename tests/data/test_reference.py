"""Files and samples equal those that Megatron-Core itself produced."""

import json
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from support.reference import REFERENCE, cases, load_case


@pytest.mark.parametrize("container", [torch.tensor, np.array, list])
def test_token_files_match_byte_for_byte(tmp_path, container):
    folder = REFERENCE / "data"
    for name, corpus in json.loads((folder / "corpora.json").read_text()).items():
        builder = IndexedDatasetBuilder(tmp_path / f"{name}.bin", dtype=getattr(np, corpus["dtype"]))
        for part in corpus.get("merged_from", []):
            builder.add_index(folder / part)
        for document in [] if "merged_from" in corpus else corpus["documents"]:
            for sequence in document:
                builder.add_item(container(sequence))
            builder.end_document()
        builder.finalize(tmp_path / f"{name}.idx")
        for file in f"{name}.bin", f"{name}.idx":
            assert (tmp_path / file).read_bytes() == (folder / file).read_bytes()


@pytest.mark.parametrize("mmap", [True, False])
def test_token_files_are_read(mmap):
    folder = REFERENCE / "data"
    for name, corpus in json.loads((folder / "corpora.json").read_text()).items():
        data = IndexedDataset(folder / name, mmap=mmap)
        edges = data.document_indices
        documents = [[part.tolist() for part in data[a:b]] for a, b in pairwise(edges)]
        assert documents == corpus["documents"]


@pytest.mark.parametrize("name", cases("data"))
def test_samples_and_indices(name, tmp_path):
    case, expected = load_case("data", name)
    settings = case["config"]
    for blend in filter(None, [settings.get("blend"), *settings.get("blend_per_split", [])]):
        blend[0] = [str(REFERENCE / "data" / prefix) for prefix in blend[0]]
    config = GPTDatasetConfig(**settings, tokenizer=SimpleNamespace(eod=case["eod"]), path_to_cache=tmp_path)
    for _cache in "cold", "warm":
        built = BlendedMegatronDatasetBuilder(GPTDataset, case["sizes"], lambda: True, config).build()
        splits = dict(zip(["train", "valid", "test"], built, strict=True))
        lengths = {split: None if data is None else len(data) for split, data in splits.items()}
        assert lengths == case["lengths"]
        for key, tensor in expected.items():
            split, field = key.split(".")
            if field.endswith("_index"):
                assert getattr(splits[split], field).tolist() == tensor.tolist(), key
            elif field != "index":
                got = torch.stack([splits[split][i][field] for i in expected[f"{split}.index"].tolist()])
                assert got.dtype == (torch.int64 if tensor.dtype == torch.int32 else tensor.dtype), key
                assert got.tolist() == tensor.tolist(), key
