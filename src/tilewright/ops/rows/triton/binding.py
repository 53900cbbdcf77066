"""Binds the row ops' Triton kernels to torch."""

from tilewright.ops.rows.triton import add as triton_add
from tilewright.ops.rows.triton import gather as triton_gather
from tilewright.ops.rows.triton import scatter as triton_scatter
from tilewright.ops.rows.triton.quantized_gather import gather_quantized
from tilewright.quant.weight import Quantized
from tilewright.runtime.triton.binding import bind
from tilewright.spec import Tensor

_gather = bind(
    "gather_rows", triton_gather.gather, fake=lambda table, idx: table.new_empty((*idx.shape, table.shape[1]))
)
scatter_add = bind("scatter_add_rows", triton_add.scatter_add, fake=lambda *_: None, mutates=("dst",))
scatter_copy = bind("scatter_copy_rows", triton_scatter.scatter_copy, fake=lambda *_: None, mutates=("dst",))


def gather(table: Tensor, idx: Tensor) -> Tensor:
    if isinstance(table, Quantized):
        return gather_quantized(table, idx) if table.shape[0] else _gather(table.dequantize(), idx)
    return _gather(table, idx)
