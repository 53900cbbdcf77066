"""What a JSON Schema says of a value's type. It takes any schema, since only a strict tool's is ever checked."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

KINDS = ("string", "integer", "number", "boolean", "null", "array", "object")
_KIND_OF = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


class Values(NamedTuple):
    """Those that an argument may have. If its schema states no kinds, it may have any."""

    kinds: set[str]
    is_stated: bool
    # The ones that it lists.
    strings: set[str]


def kind_of(value: Any) -> str:
    return next((kind for cls, kind in _KIND_OF.items() if type(value) is cls), "null")


def constants(schema: Mapping[str, Any]) -> list[Any] | None:
    listed = schema.get("enum")
    return [schema["const"]] if "const" in schema else listed if isinstance(listed, list) else None


def stated_kinds(schema: Mapping[str, Any]) -> list[str]:
    stated = schema.get("type")
    stated = stated if isinstance(stated, list) else [stated]
    return [kind for kind in KINDS if kind in stated or (kind == "integer" and "number" in stated)]


def resolved(root: Mapping[str, Any], reference: Any) -> Any:
    """None unless it is a JSON Pointer into `root`."""
    if not isinstance(reference, str) or not (reference + "/").startswith("#/"):
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, Mapping) else None
    return found


def possible_values(root: Mapping[str, Any], key: str) -> Values:
    declared, others = [], []
    for schema in _parts(root, [root]):
        properties = schema.get("properties")
        declared += [properties[key]] if isinstance(properties, Mapping) and key in properties else []
        others.append(schema.get("additionalProperties"))
    kinds, strings = set[str](), set[str]()
    for schema in _parts(root, declared or others):
        listed = constants(schema) or []
        kinds.update(stated_kinds(schema), map(kind_of, listed), ["null"] * (schema.get("nullable") is True))
        strings.update(value for value in listed if isinstance(value, str))
    return Values(kinds or set(KINDS), bool(kinds), strings)


def _parts(root: Mapping[str, Any], schemas: list[Any]) -> Iterator[Mapping[str, Any]]:
    """Those, and all that they refer to or combine."""
    waiting, seen = list(schemas), set()
    while waiting:
        if isinstance(schema := waiting.pop(), Mapping) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            waiting.append(resolved(root, schema.get("$ref")))
            for key in ("anyOf", "oneOf", "allOf"):
                waiting += schema[key] if isinstance(schema.get(key), list) else []
