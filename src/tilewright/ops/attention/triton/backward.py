"""Launches attention's backward pass: the queries' kernel, then the keys'.

Each recomputes the weights, which makes seven products where one kernel with atomic sums would need five. In return
the bits repeat, and the only scratch is two numbers for each row, with the sums of any shares.
"""

from typing import Any

import torch

from tilewright.ops.attention import contract
from tilewright.ops.attention.triton import config as triton_plan
from tilewright.ops.attention.triton import shares as triton_shares
from tilewright.ops.attention.triton.key_gradients import key_gradients
from tilewright.ops.attention.triton.operands import descriptors_of, operands
from tilewright.ops.attention.triton.query_gradients import query_gradients
from tilewright.ops.attention.triton.schedule import schedule
from tilewright.ops.attention.triton.tiles import LOG2_E
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import fault_flag, launch, target_of
from tilewright.spec import ceil_div, next_power_of_two


def backward(
    dout: torch.Tensor,
    dlse: torch.Tensor | None,
    out: torch.Tensor,
    lse: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    sinks: torch.Tensor | None,
    kv_start: torch.Tensor | None,
    kv_len: torch.Tensor | None,
    q_start: torch.Tensor | None,
    q_offsets: torch.Tensor | None,
    kv_offsets: torch.Tensor | None,
    causal: bool,
    window: int | None,
    softcap: float | None,
    scale: float,
    max_q_len: int,
    max_kv_len: int,
) -> list[torch.Tensor]:
    """The gradients of q, k and v, and of the sinks if they are given. With offsets, the tensors have no batch axis."""
    shapes, packing = (q.shape, k.shape, v.shape), None
    if q_offsets is not None:
        packing = contract.Packing(q_offsets, kv_offsets, max_q_len, max_kv_len)
        q, k, v, dout = q[None], k[None], v[None], dout[None]
    (batch, tokens, heads, dim), (capacity, kv_heads) = q.shape, k.shape[1:3]
    group, target = heads // kv_heads, target_of(q.device)
    traits = max(next_power_of_two(dim), 16), q.element_size(), target
    (q, k, v, dout), strides, padded_dim, alignment = operands(q, k, v, dout, are_reread=True)

    row_stats = new_output(q, (batch, heads, tokens, 2), torch.float32)
    ranges = [None if x is None else x.contiguous() for x in (kv_start, kv_len, q_start)]
    common = (
        q, k, v, dout, *strides, row_stats,
        *ranges, None if all(x is None for x in ranges) else fault_flag(q),
        batch, tokens, capacity, window, scale, softcap,
    )  # fmt: skip

    def constants(tiles: triton_plan.GradientPlan) -> dict[str, Any]:
        return {
            "KV_HEADS": kv_heads, "GROUP": group, "DIM": padded_dim, "OUT_DIM": dim, "ALIGN": alignment,
            "CAUSAL": causal, "PRECISION": triton_plan.precision(q.dtype, traits[0], target),
            "CHANNELS": tiles.channels, "HAS_INNER": tiles.has_inner, "COHORT": max(tiles.cohort_heads // kv_heads, 1),
            "HELD": tiles.held, **triton_plan.compiler_options(tiles, softcap),
        }  # fmt: skip

    dq, dk, dv = (new_output(q, shape) for shape in shapes)
    tiles = triton_plan.query_plan(*traits)
    most_queries, most_keys = contract.longest(q, k, None, packing)
    table, blocks, _ = schedule(q, k, packing, tiles.owned)
    programs = blocks * kv_heads * ceil_div(dim, tiles.channels)
    shares = triton_plan.share_plan(programs, 1, contract.reach(most_queries, most_keys, window), tiles, target).shares
    dq_sums = triton_shares.new_sums(dq, shares, row_stats)
    launch(
        query_gradients, programs * shares,
        dq_sums, dq, shares, out.contiguous(), lse.contiguous(), None if dlse is None else dlse.contiguous(),
        *descriptors_of(tiles.descriptors, tiles.step, tiles.channels, k, v), table, *common,
        ROWS=tiles.owned, KEYS=tiles.step, **constants(tiles),
    )  # fmt: skip
    triton_shares.finish(dq, shares, dq_sums)
    if heads == 0:
        return [dq, dk.zero_(), dv.zero_(), *([] if sinks is None else [sinks.new_zeros(0)])]

    tiles = triton_plan.key_plan(*traits, softcap is not None)
    programs = batch * kv_heads * ceil_div(capacity, tiles.owned)
    shares = triton_plan.share_plan(programs, group, most_queries, tiles, target).shares
    dk_sums, dv_sums = (triton_shares.new_sums(gradient, shares, row_stats) for gradient in (dk, dv))
    passes = [(tiles, dk, None), (triton_plan.value_plan(*traits), None, dv)] if tiles.apart else [(tiles, dk, dv)]
    for tiles, *results in passes:
        table, blocks, _ = schedule(q, k, packing, tiles.owned, by_keys=True)
        launch(
            key_gradients, blocks * kv_heads * shares * ceil_div(dim, tiles.channels),
            dk_sums, dv_sums, *results, shares,
            *descriptors_of(tiles.descriptors, tiles.step, tiles.channels, q, dout), table, *common,
            ROWS=tiles.step, KEYS=tiles.owned, STAGES=tiles.stages, **constants(tiles),
        )  # fmt: skip
    triton_shares.finish(dk, shares, dk_sums)
    triton_shares.finish(dv, shares, dv_sums)
    return [dq, dk, dv] if sinks is None else [dq, dk, dv, _sink_gradients(sinks, *row_stats.unbind(-1))]


def _sink_gradients(sinks: torch.Tensor, row_lses: torch.Tensor, row_deltas: torch.Tensor) -> torch.Tensor:
    """A sink is a key whose value is 0, so its score's gradient is -p delta."""
    weights = torch.exp2(sinks.float()[:, None] * LOG2_E.value - row_lses)
    return torch.where(row_lses == -torch.inf, 0.0, -weights * row_deltas).sum((0, 2)).to(sinks.dtype)
