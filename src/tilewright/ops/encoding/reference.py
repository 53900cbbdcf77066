"""Encodings in plain array code. Under torch they have derivatives of any order."""

import math

from tilewright.ops._common.array_api import cast, namespace, widened
from tilewright.ops.encoding import contract, reference_fixed, reference_grid
from tilewright.ops.encoding.levels import placed
from tilewright.ops.encoding.parts import Encoding, Grid, Padding
from tilewright.ops.encoding.tracing import as_constants
from tilewright.spec import Tensor, dtype_of

__all__ = ["encode", "encode_backward"]


def encode(x: Tensor, table: Tensor | None, encoding: Encoding, *, out_dtype: object = None) -> Tensor:
    encoding = as_constants(encoding)
    return forward(x, table, encoding, contract.check_forward(x, table, encoding, out_dtype))


def encode_backward(
    x: Tensor,
    table: Tensor | None,
    grad_out: Tensor,
    encoding: Encoding,
    *,
    dst: Tensor | None = None,
    input_gradient: bool = True,
) -> Tensor | None:
    encoding = as_constants(encoding)
    contract.check_backward(x, table, grad_out, encoding, dst)
    return backward(x, table, grad_out, encoding, dst, bool(input_gradient))


def forward(x: Tensor, table: Tensor | None, encoding: Encoding, out_dtype: str) -> Tensor:
    xp = namespace(x)
    points, values = widened(_rows(x), table)
    pieces = []
    with reference_fixed.quietly(x):
        for part, _, start, stop in placed(encoding):
            if isinstance(part, Padding):
                pieces.append(xp.full((points.shape[0], part.width), part.value, dtype=points.dtype, device=x.device))
                continue
            own = points[:, part.first : part.first + part.dims]
            if isinstance(part, Grid):
                pieces.append(reference_grid.features(own, values[start:stop], part))
            else:
                pieces.append(reference_fixed.features(own, part))
    features = xp.concat(pieces, axis=1)
    return cast(xp.reshape(features, (*x.shape[:-1], features.shape[1])), out_dtype)


def backward(
    x: Tensor, table: Tensor | None, grad_out: Tensor, encoding: Encoding, dst: Tensor | None, input_gradient: bool
) -> Tensor | None:
    if dst is not None:
        contract.require_own_memory(dst, x, table, grad_out)
    xp = namespace(x)
    points, values, grads = widened(_rows(x), table, _rows(grad_out))
    dx = xp.zeros_like(points)
    with reference_fixed.quietly(x):
        for part, column, start, stop in placed(encoding):
            if isinstance(part, Padding):
                continue
            columns = slice(part.first, part.first + part.dims)
            own, grad = points[:, columns], grads[:, column : column + part.width]
            if isinstance(part, Grid) and dst is not None:
                reference_grid.add_table_gradient(own, grad, part, dst[start:stop])
            if input_gradient and isinstance(part, Grid):
                dx[:, columns] += reference_grid.input_gradient(own, values[start:stop], grad, part)
            elif input_gradient and not isinstance(part, Grid):
                dx[:, columns] += reference_fixed.input_gradient(own, grad, part)
    return cast(xp.reshape(dx, x.shape), dtype_of(x)) if input_gradient else None


def _rows(x: Tensor) -> Tensor:
    return namespace(x).reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
