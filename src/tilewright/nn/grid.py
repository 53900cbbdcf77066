"""The HashGrid module."""

from typing import Any, Literal

import numpy as np
import torch

from tilewright.ops.encoding import encode
from tilewright.ops.encoding.contract import check_encoding
from tilewright.ops.encoding.levels import table_size
from tilewright.ops.encoding.parts import Grid

_START_BOUND = 1e-4


class HashGrid(torch.nn.Module):
    """Learnt features on `levels` ever finer grids over [0, 1], from (..., in_dims) to (..., levels * features).

    A level with more corners than `2 ** log2_size` is hashed, unless `storage` is "dense" or "tiled". `table` is flat,
    in tiny-cuda-nn's layout. The result has its dtype, or `out_dtype`.
    """

    def __init__(
        self,
        in_dims: int,
        *,
        levels: int = 16,
        features: int = 2,
        log2_size: int = 19,
        base_resolution: int = 16,
        scale: float = 2.0,
        interpolation: Literal["linear", "smoothstep", "nearest"] = "linear",
        storage: Literal["hash", "dense", "tiled"] = "hash",
        out_dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        # As Python's numbers, since NumPy's would overflow in the layout's arithmetic.
        numbers = (in_dims, levels, features, log2_size, base_resolution, scale)
        plain: list[Any] = [number.item() if isinstance(number, np.generic) else number for number in numbers]
        grid = Grid(*plain, interpolation=interpolation, storage=storage)  # type: ignore[misc]
        self._encoding = (grid,)
        check_encoding(self._encoding, grid.dims)
        self.in_dims, self.out_dims, self.out_dtype = grid.dims, grid.width, out_dtype
        self.table = torch.nn.Parameter(torch.empty(table_size(self._encoding), device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.uniform_(self.table, -_START_BOUND, _START_BOUND)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.ndim == 0 or x.shape[-1] != self.in_dims:
            raise ValueError(f"HashGrid: x must have shape (..., {self.in_dims}), got {tuple(x.shape)}")
        return encode(x, self.table, self._encoding, out_dtype=self.out_dtype)

    def extra_repr(self) -> str:
        names = ("levels", "features", "log2_size", "base_resolution", "scale", "interpolation", "storage")
        return ", ".join([str(self.in_dims), *(f"{name}={getattr(self._encoding[0], name)!r}" for name in names)])
