"""A language model's last layer and its loss, without the matrix of logits."""

from tilewright.ops._common.dispatch import kernels
from tilewright.ops._common.fast_path import fast_path
from tilewright.ops._common.operands import common_backend
from tilewright.ops.cross_entropy import contract
from tilewright.quant.weight import stored
from tilewright.spec import Tensor

__all__ = ["linear_cross_entropy"]


@fast_path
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
    """The loss of `labels` under `z = logit_scale * (x @ weight.T + bias)`, then `softcap * tanh(z / softcap)`.

    `x` is `(..., width)`, `weight` is `(vocabulary, width)` and `labels` is `(...)`. A row whose label is
    `ignore_index` or -1 is not read, and has loss 0. "mean" divides by the count of the other rows, and is 0 if there
    are none. The result is float32. Logits exist for one chunk of rows at a time. `weight` may be `Quantized`.
    """
    backend = common_backend(contract.OP, x, stored(weight), labels, optional=(bias,))
    options = contract.check(x, weight, labels, bias, ignore_index, softcap, logit_scale, reduction)
    return kernels("cross_entropy", backend).loss(x, weight, bias, labels, *options)
