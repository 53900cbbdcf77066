"""Chooses a mixer's launches, and binds them to torch, whose schemas have no types for the named tuples."""

import torch

from tilewright.errors import UnsupportedError
from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.convolution.triton.forward import contiguous
from tilewright.ops.mixers import contract
from tilewright.ops.mixers.contract import Conv, Decay, States
from tilewright.ops.mixers.triton.finish import finish
from tilewright.ops.mixers.triton.prepare import prepare
from tilewright.ops.mixers.triton.step import step
from tilewright.ops.norm.contract import Norm
from tilewright.ops.scan.triton.forward import scan_forward
from tilewright.runtime.triton.binding import bind
from tilewright.runtime.triton.layout import as_rows


def _check(op: str, projected: torch.Tensor, states: States, *others: torch.Tensor | None) -> None:
    refuse_float64(op, projected, *states, *others)
    if not all(pool is None or pool.is_contiguous() for pool in (states.conv, states.scan)):
        raise UnsupportedError(f"{op}: on Triton, the pools of states must be contiguous")
    contract.require_own_memory(op, states, projected)


def _scan_mixer(
    projected: torch.Tensor,
    conv_states: torch.Tensor,
    scan_states: torch.Tensor,
    slots: torch.Tensor,
    offsets: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    rate: torch.Tensor,
    step_bias: torch.Tensor,
    skip: torch.Tensor | None,
    norm_weight: torch.Tensor | None,
    eps: float,
    weight_offset: float,
    tiled_heads: bool,
    least_step: float,
    most_step: float,
) -> torch.Tensor:
    # Every copy is made now, since `finish` reads its operands while the kernel before it runs.
    conv, decay, limits = Conv(*contiguous(weight, bias)), Decay(*contiguous(rate, step_bias)), (least_step, most_step)
    slots, offsets, skip, norm_weight = contiguous(slots, offsets, skip, norm_weight)
    states, norm = States(conv_states, scan_states, slots), Norm(norm_weight, eps, weight_offset)
    _check(contract.scan_op(skip), projected, states, *conv, *decay, skip, norm_weight)
    projected = as_rows(projected)[0].view(projected.shape)
    size = contract.sizes(conv, scan_states)
    layout = contract.layout_of(size, skip, tiled_heads)
    if offsets is None and projected.shape[1] == 1:
        scanned = step(projected, conv, states, layout, decay, limits, skip)
        return finish(scanned, projected, conv, states, None, layout, norm)

    convolved, gates = prepare(projected, conv, states, offsets, layout, decay, limits)
    q, k = (convolved[..., at : at + size.keys].unflatten(-1, (size.heads, -1)) for at in (layout.q, layout.k))
    v = convolved[..., layout.v : layout.v + size.values].unflatten(-1, (size.value_heads, -1))
    scanned = scan_forward(
        q, k, v, gates[0], gates[1], scale=size.key_dim**-0.5 if layout.is_delta else 1.0, initial=scan_states,
        final=scan_states, slots=slots, offsets=offsets, normalize_qk=layout.is_delta, corrects=layout.is_delta,
        tiled_heads=tiled_heads,
    )  # fmt: skip
    return finish(scanned, projected, conv, states, offsets, layout, norm, convolved, skip)


def _conv_mixer(
    projected: torch.Tensor,
    conv_states: torch.Tensor,
    slots: torch.Tensor,
    offsets: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    states = States(conv_states, None, slots.contiguous())
    _check("conv_mixer", projected, states, weight, bias)
    return prepare(projected, Conv(*contiguous(weight, bias)), states, contiguous(offsets)[0])[0]


def _fake_scan(projected: torch.Tensor, _conv: object, scan_states: torch.Tensor, *_: object) -> torch.Tensor:
    return projected.new_empty((*projected.shape[:-1], scan_states.shape[1] * scan_states.shape[3]))


def _fake_conv(projected: torch.Tensor, conv_states: torch.Tensor, *_: object) -> torch.Tensor:
    return projected.new_empty((*projected.shape[:-1], conv_states.shape[2]))


_mix_scan = bind("scan_mixer", _scan_mixer, fake=_fake_scan, mutates=("conv_states", "scan_states"))
_mix_conv = bind("conv_mixer", _conv_mixer, fake=_fake_conv, mutates=("conv_states",))


def mix_scan(
    projected: torch.Tensor,
    conv: Conv,
    decay: Decay,
    skip: torch.Tensor | None,
    norm: Norm,
    states: States,
    offsets: torch.Tensor | None,
    tiled_heads: bool,
    step_limits: tuple[float, float],
) -> torch.Tensor:
    options = float(norm.eps), float(norm.weight_offset), tiled_heads, *step_limits
    return _mix_scan(projected, *states, offsets, *conv, *decay, skip, norm.weight, *options)


def mix_conv(projected: torch.Tensor, conv: Conv, states: States, offsets: torch.Tensor | None) -> torch.Tensor:
    return _mix_conv(projected, states.conv, states.slots, offsets, *conv)
