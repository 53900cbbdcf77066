"""Tile sizes for the attention kernel."""

from typing import NamedTuple

from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target


class Plan(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    has_inner: bool  # a second loop, with no mask
    descriptors: bool
    programs_per_processor: int


@launch_rule("triton.attention")
def plan(packed_rows: int, channels: int, itemsize: int, target: Target) -> Plan:
    """`packed_rows` is queries × heads per KV head. Two sizes of tile serve them all, so lengths compile nothing."""
    row_bytes = channels * itemsize
    if packed_rows <= 16:
        # Wide heads leave shared memory for one program only.
        resident = 2 if row_bytes <= 256 else 1
        best = Plan(16, 64, 4, 3, has_inner=False, descriptors=False, programs_per_processor=resident)
    elif itemsize == 4 or channels > 256:
        best = Plan(32, 32, 4 if channels <= 64 else 8, 2, has_inner=False, descriptors=False, programs_per_processor=1)
    elif target.is_hopper and channels <= 128:
        # Two such programs fit on a processor, and one's softmax hides behind the other's products.
        best = Plan(64, 64, 4, 3, has_inner=True, descriptors=True, programs_per_processor=2)
    else:
        best = Plan(128, 64, 8, 3, has_inner=True, descriptors=target.is_hopper, programs_per_processor=1)

    # The queries, each stage's keys and values, and room to pass the weights between the two products.
    while (best.rows + 2 * best.stages * best.keys) * row_bytes + 2048 > target.shared_bytes:
        if best.stages > 2:
            best = best._replace(stages=best.stages - 1)
        elif best.rows > 2 * best.keys or (best.keys == 16 and best.rows > 16):
            best = best._replace(rows=best.rows // 2, warps=4)
        elif best.keys > 16:
            best = best._replace(keys=best.keys // 2)
        else:
            return best._replace(stages=1)
    return best
