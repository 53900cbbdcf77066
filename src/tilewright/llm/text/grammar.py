"""Holds a reply to a JSON Schema, or to calls of some tools, with llguidance."""

import re
import reprlib
import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tilewright.llm.text.formats.argument_grammar import ArgumentGrammar
from tilewright.llm.text.formats.base import ToolFormat
from tilewright.llm.text.formats.harmony import Harmony
from tilewright.llm.text.formats.json_calls import BARE_START
from tilewright.llm.text.json_data import JsonCopier
from tilewright.llm.text.lark import ANY_TEXT, LINE_END, Rules, SchemaError, either, plain
from tilewright.llm.text.reply_parser import ANALYSIS, ReplyShape
from tilewright.llm.text.tokenizer import Tokenizer
from tilewright.spec import ceil_div

# For one schema, or all the tools that may be called. llguidance recurses on the native stack, so a schema that is too
# deep would end the process, and its time grows as the square of some keywords' entries.
MAX_CHARACTERS, MAX_VALUES, MAX_DEPTH, MAX_REFERENCE_DEPTH = 200_000, 20_000, 64, 4096
MAX_ENTRIES = {"properties": 500, "required": 500, "prefixItems": 500, "oneOf": 100, "patternProperties": 8}
_ASSERTIONS = frozenset((
    "$dynamicRef", "$ref", "additionalItems", "additionalProperties", "allOf", "anyOf", "const", "contains",
    "dependencies", "dependentRequired", "dependentSchemas", "enum", "exclusiveMaximum", "exclusiveMinimum", "format",
    "if", "items", "maxItems", "maxLength", "maxProperties", "maximum", "minItems", "minLength", "minProperties",
    "minimum", "multipleOf", "not", "oneOf", "pattern", "patternProperties", "prefixItems", "properties",
    "propertyNames", "required", "type", "unevaluatedItems", "unevaluatedProperties", "uniqueItems",
))  # fmt: skip
_ANNOTATIONS = ("$comment", "$defs", "$id", "$schema", "default", "definitions", "description", "examples", "title")
_STACK_BYTES, _STACK_LOCK = 128 << 20, threading.Lock()
_LONGEST_CAUSE = 300
# The parts of an error that quote our grammar, which the caller never wrote.
_ABOUT_LARK = re.compile(r"^at \S+ (failed to compile JSON schema: )?|(\n *\d+ \||<non-verbose/>).*", re.DOTALL)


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
            raise SchemaError(cause)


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
        tools: Mapping[str, Any],
        eos_tokens: Collection[int],
        allows_text: bool,
    ) -> Grammar:
        """Any reasoning that `shape` allows is free. Then comes JSON that matches `schema`, or calls of `tools`.

        If it `allows_text`, the answer too is free, until it opens a call.
        """
        import llguidance

        if schema is not None:
            require_schema(schema, "the schema")
        copier = JsonCopier("the schema", MAX_VALUES, MAX_DEPTH)
        tools = {name: _checked(parameters, copier) for name, parameters in tools.items()}
        vocabulary, rules = self._built(eos_tokens), Rules(self._special_id)
        answer = None if schema is None else rules.json(_checked(schema, copier))

        def started(lark: str) -> Grammar:
            limits = llguidance.LLParserLimits(verbose_errors=False)
            grammar = Grammar(llguidance.LLMatcher(vocabulary, lark, log_level=0, limits=limits), self._vocab_size)
            grammar.allowed()
            return grammar

        def build() -> Grammar:
            argument_rule: Callable[[Any], str] = rules.json
            if tools and shape.tool_format and shape.tool_format.syntax:
                # llguidance refuses a keyword that is unknown or misused, and a oneOf whose parts overlap.
                as_json = Rules(self._special_id)
                started(as_json.text(either(*map(as_json.json, tools.values()))))
                argument_rule = ArgumentGrammar(rules, shape.tool_format.syntax).rule
            arguments = {name: argument_rule(parameters) for name, parameters in tools.items()}
            return started(rules.text(_reply(rules, shape, arguments, ANY_TEXT if allows_text else answer)))

        return _on_deep_stack(build)

    def _built(self, eos_tokens: Collection[int]) -> Any:
        import llguidance

        with self._lock:
            if self._vocabulary is None:
                if not (ends := sorted(token for token in eos_tokens if 0 <= token < self._vocab_size)):
                    raise ValueError("a schema needs an EOS token to end the reply with, and this model has none")
                size = max(self._vocab_size, self._tokenizer.size)
                self._vocabulary = llguidance.LLTokenizer(self._tokenizer.to_json(), n_vocab=size, eos_token=ends)
            return self._vocabulary

    def _special_id(self, text: str) -> int | None:
        """If it is special to llguidance, which never takes such a token as text."""
        token = self._tokenizer.added_tokens.get(text)
        return token.id if token is not None and self._vocabulary.is_special_token(token.id) else None


def _reply(rules: Rules, shape: ReplyShape, arguments: Mapping[str, str], answer: str | None) -> str:
    """Reasoning, and then calls or the `answer`. If that is ANY_TEXT, text may also come before the calls."""
    form, is_free = shape.tool_format, answer == ANY_TEXT
    if shape.thinking == ANALYSIS:
        return Harmony().reply_grammar(rules, arguments, answer, shape.is_continued)
    answers = [answer] if answer else []
    if form and is_free:
        answers = _text_then_calls(rules, form, arguments, shape.is_single)
    elif form and arguments:
        answers.append(f"{form.grammar(arguments, shape.is_single, rules.literal)} {LINE_END}")
    # SentencePiece starts a word with a space.
    start = f'" "? {either(*answers)}'
    if not shape.thinking:
        return start
    thought = rf"{rules.up_to(shape.thinking.closer)} /\n\n?/?"
    opener = shape.thinking.opener
    opening = rules.up_to(opener, r"/\s*/") if is_free else f"{LINE_END} {rules.literal(opener)}"
    return f"{thought} {start}" if shape.is_thinking else f"({opening} {thought})? {start}"


def _text_then_calls(rules: Rules, form: ToolFormat, arguments: Mapping[str, str], is_single: bool) -> list[str]:
    """The kinds of answer. A lazy lexeme that matches ends all others, so text cannot go on past an opener."""
    calls = form.grammar(arguments, is_single, rules.literal, omitted=form.openers[0])
    answers = [f"({ANY_TEXT})?", f'{either(*map(rules.up_to, form.openers))} " "? {calls} {LINE_END}']
    if form.may_be_bare:
        more = rules.rule(form.later_calls(arguments, is_single, rules.literal) + ' "]"?')
        for name, rule in arguments.items():
            before, after = form.around(name)
            start, middle = rules.lazy(f"/{BARE_START}/ {plain(plain(name))}"), before.partition(f": {plain(name)}")[2]
            answers.append(f"{start} {rules.literal(middle)} {rule} {rules.literal(after)} {more}")
    return answers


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


def require_schema(schema: object, subject: str) -> None:
    """JSON Schema ignores unknown keys, so a wrapper or an example of a reply would allow anything."""
    if not isinstance(schema, Mapping):
        raise TypeError(f"{subject} must be a JSON Schema as a mapping, got {type(schema).__name__}")
    if _ASSERTIONS.isdisjoint(schema) and (unknown := [key for key in schema if key not in _ANNOTATIONS]):
        raise ValueError(
            f"{subject} would allow any JSON: it has no keyword such as 'type', and the keys {reprlib.repr(unknown)} "
            "mean nothing in JSON Schema; give the schema itself, with nothing around it"
        )


def _checked(schema: object, copier: JsonCopier) -> Any:
    """A copy. The limits hold for all that `copier` has copied."""
    copy = copier.copy(schema)
    if sum(map(len, copier.strings)) > MAX_CHARACTERS:
        raise ValueError(f"the schema has over {MAX_CHARACTERS:,} characters")
    references: dict[str, int] = {}
    _walk(copy, 1, references)
    # No chain of references can be deeper than this.
    if sum(references.values()) > MAX_REFERENCE_DEPTH:
        raise ValueError(f"the schema has too many $refs: their depths add up to over {MAX_REFERENCE_DEPTH}")
    return copy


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
