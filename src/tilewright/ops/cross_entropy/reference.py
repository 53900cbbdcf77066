"""The loss of a linear layer's logits in plain array code, a chunk of rows at a time."""

import math

from tilewright.ops._common.array_api import arange, cast, decoded, full_precision, namespace, recomputed, widened
from tilewright.ops._common.operands import autocast, is_compiling
from tilewright.ops.cross_entropy import contract
from tilewright.quant.weight import Quantized, stored
from tilewright.spec import Tensor, dtype_of

__all__ = ["linear_cross_entropy"]

_CHUNK_LOGITS = 1 << 23
# Each chunk decodes a packed weight again.
_PACKED_ROWS = 256


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    reduction: str = "mean",
) -> Tensor:
    options = contract.check(x, weight, labels, bias, ignore_index, softcap, logit_scale, reduction)
    return loss(x, weight, bias, labels, *options)


def loss(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ignore_index: int,
    softcap: float | None,
    logit_scale: float,
    reduction: str,
) -> Tensor:
    xp = namespace(x)
    x, weight = autocast(x, decoded(weight, x))
    x, _, bias = widened(x, stored(weight)[:0], bias)
    is_packed = isinstance(weight, Quantized)
    weight = weight if is_packed else cast(weight, dtype_of(x))
    shape, (vocabulary, width) = labels.shape, weight.shape
    count = math.prod(shape)
    labels = cast(xp.reshape(labels, (count,)), "int64")
    counted = contract.is_counted(labels, ignore_index)
    is_bad = counted & ((labels < 0) | (labels >= vocabulary))
    # A compiled graph cannot branch on values. There a bad label is left to fail torch's own check of an index.
    if not is_compiling(x):
        contract.BAD_LABEL.raise_if(xp.any(is_bad))
    labels = xp.where(is_bad, vocabulary, xp.where(counted, labels, 0))
    x = xp.where(counted[:, None], xp.reshape(x, (count, width)), 0.0)

    rows, layer = (
        max(_CHUNK_LOGITS // vocabulary, _PACKED_ROWS if is_packed else 1),
        (weight, bias, softcap, logit_scale),
    )
    if count <= rows:
        losses = _losses(x, labels, *layer)
    else:
        chunks = [slice(start, start + rows) for start in range(0, count, rows)]
        losses = xp.concat([recomputed(_losses, x[chunk], labels[chunk], *layer) for chunk in chunks])
    losses = xp.where(counted, losses, 0.0)
    if reduction == "none":
        return xp.reshape(losses, shape)
    divisor = xp.clip(xp.sum(cast(counted, dtype_of(x))), min=1.0) if reduction == "mean" else 1.0
    return cast(xp.sum(losses) / divisor, dtype_of(x))


def _losses(
    x: Tensor, labels: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None, logit_scale: float
) -> Tensor:
    xp = namespace(x)
    if isinstance(weight, Quantized):
        from tilewright.ops._common.packed_matmul import packed_matmul

        logits = packed_matmul(x, weight, x.dtype)
    else:
        with full_precision(x):
            logits = x @ weight.T
    logits = logit_scale * (logits if bias is None else logits + bias)
    if softcap is not None:
        logits = softcap * xp.tanh(logits / softcap)
    logits = logits - xp.max(logits, axis=-1, keepdims=True)
    return xp.log(xp.sum(xp.exp(logits), axis=-1)) - logits[arange(labels.shape[0], labels), labels]
