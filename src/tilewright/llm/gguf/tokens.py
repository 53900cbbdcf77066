"""The lists that describe a GGUF's tokens."""

from typing import Any

from tilewright.llm.config import Config

# The entries of tokenizer.ggml.token_type.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def read_list(keys: Config, name: str, kind: Any, count: int | None = None, unset: object = None) -> list[Any]:
    """With a `count`, the list has an entry for each token, which is `unset` if the file leaves the list out."""
    key = f"tokenizer.ggml.{name}"
    values = keys.values.get(key, None if count is None else [unset] * count)
    if values is None:
        raise keys.error(f"{key} is missing")
    # A GGUF array has one type.
    if not isinstance(values, list) or (values and not isinstance(values[0], kind)):
        raise keys.error(f"{key} must be a list of {'strings' if kind is str else 'numbers'}")
    if count is not None and len(values) != count:
        raise keys.error(f"{key} has a count of {len(values)}, and there are {count} tokens")
    return values
