"""out = softmax(scale * q·k) v on Hopper, for many queries in 16 bits, with warps that each have one job.

Blocks and splits are those of triton_flash.py, but a program stays on its processor, and claims the next block that is
left. Four of its warps only copy, and run ahead of two teams that only compute. So a block's first tiles arrive while
the last block ends, and a tile's softmax runs beside other tiles' products. The order of the claims changes no bit.

Triton's compiler cannot arrange that, so this is in Gluon, its lower-level language, which has no interpreter.
Operands are aligned, and descriptors can read k and v.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tilewright.ops.attention.triton.config import TeamPlan
from tilewright.ops.attention.triton.hopper_copier import supply
from tilewright.ops.attention.triton.hopper_team import attend
from tilewright.ops.attention.triton.hopper_work import NOTE_SIZE, TEAM_ROWS, TEAMS, Constants, Inputs, new_ring
from tilewright.ops.attention.triton.offsets import Offsets
from tilewright.ops.attention.triton.operands import stride_names
from tilewright.ops.attention.triton.schedule import OFFSET_NAMES
from tilewright.ops.attention.triton.tiles import operand, release_and_wait
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import launch, target_of
from tilewright.runtime.triton.pdl import with_pdl

# A thread starts with its even share of a processor's registers. The copier then hands most of its own to the teams.
_EVEN_REGISTERS = gl.constexpr(168)
_TILE_LAYOUT = gl.NVMMASharedLayout(128, 16, rank=4)


@triton.jit
def clear_counter(counter: tl.tensor, USE_PDL: tl.constexpr) -> None:
    release_and_wait(USE_PDL)
    tl.store(counter, 0)


@gluon.jit(do_not_specialize=[*stride_names(*"qkv"), *OFFSET_NAMES, "batch", "tokens", "capacity", "window", "splits"])
def hopper_prefill(
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    k_tiles: tma.tensor_descriptor,
    v_tiles: tma.tensor_descriptor,
    claimed: gl.tensor,  # the count of blocks that were taken after each program's first
    sinks: gl.tensor,
    kv_start: gl.tensor,
    kv_len: gl.tensor,
    q_start: gl.tensor,
    schedule: gl.tensor,
    q_offsets: gl.tensor,
    kv_offsets: gl.tensor,
    sequences: gl.tensor,
    max_q_len: gl.tensor,
    max_kv_len: gl.tensor,
    out: gl.tensor,
    parts: gl.tensor,
    lse: gl.tensor,
    flag: gl.tensor,
    q_item_stride: gl.tensor,
    q_stride: gl.tensor,
    q_head_stride: gl.tensor,
    k_item_stride: gl.tensor,
    k_stride: gl.tensor,
    k_head_stride: gl.tensor,
    v_item_stride: gl.tensor,
    v_stride: gl.tensor,
    v_head_stride: gl.tensor,
    batch: gl.tensor,
    tokens: gl.tensor,
    capacity: gl.tensor,
    window: gl.tensor,
    splits: gl.tensor,
    scale: float,
    softcap: gl.tensor,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    DIM: gl.constexpr,
    OUT_DIM: gl.constexpr,
    CAUSAL: gl.constexpr,
    NEGATED: gl.constexpr,
    KEYS: gl.constexpr,
    CHANNELS: gl.constexpr,
    COHORT: gl.constexpr,
    SLOTS: gl.constexpr,
    BLOCKS: gl.constexpr,
    REGISTERS: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    C: gl.constexpr = Constants(
        KV_HEADS, GROUP, DIM, OUT_DIM, CAUSAL, NEGATED, KEYS, CHANNELS, COHORT, q_start is not None
    )
    DTYPE: gl.constexpr = q.dtype.element_ty
    # A team still reads a block's note after it has freed the queries.
    notes = gl.allocate_shared_memory(gl.int32, [BLOCKS + 1, NOTE_SIZE], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    queries = gl.allocate_shared_memory(DTYPE, [BLOCKS * TEAMS, TEAM_ROWS, CHANNELS], gl.NVMMASharedLayout(128, 16))
    tiles = gl.allocate_shared_memory(DTYPE, [SLOTS, 1, KEYS, 1, CHANNELS], k_tiles.layout)
    memory = notes, new_ring(queries, BLOCKS), new_ring(tiles, SLOTS)
    fence_async_shared()
    q = operand(q, q_item_stride, q_stride, q_head_stride, 8)
    k = operand(k, k_item_stride, k_stride, k_head_stride, 8)
    v = operand(v, v_item_stride, v_stride, v_head_stride, 8)
    inputs, outputs = Inputs(q, k, v, sinks, window, splits, scale, softcap), (out, parts, lse, (batch, tokens), splits)
    offsets = Offsets((q_offsets, tokens, max_q_len), (kv_offsets, capacity, max_kv_len), sequences)
    listing = schedule, offsets, claimed, (batch, tokens, capacity), kv_start, kv_len, q_start, flag
    release_and_wait(USE_PDL)
    gl.warp_specialize(
        [
            (attend, (0, memory, inputs, outputs, C)),
            (attend, (1, memory, inputs, outputs, C)),
            (supply, (memory, inputs, (k_tiles, v_tiles), listing, C)),
        ],
        [4, 4],
        [REGISTERS, 3 * _EVEN_REGISTERS - TEAMS * REGISTERS],
    )


def launch_teams(
    plan: TeamPlan,
    most_blocks: int,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    common: tuple[Any, ...],
    constants: dict[str, Any],
) -> None:
    """`most_blocks` counts every head and split. `common` and `constants` are what triton_flash.py takes too."""
    claimed, num_sms = new_output(q, (1,), torch.int32), target_of(q.device).num_sms
    if most_blocks > num_sms:
        launch(clear_counter, 1, claimed, num_warps=1, **with_pdl(q.device))
    sources = [TensorDescriptor.from_tensor(x, [1, plan.keys, 1, constants["CHANNELS"]], _TILE_LAYOUT) for x in (k, v)]
    launch(
        hopper_prefill, min(most_blocks, num_sms), q, k, v, *sources, claimed, *common,
        COHORT=max(plan.cohort_heads // k.shape[2], 1), SLOTS=plan.slots, BLOCKS=plan.blocks, REGISTERS=plan.registers,
        num_warps=4, maxnreg=_EVEN_REGISTERS.value, **constants,
    )  # fmt: skip
