"""An encoding followed by an MLP, on one flat vector of parameters in tiny-cuda-nn's layout.

The vector holds each (out, in) matrix by rows, then the grids' tables. There are no biases. The encoding's width and
the last matrix's rows are padded to multiples of 16; those spare rows are stored and never computed.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tilewright.fields.encodings import MAX_WIDTH, build_encoding
from tilewright.fields.schema import Component
from tilewright.ops._common.operands import require_count
from tilewright.ops.elementwise import scaled
from tilewright.ops.encoding import encode, encode_backward
from tilewright.ops.encoding.levels import MAX_PARAMETERS, table_size
from tilewright.ops.encoding.parts import Encoding, width_of
from tilewright.ops.mlp import flat, reference
from tilewright.ops.mlp.contract import Form
from tilewright.spec import Tensor, ceil_div

MAX_HIDDEN_LAYERS = 32
TABLE_BOUND = 1e-4
_ALIGNMENT = 16
_ACTIVATIONS = {
    "None": None, "ReLU": "relu", "LeakyReLU": "leaky_relu", "SiLU": "silu", "Exponential": "exp", "Sine": "sine",
    "Sigmoid": "sigmoid", "Squareplus": "squareplus10", "Softplus": "softplus10", "Tanh": "tanh",
}  # fmt: skip


@dataclass(frozen=True)
class Network:
    in_dims: int
    out_dims: int
    encoding: Encoding
    shapes: tuple[tuple[int, int], ...]  # as stored
    activation: str | None
    output_activation: str | None
    matrix_count: int
    parameter_count: int

    def initial_parameters(self, seed: int) -> np.ndarray:
        """Uniform: within Xavier's bound, or SIREN's for sines, and within 1e-4 in the tables."""
        parameters = symmetric_uniform(self.parameter_count, seed)
        start = 0
        for rows, columns in self.shapes:
            bound = math.sqrt(6 / (rows + columns))
            if self.activation == "sine":
                bound = math.sqrt(6 / columns) if start else 30 / columns
            parameters[start : start + rows * columns] *= bound
            start += rows * columns
        parameters[start:] *= TABLE_BOUND
        return parameters

    @property
    def form(self) -> Form:
        """Without the last matrix's spare rows."""
        sizes = (*[columns for _, columns in self.shapes], self.out_dims)
        return Form(sizes, (False,) * len(self.shapes), self.activation, self.output_activation)

    def split(self, vector: Tensor) -> "Views":
        rows, columns = self.shapes[-1]
        matrices = vector[: self.matrix_count - (rows - self.out_dims) * columns]
        return Views(matrices, vector[self.matrix_count :] if self.matrix_count < self.parameter_count else None)

    def features(self, x: Tensor, parameters: "Views", dtype: str) -> Tensor:
        """`dtype` is also that of the matmuls which take them."""
        return encode(x, parameters.table, self.encoding, out_dtype=dtype)

    def outputs(self, features: Tensor, parameters: "Views", dtype: str) -> Tensor:
        return flat.forward(features, parameters.matrices, self.form, dtype)

    def tracked_outputs(self, x: Tensor, parameters: "Views") -> Tensor:
        """For autograd to differentiate to any order. It has no loss scale, so this is in float32.

        The matmuls are torch's own: higher derivatives need the activations that a fused kernel does not keep.
        """
        return reference.forward(
            self.features(x, parameters, "float32"), self.form.layers(parameters.matrices), "float32"
        )

    def backward(
        self,
        x: Tensor,
        features: Tensor,
        parameters: "Views",
        grad_out: Tensor,
        loss_scale: Tensor,
        *,
        dst: "Views | None",
        input_gradient: bool,
    ) -> Tensor | None:
        """Adds the parameters' gradients into any `dst`, and returns that of x if it is asked for."""
        matrices_dst, table_dst = (None, None) if dst is None else (dst.matrices, dst.table)
        reaches_encoding = input_gradient or table_dst is not None
        if self.output_activation == "exp":
            # Its slope is the output itself, so the scaled gradient needs room to grow in float16.
            loss_scale = scaled(loss_scale, 1 / 256)
        grad_features = flat.backward(
            features, parameters.matrices, self.form, grad_out, matrices_dst, reaches_encoding, loss_scale
        )
        if not reaches_encoding:
            return None
        return encode_backward(
            x, parameters.table, grad_features, self.encoding, dst=table_dst, input_gradient=input_gradient
        )


@dataclass(frozen=True)
class Views:
    """The parts of a vector that has the parameters' layout."""

    matrices: Tensor  # end to end
    table: Tensor | None


def build_network(
    in_dims: int, out_dims: int, encoding_config: object, network_config: object, ignored: list[str] | None = None
) -> Network:
    """Checks every size, and allocates nothing."""
    encoding = build_encoding(in_dims, encoding_config, _ALIGNMENT, ignored)
    component = Component("network", network_config, ignored=ignored)
    component.require_off("feedback_alignment")
    component.overruled("n_input_dims", in_dims, width_of(encoding))
    component.overruled("n_output_dims", out_dims)
    layers = component.count("n_hidden_layers", 0, MAX_HIDDEN_LAYERS)
    hidden = [component.count("n_neurons", 1, MAX_WIDTH)] * layers if layers else []
    widths = [width_of(encoding), *hidden, ceil_div(out_dims, _ALIGNMENT) * _ALIGNMENT]
    shapes = tuple((rows, columns) for columns, rows in pairwise(widths))
    activation, last = (component.choice(key, _ACTIVATIONS) for key in ("activation", "output_activation"))
    matrix_count = sum(rows * columns for rows, columns in shapes)
    count = matrix_count + table_size(encoding)
    if count > MAX_PARAMETERS:
        raise ValueError(f"this configuration has {count:,} parameters; the limit is {MAX_PARAMETERS:,}")
    return Network(in_dims, out_dims, encoding, shapes, activation, last, matrix_count, count)


def check_dims(owner: str, **counts: int) -> None:
    for name, count in counts.items():
        require_count(owner, name, count, least=1)
        if count > MAX_WIDTH:
            raise ValueError(f"{owner}: {name} must be at most {MAX_WIDTH:,}, got {count:,}")


def symmetric_uniform(count: int, seed: int) -> np.ndarray:
    """float32 in [-1, 1). It is drawn on the host, so that a seed means the same on every device."""
    values = np.random.default_rng(seed).random(count, np.float32)
    values *= 2
    values -= 1
    return values
