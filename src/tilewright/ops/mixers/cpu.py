"""The mixers on the CPU: the convolution, the gates, the scan and the norm, with float32 between them."""

from tilewright.ops._common.spans import find_spans
from tilewright.ops.activation.cpu import activate
from tilewright.ops.convolution.cpu import launch_conv
from tilewright.ops.mixers import contract
from tilewright.ops.mixers.contract import Conv, Decay, States
from tilewright.ops.norm.contract import Norm
from tilewright.ops.norm.cpu import normalize_in_place
from tilewright.ops.scan.contract import BAD_SLOT
from tilewright.ops.scan.cpu import launch_scan
from tilewright.runtime.cpu.arrays import as_rows, operand, written
from tilewright.runtime.cpu.kernel import kernel
from tilewright.runtime.cpu.maths import convert, fill, fma, larger, sigmoid, smaller
from tilewright.runtime.cpu.recording import empty
from tilewright.runtime.cpu.simd import View, simd, vectors
from tilewright.spec import Tensor, dtype_of


@kernel
def _gates(
    first: int, last: int, scratch: View, a: View, b: View | None, rate: View, step_bias: View, log_decay: View,
    beta: View, least_step: float, most_step: float,
) -> None:  # fmt: skip
    """With no `b`, beta is the step."""
    for token in range(first, last):
        for head in range(len(rate)):
            step = smaller(most_step, larger(least_step, activate(a[token, head] + step_bias[head], "softplus")))
            log_decay[token, head] = rate[head] * step
            beta[token, head] = step if b is None else sigmoid(b[token, head])


@simd
def _gate(y: View, z: View, out: View) -> None:
    for at, count in vectors(y.shape[0]):
        out.store(at, y.load(at, count) * activate(z.load(at, count), "silu"), count)


@kernel
def _finish(
    first: int, last: int, scratch: View, scanned: View, z: View, v: View, skip: View | None, weight: View | None,
    spans: View, out: View, eps: float, weight_offset: float,
) -> None:  # fmt: skip
    """A task is one of the norm's groups in one token. With a `skip`, the gate comes before the norm."""
    groups, value_dim, index = scanned.shape[1], v.shape[2], 0
    for task in range(first, last):
        token, group = task // groups, task % groups
        while spans[index, 1] <= token:
            index += 1
        y = scanned[token, group]
        if spans[index, 3] < 0:
            fill(out[token, group], 0)
            continue
        if skip is not None:
            heads = len(skip) // groups
            for at in range(heads):
                part, x, factor = y[at * value_dim :], v[token, group * heads + at], skip[group * heads + at]
                for i in range(value_dim):
                    part[i] = fma(factor, x[i], part[i])
            _gate(y, z[token, group], y)
        if weight is None:
            normalize_in_place(y, None, eps, weight_offset)
        else:
            normalize_in_place(y, weight[group % len(weight)], eps, weight_offset)
        if skip is None:
            _gate(y, z[token, group], out[token, group])
        else:
            convert(y, out[token, group])


def mix_conv(projected: Tensor, conv: Conv, states: States, offsets: Tensor | None) -> Tensor:
    contract.require_own_memory("conv_mixer", states, projected)
    rows, channels = as_rows(projected), len(conv.weight)
    b, c, x = (rows[:, at * channels : (at + 1) * channels] for at in range(3))
    y = empty((*projected.shape[:-1], channels), dtype_of(projected))
    spans = find_spans(projected, offsets, states.slots, len(states.conv), BAD_SLOT)
    with written(states.conv) as pool:
        launch_conv(x, *conv, spans, pool, pool, as_rows(y), None, factor=b, gate=c)
    return y


def mix_scan(
    projected: Tensor,
    conv: Conv,
    decay: Decay,
    skip: Tensor | None,
    norm: Norm,
    states: States,
    offsets: Tensor | None,
    tiled_heads: bool,
    step_limits: tuple[float, float],
) -> Tensor:
    assert states.scan is not None
    contract.require_own_memory(contract.scan_op(skip), states, projected)
    layout = contract.layout_of(contract.sizes(conv, states.scan), skip, tiled_heads)

    def part(x: Tensor, start: int, count: int, width: int) -> Tensor:
        return operand(x[:, start : start + count * width], tokens, count, width)

    rows, channels, is_delta, heads = as_rows(projected), len(conv.weight), layout.is_delta, layout.value_heads
    tokens, spans = len(rows), find_spans(projected, offsets, states.slots, len(states.conv), BAD_SLOT)
    convolved = empty((tokens, channels), "float32")
    with written(states.conv) as pool:
        launch_conv(rows[:, layout.convolved :], *conv, spans, pool, pool, convolved, "silu")

    gates, b = [empty((tokens, heads), "float32") for _ in range(2)], rows[:, layout.b :] if is_delta else None
    _gates(tokens, rows[:, layout.a :], b, *map(operand, decay), *gates, *step_limits, cost=64 * heads)

    q, k = (part(convolved, start, layout.heads, layout.key_dim) for start in (layout.q, layout.k))
    v = part(convolved, layout.v, heads, layout.value_dim)
    scanned, scale = empty(v.shape, "float32"), layout.key_dim**-0.5 if is_delta else 1.0
    with written(states.scan) as pool:
        launch_scan(
            q, k, v, gates[0], gates[1], spans, pool, pool, scanned,
            corrects=is_delta, scale=scale, normalize=is_delta, tiled=layout.tiled_heads,
        )  # fmt: skip

    z = part(rows, layout.z, layout.groups, layout.width)
    y = empty((*projected.shape[:-1], heads * layout.value_dim), dtype_of(projected))
    _finish(
        tokens * layout.groups, scanned.reshape(z.shape), z, v, operand(skip), operand(norm.weight, -1, layout.width),
        spans, y.reshape(z.shape), float(norm.eps), float(norm.weight_offset), cost=6 * layout.width,
    )  # fmt: skip
    return y
