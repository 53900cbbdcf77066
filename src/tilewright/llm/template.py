"""A checkpoint's chat template. It is a stranger's program, so it runs in a sandbox, within bounds."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright.errors import FileFormatError
from tilewright.llm.files import is_present, read_optional_json, read_text
from tilewright.llm.template_process import Bounds, render_within
from tilewright.spec import format_bytes

_LONGEST_SOURCE = 1_000_000


class ChatTemplate:
    def __init__(self, path: Path, source: str) -> None:
        self._path, self._source = path, source

    def render(self, messages: Sequence[Mapping[str, Any]], special_tokens: Mapping[str, str]) -> str:
        if len(self._source) > _LONGEST_SOURCE:
            raise FileFormatError(self._path, f"the chat template has over {_LONGEST_SOURCE:,} characters")
        names = {
            **special_tokens,
            "messages": messages,
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
        }
        names_json = json.dumps(names, default=_plain)
        bounds = _bounds(len(names_json))
        outcome, detail = render_within(self._source, names_json, bounds)
        if outcome == "refused":
            raise ValueError(f"the model's chat template refuses these messages: {detail}")
        if outcome == "passed":
            cause = {
                "seconds": f"ran for over {bounds.seconds:.0f} seconds",
                "memory": f"needed over {format_bytes(bounds.memory)} of memory",
                "characters": f"wrote over {bounds.characters:,} characters",
            }[detail]
            raise FileFormatError(self._path, f"the chat template was stopped: it {cause}")
        if outcome == "failed":
            raise FileFormatError(self._path, f"the chat template failed: {detail}")
        return detail


def _bounds(given: int) -> Bounds:
    """They grow with the conversation's `given` characters, so that its length alone never passes one."""
    return Bounds(seconds=2 + given / 500_000, memory=(128 << 20) + 64 * given, characters=1_000_000 + 8 * given)


def _plain(value: object) -> object:
    """A value of a message that JSON has no form for."""
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, Sequence) and not isinstance(value, bytes) else str(value)


def find_template(folder: Path) -> ChatTemplate | None:
    if is_present(path := folder / "chat_template.jinja"):
        return ChatTemplate(path, read_text(path))
    for path in (folder / "tokenizer_config.json", folder / "chat_template.json"):
        source = read_optional_json(path).get("chat_template")
        if isinstance(source, list):
            named = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
            source = next(named, {}).get("template", source)
        if source and not isinstance(source, str):
            raise FileFormatError(path, "chat_template must be text, or a list with a template named 'default'")
        if source:
            return ChatTemplate(path, source)
    return None
