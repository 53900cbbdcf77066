"""What `include/matrices.wgsl` must know of an adapter's tensor cores."""

from collections.abc import Iterable
from typing import NamedTuple


class Matrix(NamedTuple):
    """A subgroup's tile, with float16 operands and float32 sums."""

    m: int
    n: int
    k: int
    lanes: int
    asks_for_lanes: bool


def best_matrix(offered: Iterable[tuple[int, int, int, int, int]], can_ask_for_lanes: bool) -> Matrix | None:
    """Each that is offered is m, n and k, and then the fewest and the most lanes that it may run on."""
    usable = [
        # With 32 lanes, an AMD card has the registers for the same tiling as any other.
        Matrix(m, n, k, min(max(32, fewest), most), can_ask_for_lanes)
        for m, n, k, fewest, most in offered
        if {m, n, k} <= {8, 16} and (fewest == most or can_ask_for_lanes)
    ]
    # The kernels share their work among this many lanes, and no other count.
    usable = [each for each in usable if each.lanes in (8, 16, 32, 64)]
    return max(usable, key=lambda each: each.m * each.n * each.k, default=None)
