"""The MLP module."""

from collections.abc import Iterable
from itertools import pairwise

import torch

from tilewright.ops._common.operands import require_count
from tilewright.ops.activation.contract import require_activation
from tilewright.ops.mlp import mlp


class MLP(torch.nn.Module):
    """A perceptron whose widths, from input to output, are `sizes`. It starts as a stack of `torch.nn.Linear` would.

    Matmuls take the input's dtype, or autocast's: tensor cores need 16 bits, and the weights may stay float32.
    """

    def __init__(
        self,
        sizes: Iterable[int],
        *,
        bias: bool = True,
        activation: str | None = "relu",
        output_activation: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        widths = tuple(sizes) if isinstance(sizes, Iterable) else ()
        if len(widths) < 2:
            raise ValueError(f"MLP: sizes must list the input's width and each layer's, got {sizes!r}")
        for index, width in enumerate(widths):
            require_count("MLP", f"sizes[{index}]", width, least=1)
        require_activation("MLP", activation)
        require_activation("MLP", output_activation)
        self.sizes = tuple(map(int, widths))
        self.activation, self.output_activation = activation, output_activation

        def parameters(shapes: Iterable[tuple[int, ...]]) -> torch.nn.ParameterList:
            return torch.nn.ParameterList([torch.empty(shape, device=device, dtype=dtype) for shape in shapes])

        self.weights = parameters((rows, columns) for columns, rows in pairwise(self.sizes))
        self.biases = parameters((rows,) for rows in self.sizes[1:]) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for index, weight in enumerate(self.weights):
            bound = weight.shape[1] ** -0.5
            torch.nn.init.uniform_(weight, -bound, bound)
            if self.biases is not None:
                torch.nn.init.uniform_(self.biases[index], -bound, bound)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        biases = None if self.biases is None else list(self.biases)
        return mlp(x, list(self.weights), biases, activation=self.activation, output_activation=self.output_activation)

    def extra_repr(self) -> str:
        return f"sizes={self.sizes}, activation={self.activation!r}, output_activation={self.output_activation!r}"
