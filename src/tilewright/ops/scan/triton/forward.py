"""The forward pass of the gated delta rule, and of Mamba-2's scan."""

import torch
import triton
import triton.language as tl

from tilewright.ops._common.sequences import BAD_OFFSETS
from tilewright.ops.scan import contract
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import fault_flag, launch
from tilewright.runtime.triton.layout import with_adjacent_channels
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.spec import ceil_div, next_power_of_two

_BAD_OFFSETS, _BAD_SLOT = tl.constexpr(BAD_OFFSETS.code), tl.constexpr(contract.BAD_SLOT.code)
_EPS = tl.constexpr(contract.NORMALIZE_EPS)


@triton.jit(do_not_specialize=range(11, 17))
def scan_by_token(
    q, k, v, log_decay, beta, out, initial, final, slots, offsets, flag, sequences, tokens, pool, q_stride, k_stride,
    v_stride, scale, HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, NORMALIZE: tl.constexpr, CORRECTS: tl.constexpr, TILED: tl.constexpr,
):  # fmt: skip
    PARTS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    program = tl.program_id(0).to(tl.int64)
    part, head, sequence = program % PARTS, program // PARTS % VALUE_HEADS, program // PARTS // VALUE_HEADS
    key_head = head % HEADS if TILED else head // (VALUE_HEADS // HEADS)
    rows, columns = tl.arange(0, BLOCK_K), part * BLOCK_V + tl.arange(0, BLOCK_V)
    first, end, is_valid = sequence * tokens, (sequence + 1) * tokens, sequence >= 0
    if offsets is not None:
        for start in range(0, sequences + 2, 256):
            at = start + tl.arange(0, 256)
            low = tl.load(offsets + at - 1, mask=(at >= 1) & (at <= sequences + 1), other=0)
            high = tl.where(at <= sequences, tl.load(offsets + at, mask=at <= sequences, other=0), tokens)
            is_valid &= tl.max((high < low).to(tl.int32)) == 0
        tl.store(flag, _BAD_OFFSETS, mask=~is_valid)
        first = tl.where(is_valid, tl.load(offsets + sequence), 0).to(tl.int64)
        end = tl.where(is_valid, tl.load(offsets + sequence + 1), tokens).to(tl.int64)
    source, target = sequence, sequence
    if slots is not None:
        source, target = tl.load(slots + sequence).to(tl.int64), tl.load(slots + sequences + sequence).to(tl.int64)
        in_pool = (tl.minimum(source, target) >= -1) & (tl.maximum(source, target) < pool)
        tl.store(flag, _BAD_SLOT, mask=~in_pool)
        is_valid &= in_pool
    source, target = tl.where(is_valid, source, -1), tl.where(is_valid, target, -1)
    cells, in_state = (head * K + rows[:, None]) * V + columns, (rows[:, None] < K) & (columns < V)
    state = tl.zeros((BLOCK_K, BLOCK_V), tl.float32)
    if initial is not None:
        state = load_float(initial + source * (VALUE_HEADS * K * V) + cells, in_state & (source + 0 * cells >= 0))
    for token in range(first, end):
        query = load_float(q + token * q_stride + key_head * K + rows, rows < K)
        key = load_float(k + token * k_stride + key_head * K + rows, rows < K)
        if NORMALIZE:
            query *= tl.rsqrt(tl.sum(query * query) + _EPS)
            key *= tl.rsqrt(tl.sum(key * key) + _EPS)
        value = load_float(v + token * v_stride + head * V + columns, columns < V)
        state *= tl.exp(tl.load(log_decay + token * VALUE_HEADS + head).to(tl.float32))
        if CORRECTS:
            value -= tl.sum(key[:, None] * state, axis=0)
        state += key[:, None] * (tl.load(beta + token * VALUE_HEADS + head).to(tl.float32) * value)
        result = tl.where(target >= 0, scale * tl.sum(query[:, None] * state, axis=0), 0.0)
        result = tl.where(is_valid, result, float("nan"))
        store_float(out + (token * VALUE_HEADS + head) * V + columns, result, columns < V)
    if final is not None:
        tl.store(final + target * (VALUE_HEADS * K * V) + cells, state, mask=in_state & (target + 0 * cells >= 0))


def scan_forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    log_decay: torch.Tensor,
    beta: torch.Tensor,
    *,
    scale: float,
    initial: torch.Tensor | None,
    final: torch.Tensor | None,
    slots: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
    normalize_qk: bool = False,
    corrects: bool = True,
    tiled_heads: bool = False,
) -> torch.Tensor:
    """`gated_delta_rule`'s output, contiguous and in v's dtype, with no autograd and no checks of shapes.

    q, k and v may be column slices of one wider array, and `log_decay` and `beta` may have any float dtype. Unless it
    `corrects`, a token adds `outer(k, beta * v)` to the state, as in Mamba-2. With `tiled_heads`, value head h reads
    head `h % heads`.

    Sequence i starts from `initial[i]`, or from zeros, and leaves its state in `final[i]`, which must be contiguous.
    With `slots`, (2, sequences), both are pools, perhaps the same one: it starts from `initial[slots[0, i]]`, or for -1
    from zeros, and writes `final[slots[1, i]]`, even if it is empty. One that writes to -1 is padding, and gives 0, as
    do tokens of no sequence. A bad slot or offset faults, gives NaN, and writes no state to the pool.
    """
    (heads, key_dim), (value_heads, value_dim) = k.shape[-2:], v.shape[-2:]
    out = new_output(v, v.shape).zero_()
    sequences, tokens = v.shape[:2] if offsets is None else (offsets.shape[0] - 1, v.shape[0])
    q, k, v = (with_adjacent_channels(x.flatten(0, -3).flatten(1)) for x in (q, k, v))
    initial, slots, offsets = (None if x is None else x.contiguous() for x in (initial, slots, offsets))
    launch(
        scan_by_token, sequences * value_heads * ceil_div(value_dim, 32), q, k, v, log_decay.contiguous(),
        beta.contiguous(), out, initial, final, slots, offsets, fault_flag(q), sequences, tokens,
        0 if final is None else final.shape[0], q.stride(0), k.stride(0), v.stride(0), scale, HEADS=heads,
        VALUE_HEADS=value_heads, K=key_dim, V=value_dim, BLOCK_K=next_power_of_two(key_dim), BLOCK_V=32,
        NORMALIZE=normalize_qk, CORRECTS=corrects, TILED=tiled_heads,
    )  # fmt: skip
    return out
