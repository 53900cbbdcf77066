"""Launches the row ops' shaders."""

from pathlib import Path
from typing import NamedTuple

from tilewright.ops.rows.contract import GATHER_FAULT
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.webgpu.array import Array
from tilewright.runtime.webgpu.launch import Operand, launch
from tilewright.spec import ceil_div

_GATHER = Path(__file__).with_name("gather.wgsl")


class Plan(NamedTuple):
    threads: int
    lanes: int  # 4 or 8


@launch_rule("webgpu.gather")
def plan(width: int, itemsize: int) -> Plan:
    return Plan(threads=256, lanes=8 if itemsize == 2 and width % 8 == 0 else 4)


def gather(table: Array, idx: Array) -> Array:
    table_rows, width = table.shape
    gathered = new_output(table, (*idx.shape, width))
    threads, lanes = plan(width, table.dtype.itemsize)
    # Rows of no width still have their indices checked.
    chunks = max(ceil_div(width, lanes), 1)
    launch(
        _GATHER,
        ceil_div(idx.size * chunks, threads),
        reads={"table": Operand(table, lanes, width, raw=True), "idx": idx},
        writes={"gathered": Operand(gathered, lanes, width, raw=True)},
        constants={"THREADS": threads, "WIDTH": width, "LANES": lanes, "CHUNKS": chunks},
        params={"count": idx.size, "table_rows": table_rows},
        fault=GATHER_FAULT,
    )
    return gathered
