"""Sample order, padding, caches and damaged files."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from megatron.core._base.errors import ConfigError, UserError
from megatron.core.datasets._samplers import sample_numbers
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from megatron.core.datasets.utils import Split, compile_helpers, get_blend_from_list
from megatron.core.tokenizers import MegatronTokenizer
from megatron.core.utils import get_batch_on_this_cp_rank
from support import token_files
from support.ranks import launch

CORPUS = [[100 * i + j for j in range(i + 3)] for i in range(6)]


def write(prefix, sequences=CORPUS):
    return str(token_files.write(prefix, sequences))


def build(paths, sizes=(10, 0, 0), **settings):
    defaults = {"random_seed": 1234, "sequence_length": 4, "split": "1", "tokenizer": SimpleNamespace(eod=0)}
    config = GPTDatasetConfig(blend=get_blend_from_list(paths), **defaults | settings)
    return BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: True, config).build()


def texts(dataset):
    return [[*dataset[i]["tokens"].tolist(), dataset[i]["labels"][-1].item()] for i in range(len(dataset))]


def train_texts(prefix, **settings):
    return texts(build([prefix], **settings)[0])


def test_megatron_check_values(tmp_path):
    a, b = write(tmp_path / "a"), write(tmp_path / "b", [[t + 1000 for t in s] for s in CORPUS])
    train = build([a])[0]
    assert train.document_index.tolist() == [2, 1, 5, 0, 4, 3, 0, 4, 3, 2, 5, 1]
    assert train.shuffle_index.tolist() == [1, 0, 3, 5, 2, 7, 4, 6, 11, 14, 10, 9, 15, 13, 12, 8]
    blend = build(["0.3", a, "0.7", b])[0]
    assert [blend[i]["dataset_id"] for i in range(10)] == [1, 0, 1, 1, 0, 1, 1, 0, 1, 1]
    assert [text[0] for text in texts(blend)[:3]] == [1400, 400, 1200]


def test_without_the_extra_token_the_last_position_has_no_loss(tmp_path):
    prefix = write(tmp_path / "a")
    train = build([prefix], (11, 0, 0), sequence_length=3, add_extra_token_to_sequence=False)[0]
    stream = [token for number in train.document_index for token in CORPUS[number]]
    assert len(train) * 3 == len(stream) == 33  # One epoch is enough, and all of it is used.
    for item, sample in enumerate(train.shuffle_index):
        window = stream[3 * sample : 3 * sample + 3]
        assert train[item]["tokens"].tolist() == window
        assert train[item]["labels"].tolist() == [*window[1:], 0]
        assert train[item]["loss_mask"].tolist() == [1, 1, 0]
    assert not train[None]["loss_mask"].any()


@pytest.mark.parametrize("seed", range(20))
def test_samples_are_windows_of_the_joined_sequences(tmp_path, seed):
    random = np.random.default_rng(seed)
    sequences = [random.integers(0, 99, random.choice([0, 1, 2, 30])) for _ in range(12)] + [[7]]
    length, wanted = random.integers(1, 20), random.integers(1, 60)
    prefix = write(tmp_path / "a", sequences)
    train = build([prefix], [wanted, 0, 0], sequence_length=length, mmap_bin_files=seed % 2)[0]
    stream = [token for i in train.document_index for token in sequences[i]]
    assert wanted <= len(train) == (len(stream) - 1) // length
    assert sorted(train.shuffle_index) == list(range(len(train)))
    assert texts(train) == [stream[j * length : (j + 1) * length + 1] for j in train.shuffle_index]


def test_positions_past_32_bits():
    class OnlyLengths:
        sequence_lengths = np.full(9, 2**30 + 1, np.int32)

        def __len__(self):
            return 9

    config = GPTDatasetConfig(1, 2**28, tokenizer=SimpleNamespace(eod=0))
    rows = GPTDataset(OnlyLengths(), None, np.arange(9), 50, Split.train, config).sample_index
    assert rows.tolist() == [list(divmod(j * 2**28, 2**30 + 1)) for j in range(73)]


def test_quick_start_mock_data_through_a_data_loader():
    compile_helpers()
    tokenizer = MegatronTokenizer.from_pretrained(metadata_path={"library": "null-text"}, vocab_size=64)
    config = GPTDatasetConfig(random_seed=0, sequence_length=512, tokenizer=tokenizer)
    train, _, _ = BlendedMegatronDatasetBuilder(MockGPTDataset, [9, None, None], lambda: True, config).build()
    loader = torch.utils.data.DataLoader(
        train, 8, sampler=range(8), num_workers=1, generator=torch.Generator()
    )
    (batch,) = loader
    assert batch["attention_mask"].shape == (8, 1, 512, 512)
    tokens, labels = batch["tokens"], batch["labels"]
    assert ((labels == (tokens + 1) % 64) | (labels == 63) | ((tokens == 63) & (labels == 1))).all()


def test_a_pickled_dataset_reopens_its_files(tmp_path):
    train = build([write(tmp_path / "a")])[0]
    saved = pickle.dumps(train)
    assert texts(pickle.loads(saved)) == texts(train)
    write(tmp_path / "a", CORPUS * 2)
    with pytest.raises(UserError, match="rewritten"):
        pickle.loads(saved)


@pytest.mark.parametrize("rewritten", [CORPUS * 3, CORPUS[::-1]])
def test_the_cache_follows_the_content(tmp_path, rewritten):
    train_texts(write(tmp_path / "a"))
    assert train_texts(write(tmp_path / "a", rewritten)) == train_texts(write(tmp_path / "fresh", rewritten))


def test_the_cache_is_reused_and_repaired(tmp_path):
    expected = train_texts(write(tmp_path / "a"))
    files = {path: path.stat().st_ino for path in (tmp_path / "a/cache/GPTDataset_indices").iterdir()}
    assert len(files) == 2
    train_texts(tmp_path / "a")
    assert files == {path: path.stat().st_ino for path in files}
    for path in files:
        good = path.read_bytes()
        for damaged in b"", good[:-4], good[:-4] + b"\x01\x01\0\0":
            path.write_bytes(damaged)
            assert train_texts(tmp_path / "a") == expected
            assert path.read_bytes() == good or (path.suffix == ".json" and json.loads(path.read_bytes()))


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "a").touch()  # Unlike permissions, a file in the folder's place stops root too.
    assert train_texts(write(tmp_path / "a")) == train_texts(write(tmp_path / "b"))


def test_racing_builders_agree(tmp_path):
    expected = train_texts(write(tmp_path / "a"))
    shutil.rmtree(tmp_path / "a")
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(train_texts, [tmp_path / "a"] * 16)) == [expected] * 16
    assert not list(tmp_path.rglob("*.partial"))


def _with_own_cache(prefix):
    return train_texts(prefix, path_to_cache=f"{prefix}-{torch.distributed.get_rank()}")


def test_ranks_need_not_share_a_cache(tmp_path):
    prefix = write(tmp_path / "a")
    assert launch(2, _with_own_cache, prefix) == [train_texts(prefix)] * 2


def _own_part(batch):
    return get_batch_on_this_cp_rank(batch, torch.distributed.group.WORLD)


def test_a_batch_of_a_blend_splits_over_context_parallel_ranks(tmp_path):
    blend = build(["1", write(tmp_path / "a"), "1", write(tmp_path / "b")])[0]
    batch = torch.utils.data.default_collate([blend[0], blend[1]]) | {"source": ["a", "b"]}
    for part, places in zip(launch(2, _own_part, batch), ([0, 3], [1, 2]), strict=True):
        assert part["dataset_id"].tolist() == [0, 1] and part["source"] == ["a", "b"]
        assert torch.equal(part["tokens"], batch["tokens"][:, places])
        assert torch.equal(part["attention_mask"], batch["attention_mask"][:, :, places])


@pytest.mark.parametrize("token", [600, -1])
def test_an_id_outside_the_vocabulary_is_named(tmp_path, token):
    prefix = write(tmp_path / "a", [*CORPUS, [1, token, 1]])
    with pytest.raises(UserError, match=f"{prefix} holds token id {token}.* 600"):
        train_texts(prefix, tokenizer=SimpleNamespace(eod=0, vocab_size=600))


def test_splits_without_a_sample(tmp_path):
    a, b = write(tmp_path / "a"), write(tmp_path / "b", CORPUS * 10)
    assert build([a], [5, 5, 5], split="969,30,1")[1:] == [None, None]
    with pytest.raises(UserError, match=r"train part of .* 0 of its 6 sequences"):
        build([a], [5, 5, 5], split="1,99")
    with pytest.raises(UserError, match=f"valid part of {a}"):
        build(["1", a, "1", b], [5, 5, 5], split="95,5")
    assert set(build([a, b], [5, 5, 5], split="95,5")[1].dataset_index) == {1}
    with pytest.raises(UserError, match="too few for one sample"):
        build([a], [None, 0, 0], sequence_length=99)
    with pytest.raises(UserError, match="0 of its 0 sequences"):
        build([write(tmp_path / "empty", [])])


@pytest.mark.parametrize("split", ["'9,1'", "[9, 1, 0]", "90/10", ".9,.1"])
def test_spellings_of_a_split(split):
    config = GPTDatasetConfig(1, 4, (["a"], None), split=split, tokenizer=object())
    assert config.split_matrix == [(0, 0.9), (0.9, 1), None]


@pytest.mark.parametrize("split", ["", "0,0", "9,-1", "1,1,1,1", "most", "nan"])
def test_bad_settings_are_reported_together(split):
    with pytest.raises(ConfigError, match=r"(?s)2 problems.*positive weight.*--split"):
        build(["-1", "a"], split=split)


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-4], lambda b: b + b, lambda b: b[:36]])
def test_a_damaged_pair_is_refused(tmp_path, suffix, damage):
    prefix, path = write(tmp_path / "a"), tmp_path / f"a{suffix}"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match="is damaged"):
        IndexedDataset(prefix)


@pytest.mark.parametrize("given", ["a", "a_text_document.bin", ""])
def test_a_wrong_prefix_gets_a_suggestion(tmp_path, given):
    prefix = write(tmp_path / "a_text_document")
    with pytest.raises(UserError, match=f"Did you mean {prefix}[?]"):
        IndexedDataset(tmp_path / given)


def test_an_id_is_never_wrapped_to_fit(tmp_path):
    with pytest.raises(UserError, match="70000"), IndexedDatasetBuilder(tmp_path / "a.bin", np.uint16) as out:
        out.add_item([1, 70000])
    assert not list(tmp_path.iterdir())


def test_sample_numbers():
    assert sample_numbers(7, 3, 10, cyclic=False, seed=1).tolist() == [7, 8, 9]
    with pytest.raises(UserError, match="sample 11 of a dataset that has 10"):
        sample_numbers(8, 3, 10, cyclic=False, seed=1)
    whole = sample_numbers(0, 30, 10, cyclic=True, seed=1)
    passes = whole.reshape(3, 10).tolist()
    assert [sorted(items) for items in passes] == [list(range(10))] * 3
    assert passes[0] != passes[1] != sample_numbers(10, 10, 10, cyclic=True, seed=2).tolist()
    pieces = [sample_numbers(first, 3, 10, cyclic=True, seed=1) for first in range(0, 30, 3)]
    assert np.concatenate(pieces).tolist() == whole.tolist()
