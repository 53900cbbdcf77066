"""What a launch rule and a shader may know about a Vulkan adapter."""

from typing import NamedTuple


class Traits(NamedTuple):
    matrix: tuple[int, int, int]  # the (m, n, k) of one cooperative product
    tile: int  # the side of the smallest square that whole matrices of each role cover
    lanes: int
    shared_bytes: int
    num_sms: int
    float_atomics: bool
    grid_limit: int
    push_bytes: int
    is_gpu: bool

    @property
    def stage_units(self) -> int:
        """The workgroup memory that matrices.slang leaves a kernel, in its units of 16 bytes."""
        return (self.shared_bytes - 4 * self.tile**2) // 16
