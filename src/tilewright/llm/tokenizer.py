"""Text and conversations to token ids, and back."""

import functools
import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from tilewright.errors import FileFormatError
from tilewright.llm.files import is_present, read_optional_json, read_text
from tilewright.llm.template import find_template

Messages = Sequence[Mapping[str, Any]]

# Text longer than this is tokenised in growing prefixes, so that one far past the context is refused quickly.
_QUICK_CHARACTERS = 1 << 19


class Tokenizer:
    """A folder with no tokenizer.json gives one that refuses text, and decodes to none."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "tokenizer.json"
        self._loaded = self._read() if is_present(self._path) else None
        self._template = find_template(folder)
        settings = read_optional_json(folder / "special_tokens_map.json")
        settings |= {key: x for key, x in read_optional_json(folder / "tokenizer_config.json").items() if x is not None}
        named = {key: x.get("content") if isinstance(x, dict) else x for key, x in settings.items()}
        self._named_tokens = {key: x for key, x in named.items() if key.endswith("_token") and isinstance(x, str)}

    @property
    def has_template(self) -> bool:
        return self._template is not None

    @property
    def is_present(self) -> bool:
        return self._loaded is not None

    def end_tokens(self) -> set[int]:
        name = self._named_tokens.get("eos_token")
        token = self._loaded.token_to_id(name) if self._loaded and name else None
        return set() if token is None else {token}

    def encode(self, text: str, context: int | None = None) -> list[int]:
        self._require_usable(text, context)
        return list(self._core.encode(text).ids)

    def encode_chat(self, messages: Messages, context: int) -> list[int]:
        """The template alone makes control tokens. One that is spelt out in a message stays text."""
        if self._template is None:
            raise ValueError("this model has no chat template; give it raw text or token ids")
        mark = f"\ufdd0{secrets.randbits(64)}\ufdd0"
        text = self._template.render(self._marked(messages, mark), self._named_tokens)
        self._require_usable(text.replace(mark, ""), context)
        if mark not in text:
            return list(self._core.encode(text, add_special_tokens=False).ids)
        # Splitting on a pattern with one group puts the template's control tokens at the odd places.
        pieces = enumerate(self._control_pattern.split(text))
        encoders = (self._literal, self._core)
        encoded = (encoders[at % 2].encode(piece.replace(mark, ""), add_special_tokens=False) for at, piece in pieces)
        return [token for piece in encoded for token in piece.ids]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._core.decode(list(tokens), skip_special_tokens=True))

    @property
    def _core(self) -> Any:
        if self._loaded is None:
            raise FileFormatError(self._path, "the file is missing, so this model takes and gives only token ids")
        return self._loaded

    @functools.cached_property
    def _literal(self) -> Any:
        tokenizer = self._read()
        tokenizer.encode_special_tokens = True
        return tokenizer

    @functools.cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        added = self._core.get_added_tokens_decoder().values()
        names = sorted((token.content for token in added if token.special and len(token.content) > 1), key=len)
        return re.compile(f"({'|'.join(map(re.escape, reversed(names))) or '(?!)'})")

    def _marked(self, value: Any, mark: str) -> Any:
        """`value` with `mark` inside each control token that its strings spell."""
        if isinstance(value, str):
            return self._control_pattern.sub(lambda found: mark.join(found[0]), value)
        if isinstance(value, Mapping):
            return {key: self._marked(item, mark) for key, item in value.items()}
        return [self._marked(item, mark) for item in value] if isinstance(value, list | tuple) else value

    def _require_usable(self, text: str, context: int | None) -> None:
        if surrogate := re.search("[\ud800-\udfff]", text):
            raise ValueError(f"the text is not valid Unicode: it holds the lone surrogate {surrogate[0]!a}")
        length = _QUICK_CHARACTERS
        while context is not None and length < len(text):
            # The margin covers the word that the prefix cuts through.
            if (count := len(self._core.encode(text[:length]))) > context + 1024:
                raise ValueError(f"the prompt has more than {count - 1024} tokens, and the context holds {context}")
            length *= 2

    def _read(self) -> Any:
        text = read_text(self._path)
        try:
            tokenizer = tokenizers.Tokenizer.from_str(text)
        # The package raises a bare Exception.
        except Exception as error:
            raise FileFormatError(self._path, f"this is not a usable tokenizer: {error}") from None
        # Training leaves these settings in the file, and they would cut or pad a prompt.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer
