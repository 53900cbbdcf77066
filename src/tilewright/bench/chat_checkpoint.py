"""A whole checkpoint of random weights, with a generated tokenizer and a chat template, so that nothing is fetched."""

import itertools
import json
import string
from pathlib import Path

import tokenizers

from tilewright.bench.models import RandomModel

CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are a helpful assistant who answers briefly."
    "<|im_end|>\n{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_chat_checkpoint(model: RandomModel, folder: Path) -> None:
    model.write(folder)
    _tokenizer(model.config["vocab_size"]).save(str(folder / "tokenizer.json"))
    settings = {"chat_template": _TEMPLATE, "eos_token": CONTROL_TOKENS[-1]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def vocabulary(size: int) -> tuple[list[str], list[tuple[str, str]]]:
    """Byte-level BPE's pieces, and merges that spell every word of two letters, then of three, and so on."""
    pieces = [*CONTROL_TOKENS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    letters = string.ascii_lowercase
    words = (word for more in itertools.count(1) for word in itertools.product("Ġ" + letters, *[letters] * more))
    merges = [("".join(word[:-1]), word[-1]) for word in itertools.islice(words, size - len(pieces))]
    return [*pieces, *map("".join, merges)], merges


def _tokenizer(size: int) -> tokenizers.Tokenizer:
    pieces, merges = vocabulary(size)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    return tokenizer
