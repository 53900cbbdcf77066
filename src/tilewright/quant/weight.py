"""`tw.Quantized`: a matrix, or a stack of them, that stays packed on its device."""

import math
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilewright.quant.formats import ALL_FORMATS, Format
from tilewright.quant.packing import decode
from tilewright.runtime.arrays import to_numpy
from tilewright.runtime.registry import backend_of, device_of
from tilewright.spec import FLOATS, NUMPY_DTYPES, Shape, Tensor, dtype_name


class Rows(NamedTuple):
    """Rows of one format. `words` is int32, `(rows, row_words)`, as `formats.py` lays them out.

    A model on the CPU has them interleaved, as `(rows / lanes, row_words, lanes)`, where the lanes divide its rows.
    """

    words: Tensor
    format: Format

    @property
    def height(self) -> int:
        return self.words.shape[0] * (self.words.shape[2] if self.words.ndim == 3 else 1)

    def row_major(self) -> Tensor:
        return self.words.swapaxes(1, 2).reshape(self.height, -1) if self.words.ndim == 3 else self.words


@dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """Made by `tw.quantize` and `tw.load`. The matmuls, `gather_rows` and the fused loss take it as a weight.

    `dtype` names the floats that it stands for. `parts` holds its rows in order: a checkpoint may give the queries,
    keys and values of one matmul different formats. Each part of a stack has the same rows of every expert,
    such as its gates.
    """

    parts: tuple[Rows, ...]
    shape: Shape
    dtype: str
    # Whether its checkpoint rounds this layer's input to fp8, which lets `linear` do so where that is faster.
    fp8_activations: bool = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle's formats count only by name, as their other fields change between releases."""
        width = state["shape"][-1]
        parts = tuple(_padded(words, ALL_FORMATS[format.name], width) for words, format in state["parts"])
        vars(self).update(state, parts=parts)

    @property
    def format(self) -> str:
        return "+".join(part.format.name for part in self.parts)

    @property
    def device(self) -> Any:
        return self.parts[0].words.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(part.words.nbytes for part in self.parts)

    def dequantize(self, dtype: object = None) -> Tensor:
        """The values as a dense array on the same device, in `dtype` or else its own."""
        name = self.dtype if dtype is None else dtype_name(dtype)
        if name not in FLOATS:
            raise TypeError(f"dequantize: dtype must be a float dtype, got {name}")
        backend = backend_of(stored(self))
        if backend == "triton":
            from tilewright.quant.triton.dequantize import dequantize

            return dequantize(self, name)
        if backend == "webgpu":
            from tilewright.quant.shaders import webgpu

            return webgpu.dequantize(self, name)
        if backend == "cpu" and name != "float64":
            from tilewright.quant.cpu.dequantize import dequantize as on_cpu

            return on_cpu(self, name)
        if backend == "reference" and stored(self).is_cpu and name == "float32":
            shared = tuple(Rows(words.numpy(), format) for words, format in self.parts)
            return sys.modules["torch"].from_numpy(Quantized(shared, self.shape, name).dequantize())
        return dense(self, name)

    def __repr__(self) -> str:
        return (
            f"Quantized(shape={self.shape}, format={self.format!r}, dtype={self.dtype!r}, device={str(self.device)!r})"
        )


def _padded(words: Tensor, format: Format, width: int) -> Rows:
    """Kernels take a row's length from the format, and a pickle's rows may have less padding."""
    if (missing := format.planes(width).row_words - words.shape[1]) > 0:
        from array_api_compat import array_namespace

        xp = array_namespace(words)
        padding = xp.zeros((len(words), missing, *words.shape[2:]), dtype=words.dtype, device=words.device)
        words = xp.concat([words, padding], axis=1)
    return Rows(words, format)


def stored(weight: Tensor) -> Tensor:
    """An array that says where a weight is, dense or not."""
    return weight.parts[0].words if isinstance(weight, Quantized) else weight


def dense(weight: Tensor, dtype: str = "float32") -> Tensor:
    """For the references: a quantised weight's values, decoded on the host, or a dense weight as it is."""
    if not isinstance(weight, Quantized):
        return weight
    is_numpy = isinstance(stored(weight), np.ndarray)
    words = [part.row_major() if is_numpy else to_numpy(part.words) for part in weight.parts]
    rows = [decode(each, part.format, weight.shape[-1]) for each, part in zip(words, weight.parts, strict=True)]
    with np.errstate(over="ignore"):
        experts = max(math.prod(weight.shape[:-2]), 1)
        stacks = [each.reshape(experts, len(each) // experts, weight.shape[-1]) for each in rows]
        values = np.concatenate(stacks, axis=1).reshape(weight.shape).astype(NUMPY_DTYPES[dtype], copy=False)
    return values if is_numpy else device_of(stored(weight)).upload(values)
