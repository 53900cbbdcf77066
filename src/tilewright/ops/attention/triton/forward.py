"""Launches attention's forward pass, dense, paged or packed, and the merge of its splits."""

import torch

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.attention import contract
from tilewright.ops.attention.splitting import count_splits
from tilewright.ops.attention.triton import merge as triton_merge
from tilewright.ops.attention.triton.config import DECODE_ROWS, compiler_options, plan, precision, team_plan
from tilewright.ops.attention.triton.flash import flash_attention
from tilewright.ops.attention.triton.operands import can_describe, descriptors_of, operands
from tilewright.ops.attention.triton.schedule import offset_arguments, schedule
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import fault_flag, launch, target_of
from tilewright.runtime.triton.pdl import with_pdl
from tilewright.spec import ceil_div, next_power_of_two


def forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    sinks: torch.Tensor | None,
    kv_start: torch.Tensor | None,
    kv_len: torch.Tensor | None,
    q_start: torch.Tensor | None,
    block_table: torch.Tensor | None,
    causal: bool,
    window: int | None,
    softcap: float | None,
    scale: float,
    splits: int | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    refuse_float64("attention", q, sinks)
    return _attend(
        q, k, v, (sinks, kv_start, kv_len, q_start, block_table), None, (causal, window, softcap, scale), splits
    )


def forward_packed(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    sinks: torch.Tensor | None,
    q_offsets: torch.Tensor,
    kv_offsets: torch.Tensor,
    max_q_len: int,
    max_kv_len: int,
    causal: bool,
    window: int | None,
    softcap: float | None,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    refuse_float64("attention_packed", q, sinks)
    packing = contract.Packing(q_offsets, kv_offsets, max_q_len, max_kv_len)
    return _attend(q, k, v, (sinks, None, None, None, None), packing, (causal, window, softcap, scale), None)


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    optional: tuple[torch.Tensor | None, ...],
    packing: contract.Packing | None,
    options: tuple[bool, int | None, float | None, float],
    splits: int | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    (_sinks, *ranges, block_table), (causal, window, softcap, scale), shape = optional, options, q.shape
    if packing is not None:
        q, k, v = q[None], k[None], v[None]
    (batch, tokens, heads, dim), kv_heads = q.shape, k.shape[2]
    group, channels, target = heads // kv_heads, max(next_power_of_two(dim), 16), target_of(q.device)
    most_queries, most_keys = contract.longest(q, k, block_table, packing)
    are_reread = most_queries * group > DECODE_ROWS and block_table is None
    (q, k, v), strides, padded_dim, alignment = operands(q, k, v, are_reread=are_reread)
    plain = plan(min(next_power_of_two(most_queries * group), 128), channels, q.element_size(), target)
    teams = team_plan(channels, q.element_size(), target)
    has_teams = teams.enabled and are_reread and can_describe(k, v)
    settings = teams if has_teams else plain
    table, blocks, most_blocks = schedule(q, k, packing, settings.rows, surveys=True)
    tiles = ceil_div(contract.reach(most_queries, most_keys, window), settings.keys)
    room = min(target.num_sms * settings.programs_per_sm, blocks * kv_heads * (tiles // settings.least_tiles))
    splits = count_splits(splits, blocks * kv_heads, tiles, room)

    out, lse = new_output(q, shape), new_output(q, shape[:-1], torch.float32)
    # With one split, `lse` stands in for the parts, so that the kernel's types do not depend on the length.
    parts = part_lses = lse
    if splits > 1:
        parts, part_lses = (new_output(lse, (splits, *each)) for each in (shape, shape[:-1]))
    flag = None if all(x is None for x in (*ranges, packing)) else fault_flag(q)
    *vectors, pages = (None if x is None else x.contiguous() for x in optional)
    common = (
        *vectors, table, *offset_arguments(packing), out, parts, part_lses, flag, *strides,
        batch, tokens, contract.capacity(k, block_table), window, splits, abs(scale), softcap,
    )  # fmt: skip
    constants = {
        "KV_HEADS": kv_heads, "GROUP": group, "DIM": padded_dim, "OUT_DIM": dim, "CAUSAL": causal,
        "NEGATED": scale < 0, "KEYS": settings.keys, "CHANNELS": channels, **with_pdl(q.device),
    }  # fmt: skip
    if has_teams:
        from tilewright.ops.attention.triton.hopper import launch_teams

        launch_teams(teams, most_blocks * kv_heads * splits, q, k, v, common, constants)
    else:
        has_inner = plain.has_inner and pages is None
        # A page's number is loaded some stages before its keys, so as many keys in flight take more stages.
        masked_stages = plain.stages if pages is None else 2 * plain.stages - 1
        table_stride, page_size = (0, 0) if pages is None else (pages.shape[1], k.shape[1])
        launch(
            flash_attention, blocks * kv_heads * splits,
            q, k, v, *descriptors_of(has_inner and plain.descriptors, plain.keys, channels, k, v),
            pages, k.shape[0], table_stride, *common, ALIGN=alignment, PAGE=page_size, ROWS=plain.rows,
            HAS_INNER=has_inner, MASKED_STAGES=1 if has_inner else masked_stages, HELD=plain.held,
            PRECISION=precision(q.dtype, channels, target), **compiler_options(plain, softcap), **constants,
        )  # fmt: skip
    if splits > 1:
        triton_merge.merge_into(out, lse, parts, part_lses, None)
    return out, lse
