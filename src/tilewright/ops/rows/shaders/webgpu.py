"""Launches the row ops' shaders."""

from pathlib import Path
from typing import NamedTuple

from tilewright.ops._common.shaders.limits import launch_within_limits
from tilewright.ops.rows.contract import ADD_FAULT, COPY_FAULT, GATHER_FAULT, require_countable, require_own_memory
from tilewright.quant.shaders.webgpu import Weight, bind
from tilewright.quant.weight import stored
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.launch import Operand, launch
from tilewright.spec import ceil_div

_GATHER, _LAST_WRITER, _COPY, _SORT_BLOCKS, _SORT_MERGE, _CARRIES, _ADD = (
    Path(__file__).with_name(f"{name}.wgsl")
    for name in ("gather", "last_writer", "scatter_copy", "sort_blocks", "sort_merge", "carries", "scatter_add")
)
_THREADS = 256  # of the shaders that handle indices alone


class Config(NamedTuple):
    threads: int
    lanes: int  # 4 or 8


def _config(width: int, itemsize: int) -> Config:
    return Config(threads=256, lanes=8 if itemsize == 2 and width % 8 == 0 else 4)


gather_config = launch_rule("webgpu.gather")(_config)
copy_config = launch_rule("webgpu.scatter_copy")(_config)
add_config = launch_rule("webgpu.scatter_add")(_config)


class SegmentConfig(NamedTuple):
    block: int  # positions that one workgroup sorts
    chunk: int


@launch_rule("webgpu.segments")
def segment_config() -> SegmentConfig:
    return SegmentConfig(block=256, chunk=32)


def gather(table: Weight, idx: Array) -> Array:
    table_rows, width = table.shape
    gathered = new_output(stored(table), (*idx.shape, width), table.dtype)
    threads, lanes = gather_config(width, stored(table).dtype.itemsize)
    reads, parts = bind("table", table, lanes)
    # Rows of no width still have their indices checked.
    count, vectors = idx.size, max(ceil_div(width, lanes), 1)
    launch_within_limits(
        _GATHER,
        ceil_div(count * vectors, threads),
        reads={name: operand._replace(raw=True) for name, operand in reads.items()} | {"idx": idx},
        writes={"gathered": Operand(gathered, lanes, width, raw=not parts)},
        constants={"THREADS": threads, "WIDTH": width, "LANES": lanes, "VECTORS": vectors, "PARTS": parts},
        params={"count": count, "table_rows": table_rows},
        fault=GATHER_FAULT,
    )
    return gathered


def scatter_copy(src: Array, idx: Array, dst: Array, unique: bool) -> None:
    require_own_memory("scatter_copy_rows", dst, src=src, idx=idx)
    require_countable(idx.size)
    table_rows, width = dst.shape
    params, last_writers = {"count": idx.size, "table_rows": table_rows}, None
    if not unique:
        last_writers = new_output(dst, (table_rows,), "int32")
        for is_first in (True, False):
            launch(
                _LAST_WRITER,
                ceil_div(idx.size, _THREADS),
                reads={"idx": idx, "row_map": None},
                writes={"last_writers": Operand(last_writers, atomic=True)},
                constants={"THREADS": _THREADS, "IS_FIRST": is_first},
                params=params,
                fault=COPY_FAULT,
            )
    threads, lanes = copy_config(width, dst.dtype.itemsize)
    vectors = max(ceil_div(width, lanes), 1)
    launch(
        _COPY,
        ceil_div(idx.size * vectors, threads),
        reads={"src": Operand(src, lanes, width, raw=True), "idx": idx, "row_map": None, "last_writers": last_writers},
        writes={"dst": Operand(dst, lanes, width, raw=True)},
        constants={"THREADS": threads, "WIDTH": width, "LANES": lanes, "VECTORS": vectors},
        params=params,
        fault=COPY_FAULT,
    )


def scatter_add(src: Array, idx: Array, dst: Array, row_map: Array | None, atomic: bool) -> None:
    """The segmented sum of `triton/segments.py`. Core WGSL has no float atomics, so `atomic` changes nothing."""
    require_own_memory("scatter_add_rows", dst, src=src, idx=idx, row_map=row_map)
    require_countable(idx.size)
    table_rows, width = dst.shape
    block, chunk = segment_config()
    keys, order = _sorted(idx, row_map, table_rows, block)
    threads, lanes = add_config(width, min(src.dtype.itemsize, dst.dtype.itemsize))
    vectors = ceil_div(width, lanes)
    constants = {"THREADS": threads, "WIDTH": width, "LANES": lanes, "VECTORS": vectors, "CHUNK": chunk}

    def carries_of(source: Operand, source_order: Array | None, covers: int) -> Operand:
        parts = ceil_div(idx.size, chunk * covers)
        carries = Operand(new_output(dst, (parts, width), "float32"), lanes, width)
        # No segment crosses into the first part.
        launch(
            _CARRIES,
            ceil_div(parts * vectors, threads) if parts > 1 else 0,
            reads={"source": source, "keys": keys, "order": source_order},
            writes={"carries": carries},
            constants=constants | {"COVERS": covers},
            params={"count": idx.size, "parts": parts},
        )
        return carries

    rows = Operand(src, lanes, width)
    chunk_carries = carries_of(rows, order, 1)
    carries = {"chunk_carries": chunk_carries, "group_carries": carries_of(chunk_carries, None, chunk)}
    launch(
        _ADD,
        ceil_div(idx.size * vectors, threads),
        reads={"src": rows, "keys": keys, "order": order, **carries},
        writes={"dst": Operand(dst, lanes, width)},
        constants=constants,
        params={"count": idx.size},
    )


def _sorted(idx: Array, row_map: Array | None, table_rows: int, block: int) -> tuple[Array, Array]:
    """The rows that the indices name, -1 for none, in stable order, and the position that each came from."""
    count = idx.size
    keys, order, spare_keys, spare_order = (new_output(idx, (count,)) for _ in range(4))
    launch(
        _SORT_BLOCKS,
        ceil_div(count, block),
        reads={"idx": idx, "row_map": row_map},
        writes={"keys": keys, "order": order},
        constants={"THREADS": block},
        params={"count": count, "table_rows": table_rows, "map_size": 0 if row_map is None else row_map.size},
        fault=ADD_FAULT,
    )
    while block < count:
        launch(
            _SORT_MERGE,
            ceil_div(count, _THREADS),
            reads={"keys": keys, "order": order},
            writes={"merged_keys": spare_keys, "merged_order": spare_order},
            constants={"THREADS": _THREADS},
            params={"count": count, "size": block},
        )
        keys, order, spare_keys, spare_order = spare_keys, spare_order, keys, order
        block *= 2
    return keys, order
