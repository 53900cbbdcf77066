"""Launches the convolution's shader, for `causal_conv` and for the mixers."""

import math
from pathlib import Path
from typing import NamedTuple

from tilewright.ops._common.sequences import BAD_OFFSETS, counts
from tilewright.runtime.faults import Fault
from tilewright.runtime.outputs import new_output
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.launch import Operand, launch
from tilewright.spec import ceil_div

_SHADER = Path(__file__).with_name("conv.wgsl")
_THREADS = 64
_BLOCK_T = 8


class Pool(NamedTuple):
    """States that move between `slots` in place, and the fault of a slot that is out of range."""

    states: Array
    slots: Array
    fault: Fault


def launch_conv(
    x: Array,
    weight: Array,
    bias: Array | None,
    offsets: Array | None,
    y: Array,
    activation: str | None,
    *,
    initial: Array | None = None,
    last: Array | None = None,
    pool: Pool | None = None,
    first: int = 0,
    gated: bool = False,
) -> None:
    """Convolves x's channels from `first` on. If `gated`, they are b, c and x, and the result is `c * conv(b * x)`."""
    (count, tokens), (channels, taps), stride = counts(x, offsets), weight.shape, x.shape[-1]
    has_body = offsets is not None or tokens > count * (taps - 1)
    states, slots, fault = pool or (None, None, None if offsets is None else BAD_OFFSETS)
    launch(
        _SHADER,
        (count + has_body * ceil_div(tokens, _BLOCK_T)) * ceil_div(channels, 4 * _THREADS),
        reads={
            "x": Operand(x, 4, math.gcd(stride, first, channels)),
            "weight": weight,
            "bias": Operand(bias, 4, channels),
            "initial": Operand(initial, 4, channels),
            "offsets": offsets,
            "slots": slots,
        },
        writes={name: Operand(array, 4, channels) for name, array in {"y": y, "last": last, "pool": states}.items()},
        constants={
            "THREADS": _THREADS,
            "BLOCK_T": _BLOCK_T,
            "CHANNELS": channels,
            "TAPS": taps,
            "STRIDE": stride,
            "FIRST": first,
            "GATED": gated,
            "ACTIVATION": activation,
            "BAD_OFFSETS": BAD_OFFSETS.code,
        },
        params={"count": count, "tokens": tokens, "pool_size": 0 if states is None else states.shape[0]},
        fault=fault,
    )


def convolve(
    x: Array,
    weight: Array,
    bias: Array | None,
    initial_state: Array | None,
    offsets: Array | None,
    activation: str | None,
    return_state: bool,
) -> list[Array]:
    y, (channels, taps) = new_output(x, x.shape), weight.shape
    last = new_output(x, (counts(x, offsets)[0], taps - 1, channels)) if return_state else None
    launch_conv(x, weight, bias, offsets, y, activation, initial=initial_state, last=last)
    return [y] if last is None else [y, last]
