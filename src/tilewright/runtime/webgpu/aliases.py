"""WebGPU forbids a launch to bind one writable buffer twice, as an op that works in place would. wgpu does not check.

For Dawn, which does, such operands share the first one's variable, and so must agree on its type.
"""

import re
from collections.abc import Sequence
from typing import Any

from tilewright.runtime.shader.launch import Binding
from tilewright.spec import NUMPY_DTYPES

# Each slot that is left unbound, with the slot that stands in for it.
Aliases = tuple[tuple[int, int], ...]


def share(bindings: list[Binding], buffers: list[Any], allocations: Sequence[object]) -> Aliases:
    """Gives the written operands of each allocation one type, and puts None for each repeat of their buffers."""
    for allocation in set(allocations):
        group = [at for at, each in enumerate(allocations) if each is allocation and bindings[at].writable]
        if len({_element(bindings[at]) for at in group}) > 1:
            # Single words suit every operand, and are atomic for all if they are for one.
            words = [bindings[at]._replace(aligned=False) for at in group]
            any_atomic = any(_element(each)[1] for each in words)
            for at, each in zip(group, words, strict=True):
                bindings[at] = each._replace(atomic=True) if any_atomic and not _element(each)[1] else each
    first_slots: dict[int, int] = {}
    aliases = []
    for slot, writable in enumerate(each.writable for each in bindings for _ in range(each.segments)):
        if writable and (first := first_slots.setdefault(id(buffers[slot]), slot)) != slot:
            aliases.append((slot, first))
            buffers[slot] = None
    return tuple(aliases)


def rename(text: str, bindings: Sequence[Binding], aliases: Aliases) -> str:
    """Drops each alias's declaration from a prelude, and has its accessors use the variable that stands in."""
    names = [f"{each.name}_{segment}" for each in bindings for segment in range(each.segments)]
    for slot, first in aliases:
        text = re.sub(rf"@group\(0\) @binding\({slot}\)[^;]*;", "", text)
        text = re.sub(rf"\b{names[slot]}\[", f"{names[first]}[", text)
    return text


def _element(binding: Binding) -> tuple[int, bool]:
    """The words in each element that access.wgsl declares for a written operand, and whether they are atomic."""
    size = NUMPY_DTYPES[binding.dtype].itemsize
    return (min(binding.lanes * size // 4, 4), False) if binding.aligned else (1, binding.atomic or size < 4)
