"""Launches a mixer's shaders: the convolution, the scan and the norm. A delta mixer's decode fuses the last two."""

import math
from pathlib import Path

from tilewright.ops._common.sequences import counts
from tilewright.ops._common.shaders.limits import launch_within_limits
from tilewright.ops.convolution.shaders.webgpu import Pool, launch_conv
from tilewright.ops.mixers import contract
from tilewright.ops.mixers.contract import Conv, Decay, Layout, States
from tilewright.ops.norm.contract import Norm
from tilewright.ops.scan.contract import BAD_SLOT
from tilewright.ops.scan.shaders.webgpu import plan_scan
from tilewright.runtime.outputs import new_output
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.launch import Operand
from tilewright.spec import ceil_div, clamp, next_power_of_two

_SCAN, _FINISH = Path(__file__).with_name("scan.wgsl"), Path(__file__).with_name("finish.wgsl")
_LARGEST_FLOAT = 3e38


def mix_delta(
    projected: Array, conv: Conv, decay: Decay, norm: Norm, states: States, offsets: Array | None, tiled_heads: bool
) -> Array:
    contract.require_own_memory("delta_mixer", states, projected)
    layout = contract.delta_layout(contract.sizes(conv, states.scan), tiled_heads)
    return _mix(projected, conv, decay, None, norm, states, offsets, layout, {})


def mix_mamba(
    projected: Array,
    conv: Conv,
    decay: Decay,
    skip: Array,
    norm: Norm,
    states: States,
    offsets: Array | None,
    least_step: float,
    most_step: float,
) -> Array:
    contract.require_own_memory("mamba_mixer", states, projected)
    layout = contract.mamba_layout(contract.sizes(conv, states.scan))
    # A driver may assume that nothing is infinite.
    limits = {"least_step": max(least_step, 0.0), "most_step": min(most_step, _LARGEST_FLOAT)}
    return _mix(projected, conv, decay, skip, norm, states, offsets, layout, limits)


def mix_conv(projected: Array, conv: Conv, states: States, offsets: Array | None) -> Array:
    contract.require_own_memory("conv_mixer", states, projected)
    y = new_output(projected, (*projected.shape[:-1], conv.weight.shape[0]))
    launch_conv(projected, *conv, offsets, y, None, pool=Pool(states.conv, states.slots, BAD_SLOT), gated=True)
    return y


def _mix(
    projected: Array,
    conv: Conv,
    decay: Decay,
    skip: Array | None,
    norm: Norm,
    states: States,
    offsets: Array | None,
    layout: Layout,
    step_limits: dict[str, float],
) -> Array:
    (count, tokens), stride, channels = counts(projected, offsets), projected.shape[-1], conv.weight.shape[0]
    convolved = new_output(projected, (tokens, channels), "float32")
    pool = Pool(states.conv, states.slots, BAD_SLOT)
    launch_conv(projected, *conv, offsets, convolved, "silu", pool=pool, first=layout.convolved)

    is_step, sizes = offsets is None and tokens == count, contract.sizes(conv, states.scan)
    plan = plan_scan(projected, offsets, *sizes, fuses_steps=layout.is_delta)
    fuses_norm = is_step and layout.is_delta and plan.has_whole_heads
    y = new_output(projected, (*projected.shape[:-1], sizes.values))
    scanned = y if fuses_norm else new_output(projected, y.shape, "float32")
    reads = {
        "convolved": Operand(convolved, 8, math.gcd(layout.key_dim, layout.value_dim)),
        "projected": Operand(projected, 4, math.gcd(stride, layout.z, layout.value_dim)),
        "offsets": offsets,
        "slots": states.slots,
    }
    weight = Operand(norm.weight, 4, layout.width)
    constants = {name.upper(): value for name, value in layout._asdict().items()}
    constants |= {"STRIDE": stride, "CHANNELS": channels}
    params = {"count": count, "tokens": tokens, "pool_size": states.conv.shape[0]}
    norm_params = {"eps": float(norm.eps), "weight_offset": float(norm.weight_offset)}
    plan.launch(
        _SCAN,
        count,
        reads=reads | decay._asdict() | {"weight": weight if fuses_norm else None},
        writes={"pool": states.scan, "out": Operand(scanned, 4, layout.value_dim)},
        constants=constants | {"CORRECTS": layout.is_delta, "NORMALIZES": layout.is_delta, "FUSES_NORM": fuses_norm},
        params=params | (norm_params if fuses_norm else step_limits),
    )
    if not fuses_norm:
        threads = clamp(next_power_of_two(ceil_div(layout.width, 4)), 32, 256)
        launch_within_limits(
            _FINISH,
            tokens * layout.groups,
            reads=reads | {"scanned": Operand(scanned, 4, layout.width), "skip": skip, "weight": weight},
            writes={"y": Operand(y, 4, layout.width)},
            constants=constants | {"THREADS": threads, "ACTIVATION": "silu"},
            params=params | norm_params,
        )
    return y
