"""Launches a mixer's shaders: the convolution, the scan and the norm. A delta mixer's decode fuses the last two."""

import math
from pathlib import Path

from tilewright.ops._common.sequences import counts
from tilewright.ops._common.shaders.limits import launch_within_limits
from tilewright.ops.convolution.shaders.webgpu import Pool, launch_conv
from tilewright.ops.mixers import contract
from tilewright.ops.mixers.contract import Conv, Decay, States
from tilewright.ops.norm.contract import Norm
from tilewright.ops.scan.contract import BAD_SLOT
from tilewright.ops.scan.shaders.webgpu import plan_scan
from tilewright.runtime.outputs import new_output
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.launch import Operand
from tilewright.spec import ceil_div, clamp, next_power_of_two

_SCAN, _FINISH = Path(__file__).with_name("scan.wgsl"), Path(__file__).with_name("finish.wgsl")
_LARGEST_FLOAT = 3e38


def mix_conv(projected: Array, conv: Conv, states: States, offsets: Array | None) -> Array:
    contract.require_own_memory("conv_mixer", states, projected)
    y = new_output(projected, (*projected.shape[:-1], conv.weight.shape[0]))
    launch_conv(projected, *conv, offsets, y, None, pool=Pool(states.conv, states.slots, BAD_SLOT), gated=True)
    return y


def mix_scan(
    projected: Array,
    conv: Conv,
    decay: Decay,
    skip: Array | None,
    norm: Norm,
    states: States,
    offsets: Array | None,
    tiled_heads: bool,
    step_limits: tuple[float, float],
) -> Array:
    contract.require_own_memory(contract.scan_op(skip), states, projected)
    sizes = contract.sizes(conv, states.scan)
    layout = contract.layout_of(sizes, skip, tiled_heads)
    (count, tokens), stride, channels = counts(projected, offsets), projected.shape[-1], conv.weight.shape[0]
    convolved = new_output(projected, (tokens, channels), "float32")
    pool = Pool(states.conv, states.slots, BAD_SLOT)
    launch_conv(projected, *conv, offsets, convolved, "silu", pool=pool, first=layout.convolved)

    is_step = offsets is None and tokens == count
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
    # A driver may assume that nothing is infinite.
    limits = {"least_step": max(step_limits[0], 0.0), "most_step": min(step_limits[1], _LARGEST_FLOAT)}
    plan.launch(
        _SCAN,
        count,
        reads=reads | decay._asdict() | {"weight": weight if fuses_norm else None},
        writes={"pool": states.scan, "out": Operand(scanned, 4, layout.value_dim)},
        constants=constants | {"CORRECTS": layout.is_delta, "NORMALIZES": layout.is_delta, "FUSES_NORM": fuses_norm},
        params=params | (norm_params if fuses_norm else {} if layout.is_delta else limits),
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
