"""Holds a reply to a JSON Schema, or to calls of some tools, with llguidance."""

import json
import re
import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tilewright.llm.text.json_data import JsonCopier
from tilewright.llm.text.reply_parser import ReplyShape
from tilewright.llm.text.tokenizer import Tokenizer
from tilewright.llm.text.tool_formats import BARE_START, ToolFormat
from tilewright.spec import ceil_div

# For one schema, or all the tools that may be called. llguidance recurses on the native stack, so a schema that is too
# deep would end the process, and its time grows as the square of some keywords' entries.
MAX_CHARACTERS, MAX_VALUES, MAX_DEPTH, MAX_REFERENCE_DEPTH = 200_000, 20_000, 64, 4096
MAX_ENTRIES = {"properties": 500, "required": 500, "prefixItems": 500, "oneOf": 100, "patternProperties": 8}
# One line, since a small model that may write any whitespace can do so for ever.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?", "lenient": False}
_STACK_BYTES, _STACK_LOCK = 128 << 20, threading.Lock()
# Forcing would tokenise a schema's own text, and find the special tokens that it spells.
_HEADER = '%llguidance {"no_forcing": true}'
_ANY_TEXT = "/(?s:.*)/"
_LONGEST_CAUSE = 300
# The parts of an error that quote our grammar, which the caller never wrote.
_ABOUT_LARK = re.compile(r"^at \S+ (failed to compile JSON schema: )?|(\n *\d+ \||<non-verbose/>).*", re.DOTALL)


class SchemaError(ValueError):
    """It may come part of the way through a reply, and is still the caller's to mend."""


class Grammar:
    """A `Constraint` for one request."""

    def __init__(self, matcher: Any, vocab_size: int) -> None:
        self._matcher, self._vocab_size = matcher, vocab_size

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._vocab_size)

    def allowed(self) -> np.ndarray:
        mask = self._matcher.compute_bitmask()
        self._check()
        return np.frombuffer(mask, np.int32, ceil_div(self._vocab_size, 32))

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = " ".join(_ABOUT_LARK.sub("", self._matcher.get_error()).split())[:_LONGEST_CAUSE]
            raise SchemaError(f"the schema cannot be enforced: {cause}")


class GrammarCompiler:
    """Any thread may use it. The first call takes about a second for each 100,000 tokens of vocabulary."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._vocabulary: Any = None
        self._lock = threading.Lock()

    def compile(
        self,
        shape: ReplyShape,
        schema: object,
        tools: Mapping[str, object],
        eos_tokens: Collection[int],
        allows_text: bool,
    ) -> Grammar:
        """Any reasoning that `shape` allows is free. Then comes JSON that matches `schema`, or calls of `tools`.

        If it `allows_text`, the answer too is free, until it opens a call.
        """
        import llguidance

        if schema is not None and not isinstance(schema, Mapping):
            raise TypeError(f"schema must be a JSON Schema as a mapping, got {type(schema).__name__}")
        names = {name: f"tool_{index}" for index, name in enumerate(tools)}
        schemas = {names[name]: tools[name] for name in tools} | ({} if schema is None else {"answer": schema})
        rules = {rule: f"%json {text}" for rule, text in _checked(schemas).items()}
        vocabulary = self._built(eos_tokens)
        answers = [] if schema is None else ["answer"]
        if shape.tool_format and allows_text:
            answers += self._text_then_calls(shape.tool_format, names, shape.is_single, rules)
        elif shape.tool_format and tools:
            answers.append(shape.tool_format.grammar(names, shape.is_single, self._literal))
        # SentencePiece starts a word with a space.
        start = f'" "? ({" | ".join(answers)})'
        if shape.thinking:
            opener, closer = shape.thinking
            rules["thought"] = rf"{self._up_to(closer, 'closer', rules)} /\n\n?/?"
            opening = self._up_to(opener, "opener", rules, r"/\s*/") if allows_text else self._literal(opener)
            start = f"thought {start}" if shape.is_thinking else f"({opening} thought)? {start}"
        lark = "\n".join([_HEADER, *(f"{rule}: {body}" for rule, body in {"start": start, **rules}.items())])

        def build() -> Grammar:
            limits = llguidance.LLParserLimits(verbose_errors=False)
            grammar = Grammar(llguidance.LLMatcher(vocabulary, lark, log_level=0, limits=limits), self._vocab_size)
            grammar.allowed()
            return grammar

        return _on_deep_stack(build)

    def _up_to(self, marker: str, rule: str, rules: dict[str, str], text: str = _ANY_TEXT) -> str:
        """`text`, and the first `marker`. The parser knows that by its spelling, even if it is also a special token."""
        rules[f"{rule}[lazy]"] = f"{text} {json.dumps(marker)}"
        return f"({rule} | ({text})? {self._literal(marker)})" if self._is_special(marker) else rule

    def _text_then_calls(
        self, form: ToolFormat, names: Mapping[str, str], is_single: bool, rules: dict[str, str]
    ) -> list[str]:
        """The kinds of answer. A lazy lexeme that matches ends all others, so text cannot go on past an opener."""
        opened = " | ".join(self._up_to(opener, f"calls_{at}", rules) for at, opener in enumerate(form.openers))
        calls = form.grammar(names, is_single, self._literal, omitted=form.openers[0])
        answers = [f"({_ANY_TEXT})?", f'({opened}) " "? {calls}']
        if form.may_be_bare:
            rules["more"] = form.later_calls(names, is_single, self._literal) + ' "]"?'
            for name, rule in names.items():
                before, after = form.around(name)
                _, quoted, middle = before.partition(f": {json.dumps(name, ensure_ascii=False)}")
                rules[f"bare_{rule}[lazy]"] = f"/{BARE_START}/ {json.dumps(quoted[2:], ensure_ascii=False)}"
                answers.append(f"bare_{rule} {self._literal(middle)} {rule} {self._literal(after)} more")
        return answers

    def _built(self, eos_tokens: Collection[int]) -> Any:
        import llguidance

        with self._lock:
            if self._vocabulary is None:
                if not (ends := sorted(token for token in eos_tokens if 0 <= token < self._vocab_size)):
                    raise ValueError("a schema needs an EOS token to end the reply with, and this model has none")
                size = max(self._vocab_size, self._tokenizer.size)
                self._vocabulary = llguidance.LLTokenizer(self._tokenizer.to_json(), n_vocab=size, eos_token=ends)
            return self._vocabulary

    def _is_special(self, text: str) -> bool:
        """To llguidance, which never takes such a token as text."""
        token = self._tokenizer.added_tokens.get(text)
        return token is not None and self._vocabulary.is_special_token(token.id)

    def _literal(self, text: str) -> str:
        pieces = filter(None, re.split(r"(<[^<>\s]+>|\[/?[A-Z_]+\])", text))
        added = self._tokenizer.added_tokens
        return " ".join(
            f"<[{added[x].id}]>" if self._is_special(x) else json.dumps(x, ensure_ascii=False) for x in pieces
        )


def _on_deep_stack(build: Callable[[], Grammar]) -> Grammar:
    """The caller's may have as little as 1 MiB."""
    with ThreadPoolExecutor(1) as thread:
        with _STACK_LOCK:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = thread.submit(build)
            finally:
                threading.stack_size(usual)
        return result.result()


def _checked(schemas: Mapping[str, object]) -> dict[str, str]:
    """Each as JSON text."""
    copier = JsonCopier("the schema", MAX_VALUES, MAX_DEPTH)
    copies = {rule: copier.copy(schema) for rule, schema in schemas.items()}
    if sum(map(len, copier.strings)) > MAX_CHARACTERS:
        raise ValueError(f"the schema has over {MAX_CHARACTERS:,} characters")
    for schema in copies.values():
        references: dict[str, int] = {}
        _walk(schema, 1, references)
        # No chain of references can be deeper than this.
        if sum(references.values()) > MAX_REFERENCE_DEPTH:
            raise ValueError(f"the schema has too many $refs: their depths add up to over {MAX_REFERENCE_DEPTH}")
    try:
        return {rule: json.dumps(schema | {"x-guidance": _STYLE}, allow_nan=False) for rule, schema in copies.items()}
    except ValueError as error:
        raise ValueError(f"the schema is not valid JSON: {error}") from None


def _walk(value: object, depth: int, references: dict[str, int]) -> None:
    """Notes the deepest place of each reference."""
    if isinstance(value, dict):
        if isinstance(target := value.get("$ref"), str):
            references[target] = max(references.get(target, 0), depth)
        for key, most in MAX_ENTRIES.items():
            if isinstance(value.get(key), dict | list) and len(value[key]) > most:
                raise ValueError(f"the schema has over {most} entries in one {key!r}")
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _walk(item, depth + 1, references)
