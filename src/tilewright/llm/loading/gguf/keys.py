"""An architecture's keys. Each is read, or known to be harmless, or refused."""

import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from tilewright.errors import FileFormatError
from tilewright.llm.loading.file_tensor import FileTensor
from tilewright.llm.models.config import Config

# The starts of an architecture's keys that cannot change a result: the tensors' shapes settle them, or a key that is
# read, or they are about images or sound, or llama.cpp and transformers both ignore them.
_HARMLESS = (
    "vocab_size", "tensor_data_layout", "attention.value_length", "expert_feed_forward_length",
    "expert_shared_feed_forward_length", "rope.scaling.original_context_length", "rope.scaling.finetuned",
    "rope.scale_linear", "vision.", "audio.", "mm.", "use_parallel_residual",
)  # fmt: skip
# An architecture's keys for which 1 is the plain case, as 0 is for the rest. A gating function of 1 is softmax.
_PLAIN_AT_ONE = ("expert_group_count", "expert_group_used_count", "expert_gating_func", "expert_weights_scale")
# The starts of other keys: a file's description and suggested sampling, its parts, and how it was trained and
# quantised. The tokenizer's keys are checked as it is read.
_ABOUT_THE_FILE = (
    "general.", "split.", "quantize.", "imatrix.", "training.", "optimizer.", "clip.", "vision.", "tokenizer.",
    "mradermacher.", "unsloth.",
)  # fmt: skip
# llama.cpp computes with these, so text under them is no mere note.
_ABOUT_ARITHMETIC = ("prism.", "adapter.", "xielu.", "diffusion.")


def unsupported(keys: Config, key: str) -> FileFormatError:
    return keys.error(
        f"{key!r} is {reprlib.repr(keys.values[key])}, which Tilewright cannot apply, so it might run a different "
        "model; if the key does not change what the model computes, gguf-new-metadata --remove-metadata takes it out"
    )


class Keys:
    """As `Config`, with the architecture left off each key, and a note of those that have been asked for."""

    def __init__(self, keys: Config, architecture: str, tensors: Mapping[str, FileTensor]) -> None:
        self._keys, self._prefix, self.tensors = keys, f"{architecture}.", tensors
        self._asked: set[str] = set()

    def full(self, key: str) -> str:
        self._asked.add(key)
        return self._prefix + key

    def get(self, key: str) -> Any:
        return self._keys.values.get(self.full(key))

    def count(self, key: str, unset: int | None = None) -> int:
        return self._keys.count(self.full(key), unset)

    def layer_counts(self, key: str, layers: int, unset: int) -> list[int]:
        """One for each layer, with 0 where it lacks that part. A file may give one for all."""
        value = self.get(key)
        counts = [unset if value is None else value] * layers if not isinstance(value, list) else value
        if len(counts) < layers:
            raise self.error(f"{self.full(key)} has {len(counts)} entries, for {layers} layers")
        return [
            each and self._keys.with_values({self.full(key): each}).count(self.full(key)) for each in counts[:layers]
        ]

    def number(self, key: str, unset: float | None = None) -> float:
        return self._keys.number(self.full(key), unset)

    def optional(self, key: str, unset: float = 0) -> float | None:
        """Zero turns a setting off."""
        return self._keys.number(self.full(key), unset, may_be_zero=True) or None

    def flag(self, key: str, unset: bool = False) -> bool:
        return self._keys.flag(self.full(key), unset)

    def choice(self, key: str, choices: Collection[str], what: str, unset: str) -> str:
        return unset if self.get(key) is None else self._keys.choice(self.full(key), choices, what)

    def require(self, key: str, *plain: object) -> None:
        if self.get(key) not in (None, *plain):
            raise unsupported(self._keys, self.full(key))

    def error(self, cause: str) -> FileFormatError:
        return self._keys.error(cause)

    def refuse_unread(self) -> None:
        """Any key that nothing has asked for may describe a model that we have not built."""
        for key in self._keys.values:
            own = key.removeprefix(self._prefix)
            if own == key:
                is_harmless = key.startswith(_ABOUT_THE_FILE) or (
                    not key.startswith(_ABOUT_ARITHMETIC) and isinstance(self._keys.values[key], str)
                )
            else:
                plain = (0, 1) if own in _PLAIN_AT_ONE else (0,)
                is_harmless = own in self._asked or own.startswith(_HARMLESS) or self._keys.values[key] in plain
            if not is_harmless:
                raise unsupported(self._keys, key)
