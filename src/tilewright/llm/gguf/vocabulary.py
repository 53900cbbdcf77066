"""A GGUF's tokenizer, chat template and end tokens."""

import reprlib
from collections import Counter
from typing import Any

from tokenizers import AddedToken, processors

from tilewright.llm.config import Config
from tilewright.llm.gguf.byte_level import byte_level_tokenizer
from tilewright.llm.gguf.sentencepiece import sentencepiece_tokenizer
from tilewright.llm.gguf.tokens import CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED, read_list
from tilewright.llm.template import ChatTemplate
from tilewright.llm.tokenizer import Tokenizer

_BUILDERS = {"gpt2": byte_level_tokenizer, "llama": sentencepiece_tokenizer}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_TEMPLATE_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
# generation_config.json's end tokens are lost in conversion, so these are known by name, as they are in llama.cpp.
_END_NAMES = (
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>", "<eos>",
)  # fmt: skip
# Some files give these the type of ordinary text.
_CONTROL_NAMES = (*_END_NAMES, "<start_of_turn>", "<|im_start|>")


def read_vocabulary(keys: Config) -> tuple[Tokenizer, set[int]]:
    """The tokenizer, and the tokens that end a reply."""
    ends = {id_ for role in ("eos", "eot", "eom") for id_ in keys.integers(f"tokenizer.ggml.{role}_token_id")}
    if "tokenizer.ggml.tokens" not in keys.values or keys.values.get("tokenizer.ggml.model") in ("none", "no_vocab"):
        absence = keys.error("the file has no tokenizer, so this model takes and gives only token ids")
        return Tokenizer(absence, None, {}), ends
    kind = keys.choice("tokenizer.ggml.model", _BUILDERS, "tokenizer")
    tokens = read_list(keys, "tokens", str)
    types = read_list(keys, "token_type", int, len(tokens), unset=NORMAL)
    named = _named_ids(keys, len(tokens), _SENTENCEPIECE_IDS if kind == "llama" else {})
    ids = _numbered(keys, tokens, types)
    for name in filter(ids.__contains__, _CONTROL_NAMES):
        types[ids[name]] = CONTROL

    core, adds_start = _BUILDERS[kind](keys, ids, types)
    core.add_tokens([
        AddedToken(token, special=types[id_] != USER_DEFINED, normalized=False)
        for token, id_ in ids.items()
        if types[id_] in (UNKNOWN, CONTROL, USER_DEFINED)
    ])  # fmt: skip
    if keys.flag("tokenizer.ggml.add_bos_token", adds_start):
        if "bos" not in named:
            raise keys.error("the tokenizer adds a start token, and tokenizer.ggml.bos_token_id is missing")
        core.post_processor = _starting_with(tokens[named["bos"]], named["bos"])
    variables = {name: tokens[named[role]] for role, name in _TEMPLATE_NAMES.items() if role in named}
    return Tokenizer(core, _template(keys), variables), ends | {ids[name] for name in _END_NAMES if name in ids}


def _named_ids(keys: Config, count: int, defaults: dict[str, int]) -> dict[str, int]:
    named = {}
    for role in _TEMPLATE_NAMES:
        key = f"tokenizer.ggml.{role}_token_id"
        id_ = next(iter(keys.integers(key)), defaults.get(role))
        if id_ is not None and 0 <= id_ < count:
            named[role] = id_
        # Converters write -1 for a padding token that does not exist.
        elif id_ is not None and role in ("bos", "eos"):
            raise keys.error(f"{key} is {id_}, and there are {count} tokens")
    return named


def _numbered(keys: Config, tokens: list[str], types: list[int]) -> dict[str, int]:
    """Leaves out the filler at the end, which only matches the embedding's size."""
    count = len(tokens)
    while count and types[count - 1] == UNUSED:
        count -= 1
    ids = {token: id_ for id_, token in enumerate(tokens[:count])}
    if len(ids) < count:
        raise keys.error(f"the token {reprlib.repr(Counter(tokens[:count]).most_common(1)[0][0])} appears twice")
    return ids


def _starting_with(token: str, id_: int) -> Any:
    return processors.TemplateProcessing("start $A", special_tokens=[{"id": "start", "ids": [id_], "tokens": [token]}])


def _template(keys: Config) -> ChatTemplate | None:
    source = keys.values.get("tokenizer.chat_template", "")
    if not isinstance(source, str):
        raise keys.error("tokenizer.chat_template must be text")
    return ChatTemplate(keys.path, source) if source else None
