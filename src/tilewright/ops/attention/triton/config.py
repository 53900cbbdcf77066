"""The launch settings of attention's kernels."""

from typing import NamedTuple

import torch

from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import HAS_KNOWN_GLUON, Target
from tilewright.runtime.triton.numerics import dot_precision
from tilewright.spec import ceil_div, clamp, next_power_of_two

DECODE_ROWS = 16
# The merge of a decode's splits takes this many in one step. Few KV heads make more, which get a deeper tile.
MERGE_PARTS = 32
# hopper.py loads pages this many keys at a time, so it takes those whose size is a multiple.
HOPPER_RUN = 64


class ForwardConfig(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    has_mainloop: bool  # a pipelined loop over full tiles
    use_tma: bool
    programs_per_sm: int
    reg_tiles: bool = False  # Q stays in registers
    maxnreg: int | None = None  # a limit, which lets one more program fit on an SM

    @property
    def min_tiles(self) -> int:
        """Per split, unless splits are requested. Fewer mainloop tiles than this cost less than their merge."""
        return 4 if self.has_mainloop else 1


@launch_rule("triton.attention")
def forward_config(packed_rows: int, block_k: int, block_v: int, itemsize: int, target: Target) -> ForwardConfig:
    """`packed_rows` is queries × heads per KV head. Two sizes of tile serve them all, so lengths compile nothing."""
    block_d = max(block_k, block_v)
    row_bytes = block_d * itemsize
    if packed_rows <= DECODE_ROWS and _uses_bf16x6(block_d, itemsize, target):
        # A larger tile's three bfloat16 parts would spill.
        best = ForwardConfig(DECODE_ROWS, 16 if block_d == 128 else 32, 4, 3, False, False, programs_per_sm=2)
    elif target.is_hopper and itemsize == 2 and packed_rows <= DECODE_ROWS and block_k > 256:
        best = ForwardConfig(DECODE_ROWS, 32, 8, 3, has_mainloop=False, use_tma=False, programs_per_sm=1)
    elif packed_rows <= DECODE_ROWS:
        # Wide heads leave shared memory for one program only.
        per_sm = 2 if row_bytes <= 256 else 1
        best = ForwardConfig(DECODE_ROWS, 64, 4, 3, has_mainloop=False, use_tma=False, programs_per_sm=per_sm)
    elif _uses_bf16x6(block_d, itemsize, target):
        best = ForwardConfig(64, 32, 4, 2, has_mainloop=False, use_tma=False, programs_per_sm=2)
    elif target.is_hopper and itemsize == 2 and packed_rows <= 32 and block_k <= 256 < block_v:
        # A third size, for the decode of latent attention with a few more heads than DECODE_ROWS.
        best = ForwardConfig(32, 32, 4, 4, has_mainloop=False, use_tma=False, programs_per_sm=1)
    elif target.is_hopper and itemsize == 2 and block_d > 256:
        # The accumulator of these 64 rows takes half the registers of two warpgroups.
        best = ForwardConfig(64, 32, 8, 3, has_mainloop=True, use_tma=block_k <= 256, programs_per_sm=1)
    elif itemsize == 4 or block_d > 256:
        best = ForwardConfig(32, 32, 4 if block_d <= 64 else 8, 2, has_mainloop=False, use_tma=False, programs_per_sm=1)
    elif target.is_hopper and block_d <= 128:
        # Two such programs fit on an SM, and one's softmax hides behind the other's matmuls.
        best = ForwardConfig(64, 64, 4, 3, has_mainloop=True, use_tma=True, programs_per_sm=2, reg_tiles=block_d >= 64)
        if block_d == 64:
            best = best._replace(maxnreg=128)
    else:
        best = ForwardConfig(128, 64, 8, 3, has_mainloop=True, use_tma=target.is_hopper, programs_per_sm=1)

    # Q, each stage's K and V, and scratch to pass the probabilities between the two matmuls.
    while _forward_elements(best, block_k, block_v) * itemsize + 2048 > target.shared_bytes:
        if best.num_stages > 2:
            best = best._replace(num_stages=best.num_stages - 1)
        elif best.block_m > 2 * best.block_n or (best.block_n == 16 and best.block_m > 16):
            best = best._replace(block_m=best.block_m // 2, num_warps=4)
        elif best.block_n > 16:
            best = best._replace(block_n=best.block_n // 2)
        else:
            return best._replace(num_stages=1)
    return best


def _forward_elements(config: ForwardConfig, block_k: int, block_v: int) -> int:
    """Where the widths differ, Q is counted as latent attention's, which has both."""
    q_width = block_k if block_k == block_v else block_k + block_v
    return config.block_m * q_width + config.num_stages * config.block_n * (block_k + block_v)


class HopperConfig(NamedTuple):
    enabled: bool
    block_n: int
    kv_stages: int  # each holds a tile of K or of V
    q_stages: int
    consumer_regs: int  # per thread; the producer gets what is left
    block_m: int = 128
    programs_per_sm: int = 1
    min_tiles: int = 4
    swizzle_heads: int = 32


@launch_rule("triton.attention_hopper")
def hopper_config(block_d: int, itemsize: int, target: Target) -> HopperConfig:
    """Narrower heads are bound by their softmax, which forward.py's kernel hides with more programs per SM."""
    enabled = HAS_KNOWN_GLUON and target.is_hopper and itemsize == 2 and block_d in (128, 256)
    if block_d == 256:
        return HopperConfig(enabled, block_n=64, kv_stages=4, q_stages=1, consumer_regs=240)
    return HopperConfig(enabled, block_n=128, kv_stages=5, q_stages=1, consumer_regs=232)


class BackwardConfig(NamedTuple):
    block_outer: int  # what a program owns: BLOCK_M for dq, BLOCK_N for dk and dv
    block_inner: int  # the step of its loop: BLOCK_N for dq, BLOCK_M for dk and dv
    block_d: int
    num_warps: int
    num_stages: int
    has_mainloop: bool = True  # a pipelined loop over full tiles
    use_tma: bool = True
    swizzle_heads: int = 32  # KV heads, across the batch, whose longest blocks start together
    reg_tiles: int = 0  # how many of the two outer tiles stay in registers
    maxnreg: int | None = None
    separate_dv: bool = False  # dk and dv take a launch each


class GridConfig(NamedTuple):
    programs: int  # for each head


class SplitConfig(NamedTuple):
    splits: int


@launch_rule("triton.attention_dq")
def dq_config(block_d: int, itemsize: int, target: Target) -> BackwardConfig:
    if not target.is_hopper or itemsize == 4 or block_d > 256:
        return _portable_config(block_d, itemsize, target)
    if block_d == 256:
        return BackwardConfig(128, 32, block_d, num_warps=8, num_stages=3, reg_tiles=1)
    if block_d == 128:
        return BackwardConfig(64, 64, block_d, num_warps=4, num_stages=3, reg_tiles=2)
    return BackwardConfig(64, 64, block_d, num_warps=4, num_stages=3, maxnreg=168)


@launch_rule("triton.attention_dkdv")
def dkdv_config(block_d: int, itemsize: int, target: Target, is_capped: bool) -> BackwardConfig:
    if not target.is_hopper or itemsize == 4 or block_d > 256:
        return _portable_config(block_d, itemsize, target)
    if block_d == 256:
        return BackwardConfig(
            128, 32, block_d, num_warps=8, num_stages=3, reg_tiles=0 if is_capped else 1, separate_dv=True
        )
    # As many stages as leave room for two programs on an SM.
    return BackwardConfig(64, 64, block_d, num_warps=4, num_stages=2 if block_d == 128 else 3)


@launch_rule("triton.attention_dv")
def dv_config(block_d: int, itemsize: int, target: Target) -> BackwardConfig:
    """For dv alone, which holds no V, and so has room for another stage."""
    best = dkdv_config(block_d, itemsize, target, False)
    return best._replace(num_stages=best.num_stages + 1)


@launch_rule("triton.attention_backward")
def backward_splits(programs: int, group: int, length: int, config: BackwardConfig, target: Target) -> SplitConfig:
    """With too few blocks to fill the device, splits their loops: by the heads of a GQA group, then along `length`."""
    if programs >= 2 * target.num_sms:
        return SplitConfig(1)
    # Fewer mainloop steps than this cost less than adding up their partial sums.
    most = ceil_div(length, config.block_inner) // (8 if config.has_mainloop else 1)
    return SplitConfig(group * clamp(target.num_sms // max(programs * group, 1), 1, max(most, 1)))


class HopperBackwardConfig(NamedTuple):
    enabled: bool
    is_worthwhile: bool
    block_n: int
    block_d: int
    stages: int
    band: int  # KV heads, across the batch, whose longest blocks start together
    consumer_regs: int = 240


@launch_rule("triton.attention_hopper_backward")
def hopper_backward_config(
    kv_heads: int, kv: int, shortest: int, widths: tuple[int, int], itemsize: int, target: Target
) -> HopperBackwardConfig:
    """`kv_heads` counts those of the whole batch. `shortest` is the least of the queries, the keys and the window."""
    block_d = widths[0]
    enabled = HAS_KNOWN_GLUON and target.is_hopper and itemsize == 2 and widths[1] == block_d in (64, 128, 256)
    # The kernel does not split its loops, and up to 128 channels, it must also earn back a pass over dq's sums.
    block_n, min_waves, min_length = (64, 0.95, 256) if block_d == 256 else (128, 1.5, 1024)
    blocks = max(ceil_div(kv, block_n), 1)
    is_worthwhile = kv_heads * blocks >= min_waves * target.num_sms and shortest >= min_length
    # The first of a band's two waves reads the same queries at the same time, so L2 serves them. Where sequences are
    # short, it matters more that each block starts behind its head's earlier ones.
    band = ceil_div(2 * target.num_sms * 19 // 20, blocks)
    band = band if band <= 2 else max(band, 8)
    return HopperBackwardConfig(enabled, is_worthwhile, block_n, block_d, 4 if block_d == 64 else 2, band)


@launch_rule("triton.attention_schedule")
def grid_config(whole_blocks: int, max_partial_blocks: int) -> GridConfig:
    """For a packed batch. Of a great many sequences, most are likely to be empty, and so get no program."""
    return GridConfig(whole_blocks + min(max_partial_blocks, max(whole_blocks // 2, 32)))


class MergeConfig(NamedTuple):
    block_d: int
    num_warps: int
    few_rows: int  # up to this count, a program takes one row and many parts
    block_m: int  # and past it, this many rows and parts
    parts: int
    deep_parts: int  # the tile of one row, where there are more parts than MERGE_PARTS
    deep_block_d: int


@launch_rule("triton.merge")
def merge_config(dim: int, num_sms: int) -> MergeConfig:
    block_d = min(next_power_of_two(dim), 64)
    # Rows that are not aligned load element by element, and so need more loads in flight.
    parts = 2 if dim % 8 == 0 else 4
    deep = {"deep_parts": 128, "deep_block_d": min(block_d, 16)}
    return MergeConfig(block_d, num_warps=2, few_rows=8 * num_sms, block_m=min(512 // block_d, 64), parts=parts, **deep)


class MergeBackwardConfig(NamedTuple):
    block_m: int
    block_d: int
    num_warps: int


@launch_rule("triton.merge_backward")
def merge_backward_config(dim: int) -> MergeBackwardConfig:
    # Where rows are not aligned, a thread holds one element of each, and a large tile would spill their state.
    tile, num_warps = (2048, 4) if dim % 8 == 0 else (256, 1)
    block_d = clamp(next_power_of_two(dim), 16, tile)
    return MergeBackwardConfig(tile // block_d, block_d, num_warps)


def _portable_config(block_d: int, itemsize: int, target: Target) -> BackwardConfig:
    if _uses_bf16x6(block_d, itemsize, target):
        return BackwardConfig(128, 32, block_d, num_warps=8, num_stages=1, has_mainloop=False, use_tma=False)
    if itemsize == 2 and block_d <= 256:
        block_inner, num_warps = 64 if block_d <= 32 else 32, 4 if block_d <= 128 else 8
        best = BackwardConfig(64, block_inner, block_d, num_warps, num_stages=2, use_tma=False)
    else:
        best = BackwardConfig(
            32, 32, block_d, 4 if block_d <= 64 else 8, num_stages=1, has_mainloop=False, use_tma=False
        )

    # Two outer tiles, two stages or copies of the inner two, and scratch to pass the probabilities between matmuls.
    while (2 * best.block_outer + 4 * best.block_inner) * best.block_d * itemsize + 8192 > target.shared_bytes:
        if best.block_inner > 16:
            best = best._replace(block_inner=best.block_inner // 2)
        elif best.block_outer > 16:
            best = best._replace(block_outer=best.block_outer // 2)
        else:
            best = best._replace(block_d=best.block_d // 2, has_mainloop=False, num_stages=1)
    return best


def _uses_bf16x6(block_d: int, itemsize: int, target: Target) -> bool:
    """Whether float32 goes through the tensor cores as three bfloat16 parts. They need room in shared memory."""
    return itemsize == 4 and target.is_hopper and block_d <= 128


def precision(dtype: torch.dtype, block_d: int, target: Target) -> str:
    chosen = dot_precision(dtype)
    return "bf16x6" if chosen == "ieee" and _uses_bf16x6(block_d, dtype.itemsize, target) else chosen


def compiler_options(config: ForwardConfig | BackwardConfig, softcap: float | None) -> dict[str, int]:
    """A soft cap needs more registers than a limit would leave."""
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
    return options if config.maxnreg is None or softcap is not None else options | {"maxnreg": config.maxnreg}
