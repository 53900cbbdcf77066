"""Binds the row ops' Triton kernels to torch."""

from tilewright.ops.rows import triton_gather
from tilewright.runtime.triton.binding import bind

gather = bind(
    "gather_rows", triton_gather.gather, fake=lambda table, idx: table.new_empty((*idx.shape, table.shape[1]))
)
