"""What `mlp` and `mlp_backward` accept, and the form in which back ends get a network."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from tilewright.ops._common.operands import autocast, require_axes, require_floats, require_shape, result_dtype
from tilewright.ops._common.overlap import require_separate
from tilewright.ops.activation.contract import require_activation
from tilewright.spec import Tensor, dtype_of

Biases: TypeAlias = Sequence[Tensor | None] | None
Gradients: TypeAlias = tuple[Sequence[Tensor], Biases]
# The gradients of the weights and of the biases, each with an entry for every layer.
GradBuffers: TypeAlias = tuple[tuple[Tensor, ...], tuple[Tensor | None, ...]]

# Networks no wider than this run in one launch.
FUSED_WIDTH = 128


class Layers(NamedTuple):
    weights: tuple[Tensor, ...]
    biases: tuple[Tensor | None, ...]
    activation: str | None
    output_activation: str | None

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.weights[0].shape[1], *[weight.shape[0] for weight in self.weights])

    @property
    def form(self) -> "Form":
        biased = tuple([bias is not None for bias in self.biases])
        return Form(self.sizes, biased, self.activation, self.output_activation)

    def activation_of(self, index: int) -> str | None:
        return self.output_activation if index == len(self.weights) - 1 else self.activation

    def part(self, start: int, stop: int) -> "Layers":
        """Those layers, as a network of their own."""
        return Layers(self.weights[start:stop], self.biases[start:stop], self.activation, self.activation_of(stop - 1))


class Form(NamedTuple):
    """A network's architecture. Its flat parameter vector holds each layer's row-major weight, then any bias."""

    sizes: Sequence[int]
    biased: Sequence[bool]
    activation: str | None
    output_activation: str | None

    def cut(self, count: int) -> tuple["Form", "Form", int]:
        """The first `count` layers, the others, and where in the vector those start."""
        head = Form(self.sizes[: count + 1], self.biased[:count], self.activation, self.activation)
        start = sum(head.sizes[at + 1] * (head.sizes[at] + has_bias) for at, has_bias in enumerate(head.biased))
        return head, self._replace(sizes=self.sizes[count:], biased=self.biased[count:]), start

    def layers(self, vector: Tensor) -> Layers:
        """The layers, as views of a flat parameter vector."""
        weights, biases, start = [], [], 0
        for index, has_bias in enumerate(self.biased):
            inputs, outputs = self.sizes[index : index + 2]
            end = start + outputs * inputs
            weights.append(vector[start:end].reshape(outputs, inputs))
            biases.append(vector[end : end + outputs] if has_bias else None)
            start = end + has_bias * outputs
        return Layers(tuple(weights), tuple(biases), self.activation, self.output_activation)


def layers(op: str, weights: object, biases: object, activation: str | None, output_activation: str | None) -> Layers:
    matrices = _listed(op, "weights", weights)
    if not matrices:
        raise ValueError(f"{op}: weights must hold at least one matrix")
    require_activation(op, activation)
    require_activation(op, output_activation)
    return Layers(matrices, _one_a_layer(op, "biases", biases, len(matrices)), activation, output_activation)


def grad_buffers(dst: object, network: Layers) -> GradBuffers | None:
    if dst is None:
        return None
    if not isinstance(dst, tuple | list) or len(dst) != 2 or dst[0] is None:
        raise TypeError("mlp_backward: dst must be a pair, (dweights, dbiases)")
    count = len(network.weights)
    return _one_a_layer("mlp_backward", "dst[0]", dst[0], count), _one_a_layer("mlp_backward", "dst[1]", dst[1], count)


def check_forward(x: Tensor, network: Layers, out_dtype: object) -> tuple[Tensor, str]:
    """Returns x as autocast leaves it, and the name of the result's dtype."""
    _check_network("mlp", x, network)
    (x,) = autocast(x)
    return x, result_dtype("mlp", out_dtype, x)


def check_backward(
    x: Tensor, network: Layers, grad_out: Tensor, grads: GradBuffers | None, loss_scale: Tensor | None
) -> None:
    op = "mlp_backward"
    _check_network(op, x, network)
    require_floats(op, grad_out=grad_out)
    require_shape(op, (*x.shape[:-1], network.sizes[-1]), grad_out=grad_out)
    if loss_scale is not None and (
        dtype_of(loss_scale) not in ("float32", "float64") or math.prod(loss_scale.shape) != 1
    ):
        raise ValueError(f"{op}: loss_scale must be one float32, got {dtype_of(loss_scale)} {tuple(loss_scale.shape)}")
    for side, (buffers, parameters) in enumerate(zip(grads or (), (network.weights, network.biases), strict=False)):
        for index, (buffer, parameter) in enumerate(zip(buffers, parameters, strict=True)):
            name = f"dst[{side}][{index}]"
            if (buffer is None) != (parameter is None):
                raise ValueError(f"{op}: {name} must be None exactly where that layer has no such parameter")
            if buffer is not None:
                require_shape(op, parameter.shape, **{name: buffer})
                if dtype_of(buffer) != acc_dtype(x):
                    raise TypeError(f"{op}: {name} must be {acc_dtype(x)}, got {dtype_of(buffer)}")


def acc_dtype(x: Tensor) -> str:
    return "float64" if dtype_of(x) == "float64" else "float32"


def dx_dtype(x: Tensor, loss_scale: Tensor | None) -> str:
    return dtype_of(x) if loss_scale is None else acc_dtype(x)


def require_own_memory(grads: GradBuffers, x: Tensor, network: Layers, grad_out: Tensor) -> None:
    written = {
        f"dst[{side}][{index}]": buffer
        for side, buffers in enumerate(grads)
        for index, buffer in enumerate(buffers)
        if buffer is not None
    }
    read = {f"weights[{index}]": weight for index, weight in enumerate(network.weights)}
    read |= {f"biases[{index}]": bias for index, bias in enumerate(network.biases)}
    require_separate("mlp_backward", written, read | {"x": x, "grad_out": grad_out})


def _check_network(op: str, x: Tensor, network: Layers) -> None:
    require_floats(op, x=x)
    require_axes(op, "..., in", x=x)
    source, width = "x has width", x.shape[-1]
    for index, (weight, bias) in enumerate(zip(network.weights, network.biases, strict=True)):
        name = f"weights[{index}]"
        require_floats(op, **{name: weight, f"biases[{index}]": bias})
        require_axes(op, "out, in", **{name: weight})
        if weight.shape[1] != width:
            raise ValueError(f"{op}: {source} {width}, but the shape (out, in) of {name} is {tuple(weight.shape)}")
        if 0 in weight.shape:
            raise ValueError(f"{op}: a layer needs inputs and outputs, but {name} has shape {tuple(weight.shape)}")
        source, width = f"{name} gives width", weight.shape[0]
        require_shape(op, (width,), **{f"biases[{index}]": bias})


def _listed(op: str, name: str, arrays: object) -> tuple[Tensor, ...]:
    # Not isinstance of Sequence: torch's ParameterList is none.
    if hasattr(arrays, "shape") or isinstance(arrays, str | dict) or not hasattr(arrays, "__iter__"):
        raise TypeError(f"{op}: {name} must be a list with an array for each layer, got {type(arrays).__name__}")
    return tuple(arrays)


def _one_a_layer(op: str, name: str, arrays: object, count: int) -> tuple[Tensor, ...]:
    listed = (None,) * count if arrays is None else _listed(op, name, arrays)
    if len(listed) != count:
        raise ValueError(f"{op}: {name} must have an entry for each of the {count} layers, got {len(listed)}")
    return listed
