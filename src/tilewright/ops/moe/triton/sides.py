"""For experts whose gates and ups differ in format: each side takes a matmul of its own, and this kernel joins them."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from tilewright.ops.moe.triton.gate import Gate, apply_gate
from tilewright.quant.weight import Quantized, Rows
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import Tensor, ceil_div

_BLOCK = 1024


@triton.jit(do_not_specialize=["count"])
def moe_join_sides(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    GATE: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = at < count
    wait_for_inputs(USE_PDL)
    store_float(out + at, apply_gate(load_float(gate + at, mask), load_float(up + at, mask), GATE), mask)


def join(gates: torch.Tensor, ups: torch.Tensor, gate: Gate) -> torch.Tensor:
    out, count = new_output(gates, gates.shape), gates.numel()
    launch(
        moe_join_sides, ceil_div(count, _BLOCK), gates, ups, out, count, GATE=gate, BLOCK=_BLOCK, **with_pdl(out.device)
    )
    return out


def is_mixed(weight: Tensor | None) -> bool:
    return isinstance(weight, Quantized) and len(weight.parts) > 1


def split(weight: Tensor | None) -> Iterator[Tensor | None]:
    """The gates, then the ups, of a mixed stack or of any matrix."""
    if not isinstance(weight, Quantized):
        yield from (None, None) if weight is None else weight.tensor_split(2)
        return
    *stack, rows, width = weight.shape
    words, format = weight.parts[0]
    for part in weight.parts if is_mixed(weight) else [Rows(half, format) for half in words.tensor_split(2)]:
        yield Quantized((part,), (*stack, rows // 2, width), weight.dtype)


def split_bias(bias: torch.Tensor | None) -> list[torch.Tensor | None]:
    return [None, None] if bias is None else [half.contiguous() for half in bias.tensor_split(2, dim=1)]
