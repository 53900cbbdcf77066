"""A decoder is a tree of frozen parts. An adapter or a trainer makes its own copy, which shares the weights."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

Tree = TypeVar("Tree")
Found = TypeVar("Found")


def rewritten(tree: Tree, kind: type[Found], replace: Callable[[Found], Any]) -> Tree:
    """`tree`, with `replace(part)` for each part of that kind. A part that has none inside it is not copied."""
    node: Any = tree
    if isinstance(node, kind):
        return replace(node)
    if isinstance(node, list | tuple):
        items = [rewritten(item, kind, replace) for item in node]
        if all(new is old for new, old in zip(items, node, strict=True)):
            return tree
        rebuild: Any = getattr(node, "_make", type(node))
        return rebuild(items)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        old = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
        changes = {name: new for name in old if (new := rewritten(old[name], kind, replace)) is not old[name]}
        copy: Any = dataclasses.replace(node, **changes) if changes else node
        return copy
    return tree


def parts_of(tree: object, kind: type[Found]) -> list[Found]:
    found: list[Found] = []

    def keep(part: Found) -> Found:
        found.append(part)
        return part

    rewritten(tree, kind, keep)
    return found
