"""A tool's JSON Schema as a grammar for arguments that are not JSON.

It may allow less than the schema does, and never more. Numbers, and strings in JSON's quotes, are left to llguidance,
which must also accept the whole schema, so that this can trust its form.
"""

import json
import re
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from tilewright.llm.text.formats.schemas import KINDS, constants, kind_of, possible_values, resolved, stated_kinds
from tilewright.llm.text.formats.syntax import JSON, Syntax
from tilewright.llm.text.lark import ANY_TEXT, Rules, SchemaError, either, plain

Schema = dict[str, Any]

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "integer": _BOUNDS,
    "number": _BOUNDS,
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "object": ("properties", "required", "additionalProperties"),
}
_APPLIED = {"type", "enum", "const", *(key for keys in _KEYWORDS.values() for key in keys)}
_REFUSED = ("patternProperties", "minProperties", "maxProperties", "additionalItems")
# For the schemas that references and unions expand to: how deep they go, and how much text they are.
_DEEPEST, _MOST_CHARACTERS = 64, 2_000_000

# Unlike any text, its opposite is plainly empty. llguidance would otherwise try every length that a string has left.
_ANY_BYTES = r"(~/[^\s\S]/)"
_WORDS = {None: "null|None", True: "true|True", False: "false|False"}
# All that the parser may take for another kind than a string.
_NUMBER = r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?"
_SPACES = r"[\s\x1c-\x1f]*"
_LOOKALIKES = {
    "integer": _NUMBER,
    "number": _NUMBER,
    "boolean": f"{_WORDS[True]}|{_WORDS[False]}",
    "null": _WORDS[None],
}
_BRACKETS = {"array": "[", "object": "{"}

_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE += "|[0-9]{2}(0[48]|[2468][048]|[13579][26])-02-29|2000-02-29"
_HOUR, _BYTE, _HEX = "([01][0-9]|2[0-3]):[0-5][0-9]", "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])", "[0-9a-fA-F]"
_TIME, _LABEL = rf"{_HOUR}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_HOUR})", "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_CLOCK, _GROUP = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)", _HEX + "{1,4}"
_IN_URI = "([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": f"P([0-9]+W|{_CLOCK}|([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_CLOCK})?)",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[\w%+'-]+(\.[\w%+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_IN_URI}(#{_IN_URI})?",
    "uuid": "-".join(f"{_HEX}{{{count}}}" for count in (8, 4, 4, 4, 12)),
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": f"({_GROUP}:){{7}}({_GROUP}|:)|::|"
    + "|".join(f"{f'({_GROUP}:){{{left}}}' if left else ':'}(:|(:{_GROUP}){{1,{7 - left}}})" for left in range(7)),
}


class ArgumentGrammar:
    """For the tools of one request."""

    def __init__(self, rules: Rules, syntax: Syntax) -> None:
        self._rules, self._syntax = rules, syntax
        self._root: Schema = {}
        self._names: dict[tuple[str, Syntax, str], str] = {}
        self._count = self._characters = 0
        # Rules that have a name and no body yet. A schema may refer to itself, or go deeper than Python's stack.
        self._waiting: deque[tuple[str, Callable[[], str]]] = deque()

    def rule(self, parameters: Schema) -> str:
        self._root, self._names = parameters, {}
        objects = [self._of_kind("object", each, self._syntax) for each in self._alternatives(parameters)]
        while self._waiting:
            inner, body = self._waiting.popleft()
            self._rules.define(inner, body())
        return self._rules.rule(either(*objects))

    def _value(self, schema: Any, syntax: Syntax, key: str = "") -> str:
        """With the syntax's `value_end`."""
        kinds = possible_values(self._root, key).kinds if syntax.value_end else set()
        if (known := (json.dumps(schema), syntax, " ".join(sorted(kinds)))) not in self._names:
            self._count += 1
            self._names[known] = f"value_{self._count}"
            self._waiting.append((self._names[known], lambda: self._any_value(schema, syntax, kinds)))
        return self._names[known]

    def _any_value(self, schema: Any, syntax: Syntax, parsed_kinds: set[str]) -> str:
        options = []
        for each in self._alternatives(schema):
            if syntax.value_end and not each:
                return self._string({}, syntax, set())
            listed, kinds = constants(each), stated_kinds(each) or list(KINDS)
            for kind in kinds if listed is None else [x for x in kinds if x in map(kind_of, listed)]:
                if kind == "string":
                    options.append(self._string(each, syntax, parsed_kinds - {"string"}))
                # Where the parser would give a string, only a string may come.
                elif not syntax.value_end or kind in parsed_kinds:
                    value = self._of_kind(kind, each, syntax.inner or syntax)
                    options.append(f"{value} {self._rules.literal(syntax.value_end)}")
        if not options:
            raise SchemaError("a part of it allows no value")
        return either(*options)

    def _alternatives(self, schema: Any, depth: int = 0) -> list[Schema]:
        """A value may match any. They have only keywords that are applied, and none that refers or combines."""
        if depth > _DEEPEST:
            raise SchemaError(f"its references and unions go over {_DEEPEST} deep, or in a circle")
        if isinstance(schema, bool):
            return [{}] * schema
        if not isinstance(schema, dict):
            raise SchemaError("in this model's format of calls, a $ref must start with '#/', and items be one schema")
        if refused := [key for key in _REFUSED if key in schema]:
            raise SchemaError(f"this model's format of calls cannot take {refused[0]!r}")
        # Each is a list of which one must match.
        groups = [[part] for part in schema.get("allOf", ())]
        groups += [schema[key] for key in ("anyOf", "oneOf") if key in schema]
        groups += [[resolved(self._root, schema["$ref"])]] if "$ref" in schema else []
        found = [self._merged({}, {key: value for key, value in schema.items() if key in _APPLIED})]
        for group in groups:
            others = [other for part in group for other in self._alternatives(part, depth + 1)]
            found = [self._merged(each, other) for each in found for other in others]
        return found

    def _merged(self, first: Schema, second: Schema) -> Schema:
        both = first | second
        self._characters += len(json.dumps(both)) + 16
        if self._characters > _MOST_CHARACTERS:
            raise SchemaError(f"its references and unions expand to over {_MOST_CHARACTERS:,} characters")
        if "required" in both:
            both["required"] = list(dict.fromkeys([*first.get("required", ()), *second.get("required", ())]))
        clashes = [key for key in first.keys() & second.keys() - {"required"} if first[key] != second[key]]
        # These mean "all but the others in this schema".
        for rest, listed in ("additionalProperties", "properties"), ("items", "prefixItems"):
            clashes += [rest for part in (first, second) if rest in part and listed in both and listed not in part]
        if clashes:
            raise SchemaError(f"this model's format of calls cannot combine schemas that differ in {min(clashes)!r}")
        return both

    def _of_kind(self, kind: str, schema: Schema, syntax: Syntax) -> str:
        """Any kind but a string."""
        own = {key: schema[key] for key in _KEYWORDS.get(kind, ()) if key in schema}
        listed = constants(schema)
        listed = listed and [value for value in listed if kind_of(value) == kind]
        if kind in ("integer", "number"):
            return self._rules.json(own | {"type": kind} | ({"enum": listed} if listed else {}))
        if kind in ("boolean", "null"):
            return f"/{'|'.join(_WORDS[x] for x in listed or ([None] if kind == 'null' else [True, False]))}/"
        if listed and own:
            raise SchemaError(f"this model's format of calls cannot take {min(own)!r} beside a constant {kind}")
        build = self._object if kind == "object" else self._array
        return either(*(build(each, syntax) for each in (map(_exactly, listed) if listed else [own])))

    def _object(self, schema: Schema, syntax: Syntax) -> str:
        rules, required = self._rules, schema.get("required", ())
        # Beside those that it lists, a model is offered other keys only if the schema asks for them.
        others = schema.get("additionalProperties", not schema.get("properties"))
        declared = dict.fromkeys(required, schema.get("additionalProperties", True)) | schema.get("properties", {})
        keys = list(dict.fromkeys([*schema.get("properties", {}), *required]))
        comma = self._separator(syntax)
        # The members that are left, if none has come yet, and if one has.
        first = rest = ""
        if others is not False:
            any_key = " & ~".join([_regex(_key_pattern(syntax)), *map(plain, keys)])
            member = rules.rule(f"{self._key(any_key, syntax)} {self._value(others, syntax)}")
            rest = f"({comma} {member})*"
            first = f"({member} {rest})?"
        for key in reversed(sorted(keys, key=str.lower) if syntax.is_sorted else keys):
            if declared[key] is False:
                continue
            if syntax is not JSON and not re.fullmatch(_key_pattern(syntax), key):
                raise SchemaError(f"this model's format of calls cannot spell the key {key[:80]!r}")
            spelt = plain(plain(key)[1:-1] if syntax is JSON else key)
            member = rules.rule(f"{self._key(spelt, syntax)} {self._value(declared[key], syntax, key)}")
            first = rules.rule(f"{member} {rest}" + ("" if key in required else f" | {first or plain('')}"))
            rest = rules.rule(f"({comma} {member}){'' if key in required else '?'} {rest}")
        return rules.rule(f"{rules.literal(syntax.braces[0])} {first} {rules.literal(syntax.braces[1])}".strip())

    def _array(self, schema: Schema, syntax: Syntax) -> str:
        fewest, most, comma = schema.get("minItems", 0), schema.get("maxItems"), self._separator(syntax)
        item = schema.get("items", True)
        fixed = list(schema.get("prefixItems") or [item] * (item is not False))[:most]
        rest = ""
        if item is not False and (most is None or most > len(fixed)):
            counts = f"{max(fewest - len(fixed), 0)},{'' if most is None else most - len(fixed)}"
            rest = f"({comma} {self._value(item, syntax)}){{{counts}}}"
        for index, each in reversed(list(enumerate(fixed))):
            body = f"({comma if index else ''} {self._value(each, syntax)} {rest})"
            rest = self._rules.rule(body + "?" * (index >= fewest))
        return f'"[" {rest} "]"'

    def _string(self, schema: Schema, syntax: Syntax, other_kinds: set[str]) -> str:
        """With no quotes, it must not look like one of the `other_kinds` that the parser would try."""
        own = {key: schema[key] for key in _KEYWORDS["string"] if key in schema}
        listed = [value for value in constants(schema) or () if isinstance(value, str)]
        if not (end := syntax.quote or syntax.value_end):
            return self._rules.json(own | {"type": "string"} | ({"enum": listed} if listed else {}))
        terms = [
            either(*map(plain, listed)) if listed else ANY_TEXT,
            f"~({ANY_TEXT} {plain(end.strip())} {_ANY_BYTES})",
        ]
        if own.keys() & {"minLength", "maxLength"}:
            terms.append(f"/(?s:.{{{own.get('minLength', 0)},{own.get('maxLength', '')}}})/")
        if "format" in own:
            if own["format"] not in _FORMATS:
                raise SchemaError(f"this model's format of calls cannot take the format {own['format']!r}")
            terms.append(_regex(_FORMATS[own["format"]]))
        if "pattern" in own:
            terms.append(_regex(_anchored(own["pattern"])))
        for kind in () if listed else sorted(other_kinds):
            if kind in _BRACKETS:
                terms.append(f"~({_regex(_SPACES)} {plain(_BRACKETS[kind])} {_ANY_BYTES})")
            else:
                # The lexer would also take the first character of the end as more of a string.
                padded = _regex(f"{_SPACES}({_LOOKALIKES[kind]}){_SPACES}")
                terms.append(f"~({padded} ({plain(end[0])} {_ANY_BYTES})?)")
        return f"{self._rules.literal(syntax.quote)} {self._rules.ended(' & '.join(terms), end)}"

    def _key(self, text: str, syntax: Syntax) -> str:
        before, after = syntax.around_key
        return f"{self._rules.literal(before)} {self._rules.ended(text, after)}" + ' " "?' * syntax.is_spaced

    def _separator(self, syntax: Syntax) -> str:
        return self._rules.literal(syntax.separator) + ' " "?' * syntax.is_spaced


def _exactly(value: list[Any] | Mapping[str, Any]) -> Schema:
    if isinstance(value, list):
        return {"prefixItems": [{"const": item} for item in value], "items": False, "minItems": len(value)}
    properties = {key: {"const": item} for key, item in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}


def _key_pattern(syntax: Syntax) -> str:
    """The parser trims a key."""
    banned = r"\x00-\x1f" + "".join(rf"\x{ord(character):02x}" for character in syntax.not_in_keys)
    return rf"[^\s{banned}]([^{banned}]*[^\s{banned}])?"


def _anchored(pattern: str) -> str:
    """A schema's pattern may match anywhere."""
    before, pattern = ("", pattern[1:]) if pattern.startswith("^") else ("(?s:.*)", pattern)
    return f"{before}({pattern[:-1]})" if re.search(r"(?<!\\)(\\\\)*\$\Z", pattern) else f"{before}({pattern})(?s:.*)"


def _regex(pattern: str) -> str:
    import llguidance

    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/"
