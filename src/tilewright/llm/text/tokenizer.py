"""Text and conversations to token ids, and back."""

import functools
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from tilewright.errors import ContextLengthError, FileFormatError
from tilewright.llm.text.chat_template import ChatTemplate

Messages = Sequence[Mapping[str, Any]]

# Text longer than this is tokenised in growing prefixes, so that one far past the context is refused quickly.
_QUICK_CHARACTERS = 1 << 19
# Noncharacters around a random number, which no message will hold by chance.
_MARK = f"\ufdd0{secrets.randbits(64)}\ufdd0"


class Tokenizer:
    """`core` is the `tokenizers` package's, or else the error for a model that takes no text, and decodes to none.

    `named_tokens` are the template's variables, such as `bos_token`.
    """

    def __init__(self, core: Any, template: ChatTemplate | None, named_tokens: Mapping[str, str]) -> None:
        self._absence = core if isinstance(core, FileFormatError) else None
        self._loaded: Any = None if self._absence else core
        self._template, self._named_tokens = template, named_tokens

    @property
    def has_template(self) -> bool:
        return self._template is not None

    @property
    def is_present(self) -> bool:
        return self._loaded is not None

    def eos_tokens(self) -> set[int]:
        name = self._named_tokens.get("eos_token")
        token = self._loaded.token_to_id(name) if self._loaded and name else None
        return set() if token is None else {token}

    def special_tokens(self, names: Sequence[str]) -> list[int]:
        return [self._core.token_to_id(name) for name in names if self._special_pattern.fullmatch(name)]

    def encode(self, text: str, context: int | None = None) -> list[int]:
        self._require_usable(text, context)
        return list(self._core.encode(text).ids)

    def encode_chat(self, messages: Messages, context: int) -> list[int]:
        """The template alone makes special tokens. One that is spelt out in a message stays text."""
        if self._template is None:
            raise ValueError("this model has no chat template; give it raw text or token ids")
        text = self._template.render(self._marked(messages), self._named_tokens)
        self._require_usable(text.replace(_MARK, ""), context)
        return list((self._unmarking if _MARK in text else self._core).encode(text, add_special_tokens=False).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._core.decode(list(tokens), skip_special_tokens=True))

    def token_bytes(self, token: int) -> bytes:
        return str(self._core.decode([token], skip_special_tokens=False)).encode()

    @property
    def _core(self) -> Any:
        if self._absence:
            raise FileFormatError(self._absence.path, self._absence.cause)
        return self._loaded

    @functools.cached_property
    def _unmarking(self) -> Any:
        """A copy that looks for special tokens first, and only then takes the marks out."""
        layout = json.loads(self._core.to_str())
        for token in layout["added_tokens"]:
            token["normalized"] &= not token["special"]
        unmark = {"type": "Replace", "pattern": {"String": _MARK}, "content": ""}
        layout["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, [unmark, layout["normalizer"]]))}
        return tokenizers.Tokenizer.from_str(json.dumps(layout))

    @functools.cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        added = self._core.get_added_tokens_decoder().values()
        names = sorted((token.content for token in added if token.special and len(token.content) > 1), key=len)
        return re.compile("|".join(map(re.escape, reversed(names))) or "(?!)")

    def _marked(self, value: Any) -> Any:
        """`value` with marks inside each special token that its strings spell."""
        if isinstance(value, str):
            return self._special_pattern.sub(lambda found: _MARK.join(found[0]), value)
        if isinstance(value, Mapping):
            return {key: self._marked(item) for key, item in value.items()}
        return [self._marked(item) for item in value] if isinstance(value, list | tuple) else value

    def _require_usable(self, text: str, context: int | None) -> None:
        if surrogate := re.search("[\ud800-\udfff]", text):
            raise ValueError(f"the text is not valid Unicode: it holds the lone surrogate {surrogate[0]!a}")
        length = _QUICK_CHARACTERS
        while context is not None and length < len(text):
            # The margin covers the word that the prefix cuts through.
            if (count := len(self._core.encode(text[:length]))) > context + 1024:
                raise ContextLengthError(count - 1024, context, is_exact=False)
            length *= 2
