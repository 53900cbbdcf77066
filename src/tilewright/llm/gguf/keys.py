"""The keys under a GGUF's architecture, such as llama.block_count, with a note of those that were never read."""

from collections.abc import Collection
from typing import Any

from tilewright.errors import FileFormatError
from tilewright.llm.config import Config

# The starts of keys that cannot change a result: the tensors' shapes settle them, or a key that is read, or they are
# about images.
_HARMLESS = (
    "vocab_size", "tensor_data_layout", "attention.key_length", "attention.value_length", "expert_feed_forward_length",
    "expert_shared_feed_forward_length", "rope.scaling.original_context_length", "rope.scaling.finetuned",
    "rope.scaling.yarn_", "rope.scale_linear", "vision.", "mm.",
    "use_parallel_residual",  # Early converters set it for Qwen 2, which has no such thing.
)  # fmt: skip


class ModelKeys:
    """As `Config`, with the architecture left off each key."""

    def __init__(self, keys: Config, architecture: str) -> None:
        self._keys, self._prefix = keys, f"{architecture}."
        self._asked: set[str] = set()

    def full(self, key: str) -> str:
        self._asked.add(key)
        return self._prefix + key

    def get(self, key: str) -> Any:
        return self._keys.values.get(self.full(key))

    def count(self, key: str, unset: int | None = None) -> int:
        return self._keys.count(self.full(key), unset)

    def number(self, key: str, unset: float | None = None) -> float:
        return self._keys.number(self.full(key), unset)

    def optional(self, key: str, unset: float = 0) -> float | None:
        """Zero turns a setting off."""
        return self._keys.number(self.full(key), unset, may_be_zero=True) or None

    def flag(self, key: str, unset: bool = False) -> bool:
        return self._keys.flag(self.full(key), unset)

    def choice(self, key: str, choices: Collection[str], what: str, unset: str) -> str:
        return unset if self.get(key) is None else self._keys.choice(self.full(key), choices, what)

    def error(self, cause: str) -> FileFormatError:
        return self._keys.error(cause)

    def unread(self) -> list[str]:
        """Those that are set to something other than zero, and so may describe a model that we have not built."""
        own = (key.removeprefix(self._prefix) for key in self._keys.values if key.startswith(self._prefix))
        others = (self._prefix + key for key in own if key not in self._asked and not key.startswith(_HARMLESS))
        return [key for key in others if self._keys.values[key]]
