"""Launches attention's shaders: decode, prefill, and the merge of split-KV partials."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.ops._common.shaders.limits import launch_within_limits
from tilewright.ops.attention import contract
from tilewright.ops.attention.split_kv import count_splits
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.device import Traits
from tilewright.runtime.webgpu.launch import Operand, launch
from tilewright.spec import ceil_div, clamp, dtype_of, next_power_of_two

_FOLDER = Path(__file__).parent
# With no more rows than this, and a short cache, each row gets workgroups of its own.
_TINY_BATCH_ROWS = 128
# For the watchdog, whose budget suits the slowest GPUs: those with tensor cores are at least this much faster.
_TENSOR_SPEEDUP = 4


class Config(NamedTuple):
    shader: str
    rows: int
    threads: int
    batch: int  # keys that a decoding thread loads at once
    full_wave: int  # workgroups that fill the device; WebGPU does not say, so this suits a large GPU
    folds: int = 1  # threads that sum each key's partial scores, if there are as many to spare


class TensorTiling(NamedTuple):
    rows: int  # 0 if tensor cores are not to be used
    keys: int
    subgroups_m: int
    subgroups_n: int
    unrolled: bool = True

    def shared_bytes(self, k_dim: int, v_dim: int) -> int:
        """As tensor_prefill.wgsl lays them out."""
        k_line = 32 * ceil_div(k_dim, 16) + 16
        v_line = self.subgroups_n * (32 * ceil_div(v_dim, 16 * self.subgroups_n) + 16)
        score_line = 3 * self.keys // 32 * 64 + 32
        return 32 + self.keys * (k_line + v_line) + self.rows * score_line


class MergeConfig(NamedTuple):
    quads: int  # of channels, in a workgroup
    lanes: int  # thread groups that split the parts; a power of two


@launch_rule("webgpu.attention")
def attention_config(has_few_rows: bool, is_tiny_batch: bool, keys: int, dim: int, traits: Traits) -> Config:
    """`keys` is the most that a row sees, rounded up to a power of two."""
    has_32_kib = traits.shared_bytes >= 32 * 1024
    if has_32_kib and not has_few_rows:
        return Config("prefill.wgsl", rows=32, threads=128, batch=1, full_wave=256 if traits.is_gpu else 4)
    folds = 8 if dim > 256 else 1
    if not (has_32_kib and traits.is_gpu):
        return Config("decode.wgsl", rows=4, threads=64, batch=2, full_wave=1024 if traits.is_gpu else 4, folds=folds)
    if is_tiny_batch and keys * dim <= 1024 * 128:
        # Bound by latency, not bandwidth. For the shortest, splitting saves less than its merge costs.
        full_wave = 1 if keys * dim <= 256 * 128 else 256
        return Config("decode.wgsl", rows=1, threads=256, batch=4, full_wave=full_wave, folds=folds)
    if keys <= 1024 and dim <= 64:
        # Still bound by latency, and so by the length of the code.
        return Config("decode.wgsl", rows=4, threads=128, batch=2, full_wave=256)
    threads = 64 if dim <= 128 else 128
    return Config("decode.wgsl", rows=4, threads=threads, batch=8, full_wave=32768 // threads, folds=folds)


@launch_rule("webgpu.tensor_attention")
def tensor_tiling(k_dim: int, v_dim: int, traits: Traits) -> TensorTiling:
    """The first that fits, of those that leave a thread enough registers."""
    lanes, dim = traits.matrix.lanes if traits.matrix else 32, max(k_dim, v_dim)
    if not traits.is_gpu:
        # A software driver takes long to compile wider heads.
        choices = [TensorTiling(32, 32, 2, 2, unrolled=False)] * (dim <= 72)
    elif dim <= 64:
        choices = [TensorTiling(64, 32, 4, 1), TensorTiling(32, 32, 2, 2)]
    elif dim <= 128:
        choices = [TensorTiling(128, 32, 8, 1), TensorTiling(64, 16, 4, 1), TensorTiling(64, 32, 4, 1)]
    else:
        choices = [TensorTiling(64, 32, 4, 2), TensorTiling(32, 16, 2, 1)]
    for each in choices if 64 <= dim <= 256 else ():
        threads = each.subgroups_m * each.subgroups_n * lanes
        sharers_fit = each.rows <= threads <= min(each.rows * each.keys // 8, 256)
        if sharers_fit and each.shared_bytes(k_dim, v_dim) <= traits.shared_bytes:
            return each
    return TensorTiling(0, 0, 0, 0)


@launch_rule("webgpu.merge")
def merge_config(has_few_parts: bool, dim: int) -> MergeConfig:
    quads = next_power_of_two(ceil_div(dim, 4))
    return MergeConfig(clamp(quads, 1, 64), lanes=1) if has_few_parts else MergeConfig(clamp(quads, 1, 8), lanes=32)


def attend(
    q: Array,
    k: Array,
    v: Array,
    sinks: Array | None,
    kv_start: Array | None,
    kv_len: Array | None,
    q_start: Array | None,
    block_table: Array | None,
    causal: bool,
    window: int | None,
    softcap: float | None,
    scale: float,
    splits: int | None,
    packing: contract.Packing | None = None,
    results: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """A packed batch with pages leaves out its decodes. A second call adds them to the first's `results`."""
    (batch, q_len, heads, _), (kv_heads, k_dim), v_dim = q.shape, k.shape[2:], v.shape[3]
    dim, traits = max(k_dim, v_dim), q.owner.traits()
    group, (max_q_len, max_kv_len) = heads // kv_heads, contract.longest(q, k, block_table, packing)
    page = 0 if block_table is None else k.shape[1]
    if results and packing:
        batch, q_len, max_q_len = packing.q_offsets.shape[0] - 1, 1, 1
    reach = contract.reach(max_q_len, max_kv_len, window)
    is_tiny_batch = batch * q_len * heads <= _TINY_BATCH_ROWS
    is_latent = contract.is_latent(q, k)
    has_few_rows = max_q_len * group <= 16 or (is_latent and max_q_len == 1)
    config = attention_config(has_few_rows, is_tiny_batch, next_power_of_two(reach), dim, traits)
    chunks = next_power_of_two(ceil_div(dim, 8))
    fault = None if all(x is None for x in (kv_start, kv_len, q_start, block_table)) else contract.OUT_OF_RANGE
    offsets, bounds = {"q_offsets": None, "kv_offsets": None}, {}
    if packing is not None:
        offsets = {"q_offsets": packing.q_offsets, "kv_offsets": packing.kv_offsets}
        bounds = _bounds(k, block_table, packing)

    def run_shader(
        config: Config, keys: int, splits: int | None, into: tuple[Array, Array] | None, **constants: object
    ) -> tuple[Array, Array]:
        lanes = 4 if config.shader == "prefill.wgsl" else 8
        row_blocks = ceil_div(q_len * group, config.rows)
        groups = busy_groups = batch * kv_heads * row_blocks
        if packing is not None and results is None:
            groups = kv_heads * (q_len * group // config.rows + bounds["sequences"] + 2)
            busy_groups = busy_groups if page else groups
        # With pages, a window's first tile starts early, on a run of keys.
        run = math.gcd(page, keys) if page else 1
        tiles = ceil_div(contract.reach(max_q_len + run - 1, max_kv_len, window), keys)
        splits = count_splits(splits, busy_groups, tiles, config.full_wave)
        flops = 0 if has_few_rows else 2 * config.rows * ceil_div(tiles, splits) * keys * (q.shape[3] + v_dim)

        shape = (batch, q_len, heads) if splits == 1 else (splits, batch, q_len, heads)
        if into and splits == 1:
            out, lse = into
        else:
            out = new_output(q, (*shape, v_dim), None if splits == 1 else "float32")
            lse = new_output(q, shape, "float32")
        launch_within_limits(
            _FOLDER / config.shader,
            groups * splits,
            reads={"q": Operand(q, lanes, math.gcd(q.shape[3], k_dim)), "v": Operand(v, lanes, v_dim)}
            | {"k": k if is_latent and config.shader == "decode.wgsl" else Operand(k, lanes, k_dim)}
            | {"sinks": sinks, "kv_start": kv_start, "kv_len": kv_len, "q_start": q_start, "table": block_table}
            | offsets,
            writes={"out": Operand(out, 4, v_dim), "lse": Operand(lse, raw=True)},
            constants={
                "THREADS": config.threads,
                "ROWS": config.rows,
                "KEYS": keys,
                "CHUNKS": chunks,
                "BATCH": config.batch,
                "Q_DIM": q.shape[3],
                "DIM": k_dim,
                "V_DIM": v_dim,
                "LATENT": is_latent,
                "FOLDS": clamp(config.threads // keys, 1, config.folds),
                "KV_HEADS": kv_heads,
                "GROUP": group,
                "PAGE": page,
                "RUN": run,
                "DECODES": results is not None,
                "ONE_QUERY": max_q_len == 1 and config.shader == "decode.wgsl",
                "SPLIT": splits > 1,
                "CAUSAL": causal,
                "SOFTCAP": softcap is not None,
                **constants,
            },
            params={
                "q_len": q.shape[1],
                "vectors": batch * q_len * heads,
                "capacity": contract.capacity(k, block_table),
                "pool": k.shape[0],
                "row_blocks": row_blocks,
                "splits": splits,
                "window": window or contract.MAX_LENGTH,
                "scale": scale,
                "softcap": softcap or 0.0,
                **bounds,
            },
            fault=fault,
            group_flops=flops // _TENSOR_SPEEDUP if "MATRIX" in constants else flops,
        )
        if splits == 1:
            return out, lse
        if results and packing:
            _merge_into(*results, out, lse, None, packing.q_offsets)
            return results
        return merge(out, lse, None, q.dtype)

    if config.shader == "decode.wgsl":
        return run_shader(config, config.threads // chunks * config.batch, splits, results)
    tiling = tensor_tiling(k_dim, v_dim, traits)
    if traits.matrix is None or not tiling.rows or is_latent or results or dtype_of(q) == "float32":
        return run_shader(config, 64, splits, results, FINISHES=False)
    threads = tiling.subgroups_m * tiling.subgroups_n * traits.matrix.lanes
    on_tensor_cores = config._replace(shader="tensor_prefill.wgsl", rows=tiling.rows, threads=threads)
    grid = {"SUBGROUPS_M": tiling.subgroups_m, "SUBGROUPS_N": tiling.subgroups_n, "UNROLLED": tiling.unrolled}
    draft = run_shader(on_tensor_cores, tiling.keys, splits, None, MATRIX=traits.matrix, **grid)
    return run_shader(config, 64, 1, draft, FINISHES=True)


def _bounds(k: Array, block_table: Array | None, packing: contract.Packing) -> dict[str, int]:
    """The parameters of segments.wgsl, but for `q_len`."""
    return {
        "sequences": packing.q_offsets.shape[0] - 1,
        "max_q_len": packing.max_q_len,
        "max_kv_len": packing.max_kv_len,
        "kv_total": contract.last_kv_offset(k, block_table),
    }


def attend_packed(q: Array, k: Array, v: Array, sinks: Array | None, *rest: Any) -> tuple[Array, Array]:
    return attend_packed_pages(q, k.reshape(1, *k.shape), v.reshape(1, *v.shape), sinks, None, *rest)


def attend_packed_pages(
    q: Array,
    k: Array,
    v: Array,
    sinks: Array | None,
    block_table: Array | None,
    q_offsets: Array,
    kv_offsets: Array,
    max_q_len: int,
    max_kv_len: int,
    causal: bool,
    window: int | None,
    softcap: float | None,
    scale: float,
) -> tuple[Array, Array]:
    packing = contract.Packing(q_offsets, kv_offsets, max_q_len, max_kv_len)
    arrays = q.reshape(1, *q.shape), k, v, sinks, None, None, None, block_table
    out, lse = attend(*arrays, causal, window, softcap, scale, None, packing)
    if block_table is not None and q.size:
        attend(*arrays, causal, window, softcap, scale, None, packing, (out, lse))
    launch(
        _FOLDER / "check_offsets.wgsl",
        1,
        reads={"q_offsets": q_offsets, "kv_offsets": kv_offsets},
        writes={"out": out, "lse": Operand(lse, raw=True)},
        constants={"THREADS": 256},
        params=_bounds(k, block_table, packing) | {"q_len": q.shape[0], "rows": lse.size, "dim": v.shape[3]},
        fault=contract.BAD_OFFSETS,
    )
    return out.reshape(contract.out_shape(q, v)), lse.reshape(q.shape[:2])


def merge(accs: Array, maxes: Array, sums: Array | None, dtype: object = None) -> tuple[Array, Array]:
    out, lse = new_output(accs, accs.shape[1:], dtype), new_output(accs, maxes.shape[1:], "float32")
    _merge_into(out, lse, accs, maxes, sums, None)
    return out, lse


def _merge_into(out: Array, lse: Array, accs: Array, maxes: Array, sums: Array | None, q_offsets: Array | None) -> None:
    rows, heads = math.prod(maxes.shape[1:]), 1 if q_offsets is None else lse.shape[-1]
    parts, dim = accs.shape[0], accs.shape[-1]
    quads, lanes = merge_config(parts <= 2, dim)
    blocks = max(ceil_div(dim, 4 * quads), 1)
    launch(
        _FOLDER / "merge.wgsl",
        rows * blocks,
        reads={"accs": Operand(accs, 4, dim), "maxes": maxes, "sums": sums, "q_offsets": q_offsets},
        writes={"out": Operand(out, 4, dim), "lse": Operand(lse, raw=True)},
        constants={"THREADS": quads * lanes, "QUADS": quads, "BLOCKS": blocks, "DIM": dim, "HEADS": heads},
        params={"parts": parts, "rows": rows, "tokens": lse.size // heads},
    )
