"""The tiling of a kernel that imports `group_loop.wgsl`: linear's quantised GEMV, and the experts' GEMVs."""

from typing import NamedTuple

from tilewright.quant.formats import GROUP
from tilewright.quant.shaders.webgpu import Part
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.device import Traits
from tilewright.spec import ceil_div, clamp, dtype_of


class Teams(NamedTuple):
    team: int  # threads along K; a multiple of 4
    quads: int  # teams, each with four rows of the weight; even, for a gate
    block_m: int = 1  # rows of x that share the decoding of the weight

    @property
    def chunk(self) -> int:
        """Groups that are staged at a time: if that is enough, eight values for each thread."""
        return self.team * max(self.quads // (4 * self.block_m), 1)

    @property
    def passes(self) -> int:
        return ceil_div(4 * self.block_m * self.chunk, self.team * self.quads)

    def shared_bytes(self, in_bytes: bool) -> int:
        """At most."""
        partials = max((self.quads + 1) * (self.team + 4), self.passes * self.quads * self.team)
        return 64 + 16 * (partials + self.block_m * ((self.chunk + 7) * (5 if in_bytes else 9) + 8 * (self.quads + 1)))

    def constants(self, in_bytes: bool) -> dict[str, int]:
        threads = self.team * self.quads
        sizes = {"THREADS": threads, "TEAM": self.team, "QUADS": self.quads, "BLOCK_M": self.block_m}
        return sizes | {"CHUNK": self.chunk, "PASSES": self.passes, "IN_BYTES": in_bytes}


def takes_bytes(x: Array, parts: tuple[Part, ...]) -> bool:
    """Whether the inputs are rounded to integers, as `dot.wgsl` says. A float32 operand keeps its products."""
    are_integers = all(part.format.element.kind in ("integer", "lattice") for part in parts)
    return are_integers and x.owner.traits().byte_dots and dtype_of(x) != "float32"


def quantized_teams(block_m: int, n: int, k: int, in_bytes: bool, traits: Traits) -> Teams:
    """The longest teams with which a large GPU holds all the rows at once, if the adapter allows them."""
    if not traits.is_gpu:
        return Teams(4, 8, min(block_m, 2))
    groups = max(k // GROUP, 1)
    # More rows of x, or inputs in floats, take more registers and workgroup memory.
    longest = clamp((1 << 19) // (max(n, 1) * min(block_m, 2) * (1 if in_bytes else 2)), 32, 256)
    if block_m == 4 and n > 1 << 14:
        longest = 16
    for most in (size for size in (256, 128, 64, 32, 16) if size <= longest):
        team = 4 * ceil_div(groups, 4 * ceil_div(groups, most))
        teams = Teams(team, 8 if block_m == 4 or (team <= 32 and in_bytes) else 4, block_m)
        if team * teams.quads <= traits.thread_limit and teams.shared_bytes(in_bytes) <= traits.shared_bytes:
            return teams
    return quantized_teams(block_m // 2, n, k, in_bytes, traits)
