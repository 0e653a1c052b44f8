"""A tokenizer of bytes with a chat template, conversations for it, and their tokens worked out by hand."""

import json

import numpy as np

START, END = 256, 257
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tokenizer(folder, template=CHATML):
    """Its ids are the bytes of UTF-8, and two special tokens."""
    from tokenizers import Tokenizer, decoders, models

    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def chat(*contents, roles=("user", "assistant")):
    return [{"role": roles[turn % len(roles)], "content": text} for turn, text in enumerate(contents)]


def random_chats(count, seed=0):
    """Each has one or two answers and at most 100 tokens."""
    random = np.random.default_rng(seed)

    def text():
        return "".join(random.choice(list("abcdé "), random.integers(1, 8)))

    return [chat(*(text() for _ in range(2 * random.integers(1, 3)))) for _ in range(count)]


def write_chats(path, chats):
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    return path


def by_hand(messages):
    """The ids under CHATML, and the labels: the same for the assistant's tokens, and -100 for the rest."""
    ids, labels = [], []
    for message in messages:
        header, body = [START, *f"{message['role']}\n".encode()], [*message["content"].encode(), END]
        ids += [*header, *body, ord("\n")]
        labels += [-100] * len(header)
        labels += body if message["role"] == "assistant" else [-100] * len(body)
        labels.append(-100)
    return ids, labels
