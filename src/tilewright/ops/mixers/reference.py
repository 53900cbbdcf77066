"""The mixers in plain array code, from the references of their parts."""

from itertools import accumulate, pairwise

from tilewright.ops._common.array_api import arange, cast, namespace, widened
from tilewright.ops.activation.reference import activate
from tilewright.ops.convolution.reference import convolve
from tilewright.ops.mixers import contract
from tilewright.ops.mixers.contract import NO_LIMITS, Conv, Decay, States
from tilewright.ops.norm.contract import Norm
from tilewright.ops.norm.reference import normalized
from tilewright.ops.scan.contract import BAD_SLOT
from tilewright.ops.scan.reference import for_value_heads, scan, unit
from tilewright.spec import Tensor, dtype_of

__all__ = ["conv_mixer", "delta_mixer", "mamba_mixer"]


def delta_mixer(
    projected: Tensor,
    conv: Conv,
    decay: Decay,
    norm: Norm,
    states: States,
    *,
    tiled_heads: bool = False,
    offsets: Tensor | None = None,
) -> Tensor:
    contract.check_delta(projected, conv, decay, norm, states, offsets)
    return mix_scan(projected, conv, decay, None, norm, states, offsets, tiled_heads, NO_LIMITS)


def mamba_mixer(
    projected: Tensor,
    conv: Conv,
    decay: Decay,
    skip: Tensor,
    norm: Norm,
    states: States,
    *,
    step_limits: tuple[float, float] = NO_LIMITS,
    offsets: Tensor | None = None,
) -> Tensor:
    contract.check_mamba(projected, conv, decay, skip, norm, states, offsets)
    return mix_scan(projected, conv, decay, skip, norm, states, offsets, False, step_limits)


def conv_mixer(projected: Tensor, conv: Conv, states: States, *, offsets: Tensor | None = None) -> Tensor:
    contract.check_conv(projected, conv, states, offsets)
    return mix_conv(projected, conv, states, offsets)


def mix_scan(
    projected: Tensor, conv: Conv, decay: Decay, skip: Tensor | None, norm: Norm, states: States,
    offsets: Tensor | None, tiled_heads: bool, step_limits: tuple[float, float],
) -> Tensor:  # fmt: skip
    contract.require_own_memory(contract.scan_op(skip), states, projected)
    if skip is None:
        return _delta(projected, conv, decay, norm, states, offsets, tiled_heads)
    return _mamba(projected, conv, decay, skip, norm, states, offsets, *step_limits)


def _delta(
    projected: Tensor, conv: Conv, decay: Decay, norm: Norm, states: States, offsets: Tensor | None, tiled_heads: bool
) -> Tensor:
    size = contract.sizes(conv, states.scan)
    wide, rate, step_bias, weight = widened(projected, *decay, norm.weight)
    qkv, z, b, a = _split(wide, 2 * size.keys + size.values, size.values, size.value_heads, size.value_heads)
    q, k, v = _split(_convolved(qkv, conv, states, offsets, "silu"), size.keys, size.keys, size.values)
    q, k = (for_value_heads(unit(_heads(x, size.heads)), size.value_heads, tiled_heads) for x in (q, k))
    log_decay, beta = rate * activate(a + step_bias, "softplus"), activate(b, "sigmoid")
    operands = size.key_dim**-0.5 * q, k, _heads(v, size.value_heads), log_decay, beta
    out, last = scan(*operands, _read(states.scan, states.slots, wide), offsets, corrects=True)
    _write(last, states.scan, states.slots)
    out = namespace(out).reshape(normalized(out, weight, norm.eps, norm.weight_offset), z.shape)
    return _without_padding(out * activate(z, "silu"), projected, states, offsets)


def _mamba(
    projected: Tensor,
    conv: Conv,
    decay: Decay,
    skip: Tensor,
    norm: Norm,
    states: States,
    offsets: Tensor | None,
    least_step: float,
    most_step: float,
) -> Tensor:
    xp, size = namespace(projected), contract.sizes(conv, states.scan)
    wide, rate, step_bias, skip, weight = widened(projected, *decay, skip, norm.weight)
    z, xbc, a = _split(wide, size.values, size.values + 2 * size.keys, size.value_heads)
    x, b, c = _split(_convolved(xbc, conv, states, offsets, "silu"), size.values, size.keys, size.keys)
    b, c = (for_value_heads(_heads(each, size.heads), size.value_heads) for each in (b, c))
    x, step = _heads(x, size.value_heads), xp.clip(activate(a + step_bias, "softplus"), least_step, most_step)
    y, last = scan(c, b, x, rate * step, step, _read(states.scan, states.slots, wide), offsets, corrects=False)
    _write(last, states.scan, states.slots)
    gated = xp.reshape(y + skip[:, None] * x, z.shape) * activate(z, "silu")
    weight = None if weight is None else _heads(weight, size.heads)
    out = normalized(_heads(gated, size.heads), weight, norm.eps, norm.weight_offset)
    return _without_padding(xp.reshape(out, z.shape), projected, states, offsets)


def mix_conv(projected: Tensor, conv: Conv, states: States, offsets: Tensor | None) -> Tensor:
    contract.require_own_memory("conv_mixer", states, projected)
    b, c, x = _split(widened(projected)[0], *[conv.weight.shape[0]] * 3)
    # Rounded as the state will hold it, so that it does not matter where a prompt is cut into chunks.
    product = cast(cast(b * x, dtype_of(states.conv)), dtype_of(x))
    return _without_padding(c * _convolved(product, conv, states, offsets, None), projected, states, offsets)


def _split(x: Tensor, *widths: int) -> list[Tensor]:
    return [x[..., start:stop] for start, stop in pairwise(accumulate(widths, initial=0))]


def _heads(x: Tensor, heads: int) -> Tensor:
    return namespace(x).reshape(x, (*x.shape[:-1], heads, x.shape[-1] // heads))


def _convolved(x: Tensor, conv: Conv, states: States, offsets: Tensor | None, activation: str | None) -> Tensor:
    BAD_SLOT.raise_if(namespace(x).any((states.slots < -1) | (states.slots >= states.conv.shape[0])))
    y, last = convolve(x, *conv, _read(states.conv, states.slots, x), offsets, activation, return_state=True)
    _write(last, states.conv, states.slots)
    return y


def _read(pool: Tensor, slots: Tensor, like: Tensor) -> Tensor:
    state = cast(pool[slots[0]], dtype_of(like))
    state[slots[0] < 0] = 0
    return state


def _write(state: Tensor, pool: Tensor, slots: Tensor) -> None:
    is_kept = slots[1] >= 0
    pool[slots[1][is_kept]] = cast(state[is_kept], dtype_of(pool))


def _without_padding(out: Tensor, projected: Tensor, states: States, offsets: Tensor | None) -> Tensor:
    xp, is_real = namespace(out), states.slots[1] >= 0
    if offsets is None:
        is_real = is_real[:, None]
    else:
        token = arange(out.shape[0], out)[:, None]
        is_real = xp.any((offsets[:-1] <= token) & (token < offsets[1:]) & is_real, axis=1)
    return cast(xp.where(is_real[..., None], out, xp.zeros_like(out)), dtype_of(projected))
