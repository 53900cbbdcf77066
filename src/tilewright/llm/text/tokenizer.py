"""Text to token ids, and back."""

import functools
import json
import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tokenizers

from tilewright.errors import ContextLengthError, FileFormatError
from tilewright.llm.text.chat_template import ChatTemplate
from tilewright.llm.text.escaping import MARK

# Longer text is first counted in pieces of this length, so that one far past the context is refused quickly.
_SHORT_TEXT = 1 << 18
# More tokens than cutting through a word can add.
_CUT_MARGIN = 256
_BRIEF_CHARACTERS = 4096
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
# Byte-level BPE writes the bytes that print as themselves, and the others, in order, as the characters from U+0100.
_PRINTED = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = {chr(byte): byte for byte in _PRINTED} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTED)))
}

# By a token that only one family has, those that end its turns. Not every checkpoint's settings list them all.
_TURN_ENDS = {
    "<|call|>": ("<|return|>", "<|call|>"),  # gpt-oss
    "<turn|>": ("<turn|>", "<|tool_response>"),  # Gemma 4
    "<|observation|>": ("<|user|>", "<|observation|>"),  # GLM
    "<|im_middle|>": ("<|im_end|>",),  # Kimi
}


class AddedToken(NamedTuple):
    id: int
    is_special: bool


class Tokenizer:
    """`core` is the `tokenizers` package's, or else the error for a model that takes no text, and decodes to none.

    `named_tokens` are the template's variables, such as `bos_token`.
    """

    def __init__(self, core: Any, template: ChatTemplate | None, named_tokens: Mapping[str, str]) -> None:
        self._absence = core if isinstance(core, FileFormatError) else None
        self._loaded: Any = None if self._absence else core
        self.template, self.named_tokens = template, named_tokens
        self._unmarking: dict[frozenset[str], Any] = {}
        self._lock = threading.Lock()

    @property
    def is_present(self) -> bool:
        return self._loaded is not None

    @property
    def size(self) -> int:
        return int(self._core.get_vocab_size())

    @functools.cached_property
    def added_tokens(self) -> dict[str, AddedToken]:
        added = self._core.get_added_tokens_decoder()
        return {token.content: AddedToken(id_, token.special) for id_, token in added.items()}

    @functools.cached_property
    def special_tokens(self) -> dict[str, int]:
        """Those that `decode` leaves out."""
        return {name: token.id for name, token in self.added_tokens.items() if token.is_special}

    def share_in_common(self, other: "Tokenizer") -> float:
        """Of its tokens, those that have the same id in `other`."""
        return len(self._core.get_vocab().items() & other._core.get_vocab().items()) / self.size

    def eos_tokens(self) -> set[int]:
        if not self.is_present:
            return set()
        names = [name for sign, ends in _TURN_ENDS.items() if sign in self.added_tokens for name in ends]
        # Nemotron Nano 2 gave a spare token this job.
        if self.template and "<SPECIAL_12>" in self.template.source:
            names.append("<SPECIAL_12>")
        return set(map(self._core.token_to_id, filter(None, [*names, self.named_tokens.get("eos_token")]))) - {None}

    def encode(self, text: str, context: int | None = None) -> list[int]:
        self.require_room(text, context)
        return _ids(self._core, text, adds_special=True)

    def encode_marked(self, text: str, controls: frozenset[str], context: int | None) -> list[int]:
        """Adds no BOS token. One of `controls` that has a mark inside stays text."""
        self.require_room(text.replace(MARK, ""), context)
        core = self._unmarker(controls) if MARK in text else self._core
        return _ids(core, text, adds_special=False)

    def require_room(self, text: str, context: int | None) -> None:
        """Refuses only what is far past the context, without reading it all."""
        # Text that may well fit is not tokenised twice.
        if context is None or len(text) < 8 * context:
            return
        count = 0
        for stop in range(_SHORT_TEXT, len(text), _SHORT_TEXT):
            count += len(_ids(self._core, text[stop - _SHORT_TEXT : stop], adds_special=False)) - _CUT_MARGIN
            if count > context:
                raise ContextLengthError(count, context, is_exact=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._core.decode(list(tokens), skip_special_tokens=True))

    def token_bytes(self, token: int) -> bytes:
        # An embedding may have rows past the vocabulary.
        piece: str = self._core.id_to_token(token) or ""
        if piece in self.added_tokens:
            return piece.encode()
        if self._is_byte_level:
            return bytes(map(BYTE_OF.__getitem__, piece)) if BYTE_OF.keys() >= set(piece) else piece.encode()
        byte = _BYTE_TOKEN.fullmatch(piece)
        return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()

    def to_json(self) -> str:
        return str(self._core.to_str())

    @property
    def _core(self) -> Any:
        if self._absence:
            raise FileFormatError(self._absence.path, self._absence.cause)
        return self._loaded

    @functools.cached_property
    def _is_byte_level(self) -> bool:
        return self._core.decoder is not None and self._core.decoder.decode(["aĠa"]) == "a a"

    def _unmarker(self, controls: frozenset[str]) -> Any:
        """A copy that looks for `controls` first, and only then takes the marks out."""
        with self._lock:
            if controls not in self._unmarking:
                layout = json.loads(self.to_json())
                for token in layout["added_tokens"]:
                    token["normalized"] &= token["content"] not in controls
                steps = [{"type": "Replace", "pattern": {"String": MARK}, "content": ""}, layout["normalizer"]]
                layout["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, steps))}
                self._unmarking[controls] = tokenizers.Tokenizer.from_str(json.dumps(layout))
            return self._unmarking[controls]


def _ids(core: Any, text: str, adds_special: bool) -> list[int]:
    if surrogate := re.search("[\ud800-\udfff]", text):
        raise ValueError(f"the text is not valid Unicode: it holds the lone surrogate {surrogate[0]!a}")
    if len(text) < _BRIEF_CHARACTERS:
        return list(core.encode(text, add_special_tokens=adds_special).ids)
    # This starts a pool of threads, and lets go of the GIL, so that other replies go on meanwhile.
    return list(core.encode_batch_fast([text], add_special_tokens=adds_special)[0].ids)
