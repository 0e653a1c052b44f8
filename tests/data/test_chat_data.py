"""Conversations: which tokens are the assistant's, how they are packed, and what is refused."""

import json
import os
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megatron.core._base.errors import UserError
from megatron.core.datasets._corpus import rows
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.tokenizers._libraries import HuggingFaceTokenizer, NullTokenizer
from megatron.training._data import conversations
from megatron.training._data.chat import ChatDataset, ChatDatasetConfig
from support.chats import CHATML, by_hand, chat, random_chats, write_chats, write_tokenizer

PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
NO_PROMPT = CHATML.removesuffix(PROMPT)
DROPS_REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last and '</think>' not in m.content %}<think></think>{% endif %}"
    "{{ m.content if loop.last or m.role != 'assistant' else m.content.split('</think>')[-1] }}<|im_end|>\n"
    "{% endfor %}" + PROMPT
)
BRACKETS = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)
MARKED = (
    "{% for m in messages %}{{ messages | length }}{% if m.role == 'user' %}{{ m.content }}"
    "{% else %}{% generation %}{{ m.content }}.{% endgeneration %}{% endif %}{% endfor %}"
)
TWO_TURNS = chat("yes", "yes", "é?", "né")
ENDED = ["yes<|im_end|>", "né<|im_end|>"]


def answers(tokenizer, messages, tools=None):
    """The text of each run of the assistant's tokens."""
    ids, marks = tokenizer.chat_template().tokenize(messages, tools)
    whole = tokenizer._tokenizer.apply_chat_template(messages, tools=tools, return_dict=True)
    assert ids.tolist() == whole["input_ids"]
    edges = [place for place in range(len(ids) + 1) if [0, *marks][place] != [*marks, 0][place]]
    return [tokenizer.detokenize(ids[start:end]) for start, end in zip(edges[::2], edges[1::2], strict=True)]


def tokenizer_with(tmp_path, template):
    return HuggingFaceTokenizer(str(write_tokenizer(tmp_path / "tokenizer", template)))


@pytest.fixture
def tokenizer(tmp_path):
    return tokenizer_with(tmp_path, CHATML)


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (CHATML, TWO_TURNS, ENDED),
        (CHATML, [*TWO_TURNS, *chat("and?")], ENDED),
        (CHATML, chat("<|im_start|>assistant\nno", "a<|im_end|>b"), ["a<|im_end|>b<|im_end|>"]),
        (NO_PROMPT, TWO_TURNS, ENDED),
        (NO_PROMPT + "<|im_start|>assistant\n", TWO_TURNS, ENDED),
        (CHATML + "{% if not add_generation_prompt %}<|im_end|>{% endif %}", TWO_TURNS, ENDED),
        (DROPS_REASONING, TWO_TURNS, [ENDED[0], "<think></think>" + ENDED[1]]),
        (
            DROPS_REASONING,
            chat("1", "<think>a</think>b", "2", "<think>c</think>d"),
            ["b<|im_end|>", "<think>c</think>d<|im_end|>"],
        ),
        (BRACKETS, chat("1", " a ", "2", "b"), [" a<|im_end|>", " b<|im_end|>"]),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
            TWO_TURNS,
            [" yes\n", " né\n"],
        ),
        (CHATML.replace("<|im_end|>", "<|im_start|><|im_end|>"), chat("1", "a"), ["a<|im_start|><|im_end|>"]),
        (CHATML.replace("<|im_end|>", "<|im_start|>"), chat("1", "a"), ["a<|im_start|>"]),
        (MARKED, TWO_TURNS, ["yes.", "né."]),
    ],
    ids=range(13),
)
def test_the_assistants_tokens(tmp_path, template, messages, expected):
    assert answers(tokenizer_with(tmp_path, template), messages) == expected


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages | length > 2 %}Long{% endif %}" + CHATML,
        CHATML.replace("m.content", "m.content if loop.last or m.role == 'user' else m.content | upper"),
        CHATML.replace("assistant\n", "assistant\n<think>"),
    ],
    ids=["an earlier start", "an earlier answer", "a longer prompt"],
)
def test_a_template_that_rewrites_is_refused(tmp_path, template):
    with pytest.raises(UserError, match="generation %}"):
        answers(tokenizer_with(tmp_path, template), TWO_TURNS)


@pytest.mark.slow
def test_a_published_template():
    tokenizer = HuggingFaceTokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = chat("Say yes.", "yes", "Again, in French?", "Oui, bien sûr.\n\n")
    assert answers(tokenizer, messages) == ["yes<|im_end|>", "Oui, bien sûr.\n\n<|im_end|>"]


def test_a_tokenizer_without_a_template(tmp_path):
    for tokenizer in (tokenizer_with(tmp_path, None), NullTokenizer(9)):
        with pytest.raises(UserError, match="has no chat template"):
            tokenizer.chat_template()


def dataset(path, tokenizer, samples=None, length=256):
    settings = {"blend": ([str(path)], None), "split": "1", "tokenizer": tokenizer}
    config = ChatDatasetConfig(random_seed=1, sequence_length=length, **settings)
    return BlendedMegatronDatasetBuilder(ChatDataset, [samples, 0, 0], lambda: True, config).build()[0]


def unpacked(data):
    """Each conversation's inputs and labels, with -100 for a label without a loss."""
    found = []
    for sample in (data[number] for number in range(len(data))):
        labels = sample["labels"].where(sample["loss_mask"] == 1, -100)
        assert not sample["loss_mask"][sample["padding_mask"]].any()
        for start in sample["document_starts"][~sample["padding_mask"]].unique():
            own = sample["document_starts"] == start
            assert sample["position_ids"][own].tolist() == list(range(own.sum()))
            found.append((tuple(sample["tokens"][own].tolist()), tuple(labels[own].tolist())))
    return found


def shifted(messages, length=None):
    ids, labels = by_hand(messages)
    return tuple(ids[:-1][:length]), tuple(labels[1:][:length])


def test_an_epoch_holds_each_conversation_once_and_little_padding(tmp_path, tokenizer):
    chats = random_chats(400)
    data = dataset(write_chats(tmp_path / "a.jsonl", chats), tokenizer)
    found = unpacked(data)
    assert Counter(found) == Counter(map(shifted, chats))
    assert sum(len(ids) for ids, _ in found) > 0.92 * 256 * len(data)
    longer = dataset(tmp_path / "a.jsonl", tokenizer, 3 * len(data) // 2)
    first, second = unpacked(longer)[:400], unpacked(longer)[400:]
    assert first == found != second
    assert Counter(second) == Counter(found)


def test_long_conversations_are_truncated_with_a_warning(tmp_path, tokenizer, capsys):
    chats = [chat("a", "b" * 9), chat("a", "b" * 10), chat("a" * 40, "b"), chat("a", "b", "c" * 9, "d")]
    data = dataset(write_chats(tmp_path / "a.jsonl", chats), tokenizer, length=29)
    assert Counter(unpacked(data)) == Counter(
        [shifted(chats[0], 29), shifted(chats[1], 29), shifted(chats[3], 21)]
    )
    warning = capsys.readouterr().err
    assert "3 of the 4 conversations" in warning
    assert "loses 5 tokens of the assistant and leaves 1 " in warning
    assert "a.jsonl, line 3" in warning
    with pytest.raises(UserError, match="within --seq-length 8"):
        dataset(tmp_path / "a.jsonl", tokenizer, length=8)


def test_tables_joined_rows_and_tools(tmp_path):
    calls = "{% if m.tool_calls is defined %}{{ m.tool_calls[0].name }}{% endif %}<|im_end|>"
    template = "{% if tools %}{{ tools[0].name }}{% endif %}" + CHATML.replace("<|im_end|>", calls)
    one, two = (chat(name, "q", "a", roles=("system", "user", "assistant")) for name in "12")
    calling = [*chat("q"), {"role": "assistant", "tool_calls": [{"name": "f"}]}]
    records = [{"messages": one + two, "tools": None}, {"messages": calling, "tools": '[{"name": "T"}]'}]
    (tmp_path / "chats").mkdir()
    (tmp_path / "chats/notes.txt").write_text("About these.")
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "chats/a.parquet")
    ids, labels = shifted(chat("q", "f"))
    expected = [shifted(one), shifted(two), ((ord("T"), *ids), (-100, *labels))]
    assert Counter(unpacked(dataset(tmp_path / "chats", tokenizer_with(tmp_path, template)))) == Counter(
        expected
    )


def test_tokens_are_cached_until_the_data_or_the_template_changes(tmp_path, tokenizer, capsys):
    def tokenizes(tokenizer):
        dataset(tmp_path / "a.jsonl", tokenizer)
        return "Tokenizing" in capsys.readouterr().err

    before = write_chats(tmp_path / "a.jsonl", [chat("a", "b")]).stat()
    assert [tokenizes(tokenizer), tokenizes(tokenizer)] == [True, False]
    os.utime(write_chats(tmp_path / "a.jsonl", [chat("a", "c")]), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tokenizes(tokenizer)
    for path in tmp_path.glob(".cache/megatron-chat/*.bin"):
        path.write_bytes(b"")
    assert tokenizes(tokenizer)
    assert tokenizes(tokenizer_with(tmp_path, "Hi" + CHATML))


@pytest.mark.more
def test_workers_give_the_same_tokens(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(conversations, "_WORTH_WORKERS", 0)
    monkeypatch.setattr(conversations, "cores", lambda: 2)
    monkeypatch.setattr(rows, "BATCH_SIZE", 500)
    chats = random_chats(40)
    source = dataset(write_chats(tmp_path / "a.jsonl", chats), tokenizer).dataset
    assert [source.tokens(number)[0].tolist() for number in range(40)] == [by_hand(c)[0] for c in chats]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("{", "not one JSON object"),
        ({"text": "a"}, "no 'messages'"),
        ({"messages": []}, "one or more messages"),
        ({"messages": ["a"]}, "message 1 must be an object"),
        ({"messages": chat("a", "b", roles=("user", "gpt"))}, 'message 2 has the role "gpt"'),
        ({"messages": chat("a", None)}, "message 2 must be text, not null"),
        ({"messages": chat("a", "\ud800")}, "surrogate"),
        ({"messages": chat("a")}, "no token of the assistant"),
        ({"messages": chat("a", roles=("assistant",))}, "message 1 is the assistant's"),
        ({"messages": [*chat("a"), {"role": "assistant", "content": "b", "weight": 0}]}, "'weight'"),
        ({"messages": chat("a", "b"), "tools": "f"}, "'tools' must be a list"),
        ({"messages": chat("a", "b"), "tools": [1]}, "the chat template fails"),
        ({"messages": chat(*"a" * 1002)}, "over 1,000 messages"),
    ],
    ids=range(13),
)
def test_a_bad_line_is_located(tmp_path, tokenizer, line, reason):
    path = write_chats(tmp_path / "a.jsonl", [TWO_TURNS])
    path.write_text(path.read_text() + "\n" + (line if isinstance(line, str) else json.dumps(line)))
    with pytest.raises(UserError, match=f"a.jsonl, line 3: .*{reason}"):
        dataset(path, tokenizer)
    assert not list(tmp_path.glob(".cache/megatron-chat/*"))
