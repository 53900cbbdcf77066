"""What a benchmark reports."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.errors import UnsupportedError, is_out_of_memory

OURS = "Tilewright"


class Limits(NamedTuple):
    copy_bytes_per_s: float  # read and written
    matmul_flops_per_s: float | None  # bfloat16, where torch can drive the device

    def floor_seconds(self, moved_bytes: int, flops: int) -> float | None:
        computing = flops / self.matmul_flops_per_s if self.matmul_flops_per_s else 0.0
        if flops > 100 * moved_bytes and not computing:
            return None
        return max(moved_bytes / self.copy_bytes_per_s, computing) or None


@dataclass
class Timing:
    """`seconds` is for one call, or for one token. Without it, `problem` says why."""

    seconds: float | None = None
    host_seconds: float | None = None
    peak_bytes: int | None = None
    problem: str | None = None


@dataclass
class Result:
    op: str
    name: str
    floor_seconds: float | None
    flops: int = 0
    timings: dict[str, Timing] = field(default_factory=dict)
    memory: dict[str, int] = field(default_factory=dict)
    # How many tokens one timed call handles. If any, the figure is shown as a rate.
    tokens: int = 0
    notes: dict[str, str] = field(default_factory=dict)

    def time_ours(self, measure: Callable[[], Timing]) -> None:
        try:
            self.timings[OURS] = measure()
        except (RuntimeError, MemoryError) as error:
            if not isinstance(error, UnsupportedError) and not is_out_of_memory(error):
                raise
            self.timings[OURS] = Timing(problem=str(error).partition("\n")[0])

    def time_baseline(self, name: str, measure: Callable[[], Timing]) -> None:
        try:
            self.timings[name] = measure()
        except ModuleNotFoundError as error:
            self.timings[name] = Timing(problem=f"{error.name} is not installed")
        # A baseline may refuse a shape or a GPU in any way. That is reported, and spoils no other figure.
        except Exception as error:
            self.timings[name] = Timing(problem=f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0])
