"""`rope_and_attend` on Hopper, for a few new tokens of a few short sequences, in one launch

Such a step is bound by the gaps between launches. So while the QKV matmul still runs, a program finds its sines,
cosines and masks, and loads its one tile of past keys and values. After the PDL wait it rotates the new tokens,
writes them to the cache, and attends to them as a second tile. Each warp has its own keys, and warps meet at the end.

A program owns 8 rows of one KV head, packed as in attention's `forward.py`. A short cache is one tile, so it needs no
merge, and programs share out the channels of its values. A longer one has a split for each tile.

This is in Gluon, which has no interpreter. qkv and the caches have one 16-bit dtype, and all operands are contiguous.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.language.extra.cuda import gdc_launch_dependents

from tilewright.ops.attention.contract import MAX_LENGTH, reach
from tilewright.ops.attention.triton.merge import merge_into
from tilewright.ops.attention.triton.pages import is_bad, is_in_pool
from tilewright.ops.attention.triton.tiles import LN_2, LOG2_E, LOWEST, apply_softcap
from tilewright.ops.rope.contract import OUT_OF_PLACE, Fusions, Scoring, query_heads
from tilewright.ops.rope.triton.kernel import sin_cos
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.hopper import barrier
from tilewright.runtime.triton.launch import Target, fault_flag, launch, target_of
from tilewright.runtime.triton.pdl import pinned, reads_early, wait_for_inputs, wait_in_place, with_pdl
from tilewright.spec import ceil_div

_FAULT = gl.constexpr(OUT_OF_PLACE.code)
# Of a program's queries, and the most new tokens. It is an MMA's narrowest side.
_ROWS = gl.constexpr(8)
# With wider heads, a program has too much to do before its wait.
_DIMS = 64, 128


class Config(NamedTuple):
    warps: int
    keys: int  # of a warp
    block_v: int
    registers: int  # few enough that a matmul's program fits beside it
    splits: int  # or 0, where the step is too large for this kernel


@launch_rule("triton.rope_and_attend")
def config(blocks: int, keys: int, dim: int, target: Target) -> Config:
    """For `blocks` of rows in all, which see up to so many `keys`."""
    own = 32
    if keys <= 8 * own and blocks * (dim // 32) <= target.num_sms:
        return Config(8, own, 32, registers=120, splits=1)
    splits = ceil_div(keys, 4 * own)
    return Config(4, own, dim, registers=240, splits=splits if blocks * splits <= 2 * target.num_sms else 0)


@dataclass(frozen=True)
class Heads:
    """The kernel's constants."""

    kv_heads: int
    group: int
    dim: int
    pairs: int
    k_eq_v: bool
    page: int
    warps: int
    keys: int
    block_v: int


@gluon.constexpr_function
def _rows_layout(heads: Heads, width: int) -> Any:
    return gl.BlockedLayout([1, width // 32], [1, 32], [heads.warps, 1], [1, 0])


@gluon.constexpr_function
def _tile_layout(heads: Heads) -> Any:
    """For `(warps, rows, channels)`. A row is spread over four threads, as in an MMA, but in runs of 16 bytes."""
    return gl.BlockedLayout([1, 1, 8], [1, 8, 4], [heads.warps, 1, 1], [2, 1, 0])


@gluon.constexpr_function
def _mma_layout(heads: Heads) -> Any:
    return gl.NVMMADistributedLayout([2, 0], [heads.warps, 1, 1], [1, 16, 8])


@gluon.constexpr_function
def _axis_layout(layout: Any, rank: int, axis: int) -> Any:
    for other in reversed(range(rank)):
        layout = layout if other == axis else gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def _range(COUNT: gl.constexpr, LAYOUT: gl.constexpr, RANK: gl.constexpr, AXIS: gl.constexpr) -> gl.tensor:
    """Along one axis of a tile."""
    values = gl.arange(0, COUNT, _axis_layout(LAYOUT, RANK, AXIS))
    for axis in gl.static_range(RANK):
        if axis != AXIS:
            values = gl.expand_dims(values, axis)
    return values


@gluon.jit
def _load(pointers: gl.tensor, mask: gl.tensor = None, OTHER: gl.constexpr = None) -> gl.tensor:
    """Past L1, which may hold what an earlier kernel had here."""
    return gl.load(pointers, mask, OTHER, cache_modifier=".cg")


@gluon.jit
def _lengths(
    kv_len: gl.tensor, positions: gl.tensor, tokens: gl.tensor, capacity: gl.tensor, H: gl.constexpr
) -> gl.tuple:
    """The position of token 0, the count of keys that earlier steps wrote, and whether anything is out of place."""
    index = gl.arange(0, _ROWS, gl.SliceLayout(0, gl.BlockedLayout([1, 1], [4, 8], [H.warps, 1], [1, 0])))
    length, given = _load(kv_len), _load(positions + index, index < tokens, -1)
    is_wrong = (length < 0) | (length > capacity)
    length = gl.where(is_wrong, 0, length).to(gl.int32)
    own = length - tokens + index
    past = gl.min(gl.where(given == -1, length, own), axis=0)
    is_misplaced = (own >= past) & (own < length) & ((given != own) | (own < 0))
    return length - tokens, gl.maximum(past, 0), is_wrong | (gl.max(is_misplaced.to(gl.int32), axis=0) > 0)


@gluon.jit
def _find(keys: gl.tensor, is_wanted: gl.tensor, table_row: gl.tensor, H: gl.constexpr) -> gl.tuple:
    """Each key's page, or -1, and its offset in the cache."""
    keys = keys.to(gl.uint32)
    page = _load(table_row + keys // H.page, is_wanted, -1)
    return page, (page.to(gl.int64) * H.page + keys % H.page) * (H.kv_heads * H.dim)


@gluon.jit
def _load_past(cache: gl.tensor, span: gl.tuple, paging: gl.tuple, WIDTH: gl.constexpr, H: gl.constexpr) -> gl.tensor:
    start, past = span
    table_row, capacity, pool = paging
    TILE: gl.constexpr = _tile_layout(H)
    keys = start + _range(H.warps, TILE, 3, 0) * H.keys + _range(H.keys, TILE, 3, 1)
    # The pages need not wait for the length.
    page, offsets = _find(keys, keys < capacity, table_row, H)
    return _load(cache + offsets + _range(WIDTH, TILE, 3, 2), is_in_pool(page, pool) & (keys < past), 0.0)


@gluon.jit
def _mask(
    keys: gl.tensor, is_wanted: gl.tensor, own: gl.tensor, window: gl.tensor, paging: gl.tuple, H: gl.constexpr
) -> gl.tuple:
    """What is added to each score, which is -inf to mask it, or NaN for a bad page; and whether each page is bad."""
    table_row, _capacity, pool = paging
    page = _find(keys, is_wanted, table_row, H)[0]
    is_seen = (keys <= own) & (page != -1)
    if window is not None:
        is_seen &= keys > own - window
    return pinned(gl.where(is_seen, gl.where(is_bad(page, pool), float("nan"), 0.0), -float("inf"))), is_bad(page, pool)


@gluon.jit
def _gain(norm: gl.tuple, channels: gl.tensor) -> gl.tensor:
    weight, weight_offset = norm
    return 1.0 if weight is None else gl.load(weight + channels).to(gl.float32) + weight_offset


@gluon.jit
def _inverse_rms(head: gl.tensor, eps: gl.tensor) -> gl.tensor:
    return 1.0 if eps is None else gl.rsqrt(gl.sum(head * head, axis=1)[:, None] / head.shape[1] + eps)


@gluon.jit
def _rotation(positions: gl.tensor, pairs: gl.tuple, rope: gl.tuple, norm: gl.tuple, H: gl.constexpr) -> gl.tuple:
    """What multiplies each channel, and its partner."""
    channels, partners = pairs
    inv_freq, scale = rope
    is_rotated = channels < 2 * H.pairs
    frequencies = gl.load(inv_freq + gl.minimum(channels, partners), is_rotated, 0.0)
    sin, cos = sin_cos(_load(positions).to(gl.float32) * frequencies)
    sin, cos = sin * gl.where(channels < H.pairs, -scale, scale), cos * gl.where(is_rotated, scale, 1.0)
    return pinned(cos * _gain(norm, channels)), pinned(sin * _gain(norm, partners))


@gluon.jit
def _as_operand(rows: gl.tensor, INDEX: gl.constexpr, H: gl.constexpr) -> gl.tensor:
    """With the channels in the order in which an MMA holds them. No value leaves its thread."""
    ordered = rows.reshape(H.warps, rows.shape[1], H.dim // 32, 4, 4, 2).permute(0, 1, 2, 4, 3, 5).reshape(rows.shape)
    OPERAND: gl.constexpr = gl.DotOperandLayout(INDEX, _mma_layout(H), 2)
    return gl.convert_layout(ordered.permute(0, 1 + INDEX, 2 - INDEX), OPERAND, assert_trivial=True)


@gluon.jit
def _for_each_warp(shared: gl.shared_memory_descriptor, LAYOUT: gl.constexpr, H: gl.constexpr) -> gl.tensor:
    return shared.load(gl.SliceLayout(0, LAYOUT))[None, :, :].broadcast_to(H.warps, shared.shape[0], shared.shape[1])


@gluon.jit
def _scores(q: gl.tensor, keys: gl.tensor, mask: gl.tensor, scoring: gl.tuple, H: gl.constexpr) -> gl.tensor:
    scores = mma_v2(q, _as_operand(keys, 1, H), gl.full(mask.shape, 0, gl.float32, _mma_layout(H)))
    scores, factor = apply_softcap(scores, scoring[0], scoring[1])
    return gl.where(mask < 0, mask, scores * factor + mask)


@gluon.jit
def _attend(heads: gl.tuple, tile: gl.tuple, masks: gl.tuple, scoring: gl.tuple, H: gl.constexpr) -> gl.tuple:
    """Each warp's state of the online softmax, from the new tokens' q, k and v, and the past keys and values."""
    q, k, v = heads
    keys, values = tile
    dtype: gl.constexpr = q.dtype
    MMA: gl.constexpr = _mma_layout(H)
    PROBS: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    SHARED: gl.constexpr = gl.SwizzledSharedLayout(32, 1, 2, [1, 0])
    q, k = gl.allocate_shared_memory(dtype, q.shape, SHARED, q), gl.allocate_shared_memory(dtype, k.shape, SHARED, k)
    # An MMA takes no fewer than 16 keys, so the values come twice, the second time with probabilities of 0.
    v = gl.join(v, v).permute(2, 0, 1).reshape(2 * _ROWS, H.block_v)
    v = gl.allocate_shared_memory(dtype, v.shape, gl.SwizzledSharedLayout(8, 2, 4, [1, 0]), v)

    q = _as_operand(_for_each_warp(q, _tile_layout(H), H), 0, H)
    old = _scores(q, keys, masks[0], scoring, H)
    new = _scores(q, _for_each_warp(k, _tile_layout(H), H), masks[1], scoring, H)
    maxes = gl.maximum(gl.maximum(gl.max(old, axis=2), gl.max(new, axis=2)), LOWEST)[:, :, None]
    old, new = gl.exp2(old - maxes), gl.exp2(new - maxes)
    sums = (gl.sum(old, axis=2) + gl.sum(new, axis=2))[:, :, None]
    new = gl.join(new, gl.full(new.shape, 0, gl.float32, MMA)).permute(0, 1, 3, 2).reshape(H.warps, _ROWS, 2 * _ROWS)
    acc = gl.full([H.warps, _ROWS, H.block_v], 0, gl.float32, MMA)
    acc = mma_v2(
        gl.convert_layout(old.to(dtype), PROBS, assert_trivial=True), values.load(gl.DotOperandLayout(1, MMA, 2)), acc
    )
    new_values = _for_each_warp(v, gl.DotOperandLayout(1, MMA, 2), H)
    return mma_v2(gl.convert_layout(new.to(dtype), PROBS, assert_trivial=True), new_values, acc), maxes, sums


@gluon.jit
def _merge_warps(states: gl.tuple, sink: gl.tensor, RESULT: gl.constexpr) -> gl.tuple:
    acc, maxes, sums = states
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0, 1, 2])
    maxes = gl.allocate_shared_memory(gl.float32, maxes.shape, PLAIN, maxes)
    sums = gl.allocate_shared_memory(gl.float32, sums.shape, PLAIN, sums)
    acc = gl.allocate_shared_memory(gl.float32, acc.shape, gl.SwizzledSharedLayout(8, 1, 4, [2, 1, 0]), acc)
    acc, maxes, sums = acc.load(RESULT), maxes.load(RESULT), sums.load(RESULT)
    row_max = gl.maximum(gl.max(maxes, axis=0), sink)
    weights = gl.exp2(maxes - row_max[None, :, :])
    return gl.sum(weights * acc, axis=0), row_max, gl.sum(weights * sums, axis=0) + gl.exp2(sink - row_max)


@gluon.jit(do_not_specialize=["tokens", "pool", "pages", "window", "splits"])
def rope_hopper_attention(
    qkv: gl.tensor, positions: gl.tensor, kv_len: gl.tensor, inv_freq: gl.tensor,
    k_cache: gl.tensor, v_cache: gl.tensor, block_table: gl.tensor, sinks: gl.tensor,
    q_weight: gl.tensor, q_eps: gl.tensor, q_weight_offset: float,
    k_weight: gl.tensor, k_eps: gl.tensor, k_weight_offset: float,
    v_weight: gl.tensor, v_eps: gl.tensor, v_weight_offset: float,
    out: gl.tensor, lse: gl.tensor, flag: gl.tensor,
    tokens: gl.tensor, pool: gl.tensor, pages: gl.tensor, window: gl.tensor, splits: gl.tensor,
    rope_scale: float, scale: float, softcap: gl.tensor, H: gl.constexpr, IS_EARLY: gl.constexpr, USE_PDL: gl.constexpr,
) -> None:  # fmt: skip
    dtype: gl.constexpr = qkv.dtype.element_ty
    HEADS: gl.constexpr = H.kv_heads * H.group
    WIDTH: gl.constexpr = (HEADS + (1 if H.k_eq_v else 2) * H.kv_heads) * H.dim
    SLICES: gl.constexpr = H.dim // H.block_v
    WHOLE: gl.constexpr = _rows_layout(H, H.dim)
    SLICE: gl.constexpr = _rows_layout(H, H.block_v)
    MMA: gl.constexpr = _mma_layout(H)
    RESULT: gl.constexpr = gl.BlockedLayout([H.warps, 1, H.block_v // 32], [1, 1, 32], [1, H.warps, 1], [2, 1, 0])
    kv_head, first_channel = gl.program_id(0) % H.kv_heads, gl.program_id(0) // H.kv_heads % SLICES * H.block_v
    program, blocks = gl.program_id(0) // (H.kv_heads * SLICES), gl.cdiv(tokens * H.group, _ROWS)
    first_row, split = program % blocks * _ROWS, program // blocks % splits
    sequence = (program // blocks // splits).to(gl.int64)
    qkv, positions = qkv + sequence * tokens * WIDTH, positions + sequence * tokens
    k_cache, v_cache = k_cache + kv_head * H.dim, v_cache + kv_head * H.dim
    q_norm, k_norm, v_norm = (q_weight, q_weight_offset), (k_weight, k_weight_offset), (v_weight, v_weight_offset)
    paging = block_table + sequence * pages, pages * H.page, pool
    if USE_PDL:
        gdc_launch_dependents()
    wait_for_inputs(USE_PDL and not IS_EARLY)

    first, past, is_wrong = _lengths(kv_len + sequence, positions, tokens, pages * H.page, H)
    start = split * (H.warps * H.keys) + (0 if window is None else gl.maximum(first + 1 - window, 0))
    values = _load_past(v_cache + first_channel, (start, past), paging, H.block_v, H)

    # Row i of the new keys and values is token i.
    rows, channels = _range(_ROWS, WHOLE, 2, 0), _range(H.dim, WHOLE, 2, 1)
    partners = channels + gl.where(channels < H.pairs, H.pairs, gl.where(channels < 2 * H.pairs, -H.pairs, 0))
    token, query = gl.minimum(rows, tokens - 1), gl.minimum((first_row + rows) // H.group, tokens - 1)
    page, slots = _find(first + rows, (first + rows >= past) & (rows < tokens), paging[0], H)
    is_written = is_in_pool(page, pool) & ~is_wrong & (first_row + split + first_channel == 0)
    q_cos, q_sin = _rotation(positions + query, (channels, partners), (inv_freq, rope_scale), q_norm, H)
    k_cos, k_sin = _rotation(positions + token, (channels, partners), (inv_freq, rope_scale), k_norm, H)
    own_channels = first_channel + _range(H.block_v, SLICE, 2, 1)
    v_gain, own_v_gain = _gain(v_norm, channels), _gain(v_norm, own_channels)
    q_rows = qkv + query * WIDTH + (kv_head * H.group + (first_row + rows) % H.group) * H.dim
    k_rows = qkv + token * WIDTH + (HEADS + kv_head) * H.dim
    v_rows = k_rows + (0 if H.k_eq_v else H.kv_heads * H.dim)

    # Every warp scores the new keys, and only one has them unmasked.
    own, warp = first + (first_row + _range(_ROWS, MMA, 3, 1)) // H.group, _range(H.warps, MMA, 3, 0)
    old, new = start + warp * H.keys + _range(H.keys, MMA, 3, 2), first + _range(_ROWS, MMA, 3, 2)
    old_mask, is_old_bad = _mask(old, old < past, own, window, paging, H)
    new_mask, is_new_bad = _mask(
        new, (new >= past) & (new < first + tokens) & (warp + split == 0), own, window, paging, H
    )
    gl.store(flag + 0 * old, _FAULT, is_old_bad)
    gl.store(flag + 0 * (new + warp), _FAULT, is_new_bad | is_wrong)
    VALUES: gl.constexpr = gl.SwizzledSharedLayout(8, max(64 // H.block_v, 1), min(H.block_v // 8, 8), [2, 1, 0])
    values = gl.allocate_shared_memory(dtype, values.shape, VALUES, values)
    # These come last, since they take half of the registers.
    keys = _load_past(k_cache, (start, past), paging, H.dim, H)

    out_rows = first_row + _range(_ROWS, gl.SliceLayout(0, RESULT), 2, 0)
    head, batch = kv_head * H.group + out_rows % H.group, gl.num_programs(0) // (H.kv_heads * SLICES * blocks * splits)
    at = ((split * batch + sequence) * tokens + out_rows // H.group) * HEADS + head
    sink = -float("inf")
    if sinks is not None:
        sink = gl.where(split == 0, gl.load(sinks + head).to(gl.float32) * LOG2_E, sink)
    wait_in_place(IS_EARLY)

    q, q_partners = _load(q_rows + channels), _load(q_rows + partners)
    k, k_partners = _load(k_rows + channels), _load(k_rows + partners)
    v, own_v = _load(v_rows + channels), _load(gl.convert_layout(v_rows, SLICE) + own_channels)
    # Without this, ptxas saves registers by sinking each load to its use.
    barrier()
    q, k, v, own_v = q.to(gl.float32), k.to(gl.float32), v.to(gl.float32), own_v.to(gl.float32)
    q = (q * q_cos + q_partners * q_sin) * _inverse_rms(q, q_eps)
    k = (k * k_cos + k_partners * k_sin) * _inverse_rms(k, k_eps)
    if v_eps is not None:
        factor = _inverse_rms(v, v_eps)
        v, own_v = v * v_gain * factor, own_v * own_v_gain * gl.convert_layout(factor, SLICE)
    gl.store(k_cache + slots + channels, k.to(dtype), is_written)
    gl.store(v_cache + slots + channels, v.to(dtype), is_written)
    # A NaN value would reach the rows that mask it, as 0 × NaN. So it makes its key NaN instead.
    heads = q.to(dtype), (k + 0.0 * v).to(dtype), gl.where(0.0 * own_v == 0, own_v, 0.0).to(dtype)
    states = _attend(heads, (keys, values), (old_mask, new_mask), (scale, softcap), H)
    acc, row_max, row_sum = _merge_warps(states, sink, RESULT)

    row_sum, in_rows = gl.where(is_wrong, float("nan"), row_sum), out_rows < tokens * H.group
    divisor = gl.where(row_sum == 0, 1.0, row_sum)
    out += at * H.dim + first_channel + _range(H.block_v, gl.SliceLayout(0, RESULT), 2, 1)
    gl.store(out, (acc * (1 / divisor)).to(out.dtype.element_ty), in_rows)
    if lse is not None:
        gl.store(lse + at, gl.where(row_sum == 0, -float("inf"), (row_max + gl.log2(divisor)) * LN_2), in_rows)


def rotate_and_attend(
    arrays: tuple[torch.Tensor, ...], norms: list[Any], fusions: Fusions, scoring: Scoring
) -> torch.Tensor | None:
    """Launches nothing, and returns None, for sizes that the kernel does not take."""
    qkv, positions, inv_freq, k_cache, v_cache, block_table, kv_len = arrays
    (batch, tokens, _), (pool, page_size, kv_heads, dim), pages = qkv.shape, k_cache.shape, block_table.shape[1]
    (*_, k_eq_v, rope_scale), (window, softcap, scale, sinks) = fusions, scoring
    heads = query_heads(qkv, k_cache, k_eq_v)
    if heads % kv_heads or dim not in _DIMS or tokens > _ROWS.value or not 0 < pages * page_size <= MAX_LENGTH:
        return None
    blocks, seen = (
        batch * kv_heads * ceil_div(tokens * heads // kv_heads, _ROWS.value),
        reach(tokens, pages * page_size, window),
    )
    warps, keys, block_v, registers, splits = config(blocks, seen, dim, target_of(qkv.device))
    if not splits:
        return None
    out = partials = new_output(qkv, (batch, tokens, heads, dim))
    lses = None
    if splits > 1:
        partials, lses = (new_output(qkv, (splits, *shape), torch.float32) for shape in (out.shape, out.shape[:-1]))
    launch(
        rope_hopper_attention, blocks * splits * (dim // block_v),
        qkv, positions, kv_len, inv_freq, k_cache, v_cache, block_table, sinks, *norms, partials, lses, fault_flag(qkv),
        tokens, pool, pages, window, splits, float(rope_scale), scale, softcap,
        H=Heads(kv_heads, heads // kv_heads, dim, len(inv_freq), bool(k_eq_v), page_size, warps, keys, block_v),
        IS_EARLY=reads_early(qkv.device), num_warps=warps, maxnreg=registers, **with_pdl(qkv.device),
    )  # fmt: skip
    if lses is not None:
        merge_into(out, new_output(lses, lses.shape[1:]), partials, lses, None)
    return out
