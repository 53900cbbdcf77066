"""`mlp` and `mlp_backward` for a caller that keeps its parameters in one vector, laid out as `Form` says.

The Triton kernels read such a vector as it is. Taking it apart and joining it again would cost the host more than
a small network costs the GPU. The caller answers for the shapes.
"""

from tilewright.ops._common.dispatch import kernels
from tilewright.ops.mlp import mlp, mlp_backward
from tilewright.ops.mlp.contract import Form
from tilewright.runtime.registry import backend_of
from tilewright.spec import Tensor


def forward(x: Tensor, parameters: Tensor, form: Form, out_dtype: str) -> Tensor:
    if backend_of(x) == "triton":
        return kernels("mlp", "triton").flat_forward(x, parameters, form, out_dtype)
    weights, biases, activation, output_activation = form.layers(parameters)
    return mlp(x, weights, biases, activation=activation, output_activation=output_activation, out_dtype=out_dtype)


def backward(
    x: Tensor,
    parameters: Tensor,
    form: Form,
    grad_out: Tensor,
    dst: Tensor | None,
    input_gradient: bool,
    loss_scale: Tensor,
) -> Tensor | None:
    """Adds the gradient of the parameters into any `dst`, and returns that of x if it is asked for."""
    if backend_of(x) == "triton":
        dx, dparameters = kernels("mlp", "triton").flat_backward(
            x, parameters, form, grad_out, input_gradient, loss_scale
        )
        if dst is not None:
            dst.add_(dparameters)
        return dx
    weights, biases, activation, output_activation = form.layers(parameters)
    return mlp_backward(
        x, weights, biases, grad_out, activation=activation, output_activation=output_activation,
        dst=None if dst is None else form.layers(dst)[:2], input_gradient=input_gradient, loss_scale=loss_scale,
    )[0]  # fmt: skip
