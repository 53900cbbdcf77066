"""Renders a checkpoint's chat template, in Jinja's sandbox, with the names that transformers gives it."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from tilewright.errors import FileFormatError
from tilewright.llm.files import is_present, read_optional_json, read_text


class _Refusal(Exception):
    """The template's own objection to a conversation."""


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks a reply for training. It changes no text."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's own declaration

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    def __init__(self, path: Path, source: str) -> None:
        self._path, self._source = path, source

    def render(self, messages: Sequence[Mapping[str, Any]], special_tokens: Mapping[str, str]) -> str:
        try:
            return self._compiled.render(
                **special_tokens, messages=messages, add_generation_prompt=True, tools=None, documents=None
            )
        except _Refusal as refusal:
            raise ValueError(f"the model's chat template refuses these messages: {refusal}") from None
        # A template is a program, and can raise anything.
        except Exception as error:
            raise FileFormatError(self._path, f"the chat template failed: {error or type(error).__name__}") from None

    @functools.cached_property
    def _compiled(self) -> jinja2.Template:
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
        )
        # Jinja's own tojson escapes for HTML.
        sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda layout: datetime.now().strftime(layout))
        return sandbox.from_string(self._source)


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


def _refuse(message: str) -> NoReturn:
    raise _Refusal(message)
