"""Builds a large model through its family's own code, from random weights that are copied into place on the device."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.bench.models import RandomModel
from tilewright.errors import FileFormatError, UnsupportedError
from tilewright.llm import Model
from tilewright.llm.models import find_family
from tilewright.llm.models.config import Config
from tilewright.llm.models.llama import Part, Weights
from tilewright.llm.models.rotary import context_limit
from tilewright.llm.text.tokenizer import Tokenizer
from tilewright.ops._common.case import normal
from tilewright.ops._common.quantized_data import random_rows
from tilewright.ops.elementwise import copy
from tilewright.quant.formats import Format
from tilewright.quant.weight import Quantized, Rows
from tilewright.runtime.arrays import asarray, zeros
from tilewright.runtime.device import Device
from tilewright.spec import Shape, Tensor, dtype_of

_DRAWN_ROWS = 127
_STOCK_REPEATS = 16


class _RandomWeights(Weights):
    """Each matrix has memory of its own, filled from a small stock of rows. Their values do not affect the time."""

    def __init__(self, model: RandomModel, device: str) -> None:
        self._model, self._device = model, device
        self._stocks: dict[tuple[Format | None, int], Tensor] = {}
        self._starts = itertools.cycle(range(_DRAWN_ROWS))
        self.held_bytes = 0

    def has(self, name: str) -> bool:
        return name.endswith(self._model.spellings)

    def constant(self, values: np.ndarray) -> Tensor:
        return asarray(values, device=self._device)

    def computed(
        self, name: str, shape: Shape, compute: Callable[[np.ndarray], np.ndarray] = np.asarray, dtype: str = "float32"
    ) -> Tensor:
        values = compute(normal(shape, scale=0.1).values(np.random.default_rng(0)))
        weight = asarray(np.ascontiguousarray(values), dtype, device=self._device)
        self.held_bytes += weight.nbytes
        return weight

    def joined(self, parts: Iterable[Part], shape: Shape, gated: bool = False) -> Tensor:
        runs = self._runs(parts)
        if len(shape) == 1:
            weight = asarray(np.ones(shape, np.float32), "bfloat16", device=self._device)
        elif all(format for format, _ in runs):
            packed = (Rows(self._rows((rows, shape[-1]), format), format) for format, rows in runs if format)
            weight = Quantized(tuple(packed), shape, "bfloat16", fp8_activations=self._model.quantize == "fp8")
        else:
            weight = self._rows(shape, None).reshape(shape)
        self.held_bytes += weight.nbytes
        return weight

    def _runs(self, parts: Iterable[Part]) -> list[tuple[Format | None, int]]:
        """The count of rows in each run of one format."""
        return [
            (format, sum(len(part[2]) if len(part) == 3 else math.prod(part[1][:-1]) for part in run))
            for format, run in itertools.groupby(parts, key=lambda part: self._model.format(part[0], part[1]))
        ]

    def _rows(self, shape: Shape, format: Format | None) -> Tensor:
        stock, count = self._stock(format, shape[-1])[next(self._starts) :], math.prod(shape[:-1])
        rows = zeros((count, stock.shape[1]), dtype_of(stock), device=self._device)
        for start in range(0, count, stock.shape[0]):
            copy(stock[: count - start], rows[start : start + stock.shape[0]])
        return rows

    def _stock(self, format: Format | None, width: int) -> Tensor:
        if (format, width) not in self._stocks:
            shape = _DRAWN_ROWS, width
            data = random_rows(format.name, *shape).words if format else normal(shape, "bfloat16", 0.02)
            repeated = np.tile(data.values(np.random.default_rng(0)), (_STOCK_REPEATS, 1))
            self._stocks[format, width] = asarray(repeated, device=self._device)
        return self._stocks[format, width]


def build_on_gpu(model: RandomModel, device: Device) -> Model:
    if not device.info.is_gpu:
        raise UnsupportedError("a model of this size is timed only on a GPU")
    return build(model, device.info.name)


def build_transformers(settings: Mapping[str, Any], device: str) -> Any:
    """The baseline's model of the same shape, in bfloat16."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    with torch.device(device):
        config = transformers.AutoConfig.for_model(**settings)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def build(model: RandomModel, device: str, tokenizer: Tokenizer | None = None) -> Model:
    path = Path(model.name)
    family, config = find_family(Config(path, model.settings))
    weights = _RandomWeights(model, device)
    decoder = family(config, weights).decoder()
    tokenizer = tokenizer or Tokenizer(FileFormatError(path, "random weights have no tokenizer"), None, {})
    return Model(decoder, config, tokenizer, (), device, context_limit(config).tokens, weights.held_bytes)
