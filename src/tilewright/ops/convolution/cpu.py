"""The causal convolution on the CPU. A task is a block of one sequence's channels, whose last inputs stay in cache."""

from tilewright.ops._common.sequences import counts
from tilewright.ops._common.spans import find_spans
from tilewright.ops.activation.cpu import activate
from tilewright.runtime.cpu.arrays import as_rows, operand
from tilewright.runtime.cpu.kernel import kernel
from tilewright.runtime.cpu.maths import convert, fill, fma
from tilewright.runtime.cpu.recording import empty
from tilewright.runtime.cpu.simd import Number, Variable, View, loop, narrowed, reshaped, simd, vectors, widened
from tilewright.spec import Tensor, ceil_div, dtype_of

_BLOCK = 256
_AHEAD = 4  # tokens; rows lie too far apart for the processor to prefetch them


@simd
def _convolve_token(
    x: View, factor: View | None, gate: View | None, bias: View | None, final: View | None, y: View, taps: View,
    window: View, token: Number, channel: Number, width: Number, activation: str | None,
) -> None:  # fmt: skip
    """Also moves the `window` on, whose last row is for the newest input."""
    kept = taps.shape[0] - 1
    for at, count in vectors(width):
        for each in (x, factor, gate, y):
            if each is not None:
                each[token + _AHEAD].prefetch(channel + at)
        newest = x[token].load(channel + at, count)
        if factor is not None and final is not None:
            # Rounded as the state will hold it.
            newest = widened(narrowed(newest * factor[token].load(channel + at, count), final.dtype), final.dtype)
        window[kept].store(at, newest)
        total = Variable(window[0].load(at) * taps[0].load(at))
        for tap in loop(1, kept + 1):
            value = window[tap].load(at)
            window[tap - 1].store(at, value)
            total.value = fma(value, taps[tap].load(at), total.value)
        result = activate(total.value if bias is None else total.value + bias.load(channel + at, count), activation)
        y[token].store(channel + at, result if gate is None else result * gate[token].load(channel + at, count), count)


@kernel
def _convolve(
    first: int, last: int, scratch: View, x: View, factor: View | None, gate: View | None, weight: View,
    bias: View | None, spans: View, initial: View | None, final: View | None, y: View, activation: str | None,
) -> None:  # fmt: skip
    kept = weight.shape[1] - 1
    rows = reshaped(scratch, "float32", 2 * (kept + 1), _BLOCK)
    taps, window = rows[: kept + 1], rows[kept + 1 :]
    for task in range(first, last):
        span, channel = spans[task % len(spans)], task // len(spans) * _BLOCK
        block = weight[channel : channel + _BLOCK]
        width, reads, writes = len(block), span[2], span[3]
        if task == first or task % len(spans) == 0:
            for tap in range(kept + 1):
                fill(taps[tap], 0)
                for i in range(width):
                    taps[tap, i] = block[i, tap]
        if writes < 0:
            for token in range(span[0], span[1]):
                fill(y[token][channel : channel + width], 0)
            continue
        for tap in range(kept):
            fill(window[tap], 0)
            if initial is not None and reads >= 0:
                convert(initial[reads, tap][channel : channel + width], window[tap])
        for token in range(span[0], span[1]):
            _convolve_token(x, factor, gate, bias, final, y, taps, window, token, channel, width, activation)
        if final is not None:
            for tap in range(kept):
                convert(window[tap][:width], final[writes, tap][channel:])


def launch_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, spans: Tensor, initial: Tensor | None, final: Tensor | None,
    y: Tensor, activation: str | None, factor: Tensor | None = None, gate: Tensor | None = None,
) -> None:  # fmt: skip
    """`y = gate * conv(factor * x)`, all (tokens, channels). `final` may be `initial`, and a `factor` needs one."""
    channels, taps = weight.shape
    _convolve(
        len(spans) * ceil_div(channels, _BLOCK), x, factor, gate, operand(weight), operand(bias), spans, initial, final,
        y, activation, cost=_BLOCK * (taps + 4) * (len(x) // max(len(spans), 1) + 2), scratch=2 * taps * _BLOCK,
    )  # fmt: skip


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial_state: Tensor | None,
    offsets: Tensor | None,
    activation: str | None,
    return_state: bool,
) -> list[Tensor]:
    y, (channels, taps) = empty(x.shape, dtype_of(x)), weight.shape
    final = empty((counts(x, offsets)[0], taps - 1, channels), dtype_of(x)) if return_state else None
    launch_conv(as_rows(x), weight, bias, find_spans(x, offsets), operand(initial_state), final, as_rows(y), activation)
    return [y] if final is None else [y, final]
