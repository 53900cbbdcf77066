"""Plans a load before any weight is read: which tensors make each array, whether it is packed, and what it costs.

A model is built twice: on a `Planner`, to check and size it, and then on an `Uploader`.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from tilewright.llm.loading.file_tensor import FileTensor
from tilewright.llm.models.llama import Part, Weights
from tilewright.quant.encoding import fitting_format
from tilewright.quant.formats import ALL_FORMATS, Format
from tilewright.spec import Shape, Tensor, format_bytes, itemsize

# Old checkpoints store these, which follow from the configuration.
_BUFFERS = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached", ".position_ids")
# Routers, where a small error would change which experts run, the experts' biases, and what latent attention absorbs.
_NEVER_PACKED = (
    ".gate.weight", ".router.weight", ".router.layer.weight", ".router.proj.weight", ".shared_expert_gate.weight",
    "bias", ".kv_b_proj.weight", ".k_b_proj.weight",
)  # fmt: skip
# Of the free memory. The rest is for the KV cache and the activations.
_WEIGHTS_SHARE = 0.9


class WeightRequest(NamedTuple):
    """One array that a family asks for: its parts, end to end."""

    parts: list[FileTensor]
    shape: Shape
    is_matrix: bool  # that may be packed
    gated: bool  # its parts are gate and up in turn
    dtype: str | None = None  # where it is not the model's


class Placement(NamedTuple):
    """How a device holds each weight: packed, or dense in `dtype`."""

    dtype: str
    quantize: str | None

    def formats(self, request: WeightRequest) -> list[Format] | None:
        """Each part's, if any is packed and together they make a weight that the kernels take."""
        packed = list(map(self._format, request.parts)) if request.is_matrix else []
        if not any(packed):
            return None
        found = [format or ALL_FORMATS["float32" if self.dtype == "float64" else self.dtype] for format in packed]
        sides = 1 + request.gated
        return found if len(request.shape) == 2 or found[sides:] == found[:-sides] else None

    def bytes_held(self, request: WeightRequest) -> int:
        if formats := self.formats(request):
            return sum(
                4 * part.rows * format.planes(part.width).row_words
                for part, format in zip(request.parts, formats, strict=True)
            )
        return math.prod(request.shape) * itemsize(request.dtype or self.dtype)

    def description(self, requests: Sequence[WeightRequest]) -> str:
        names = {format.name for request in requests for format in self.formats(request) or ()}
        return " and ".join(sorted(names)) or self.dtype

    def what_would_fit(self, requests: Sequence[WeightRequest], free: int) -> str:
        """The most accurate way to load the model within `free` bytes, or else the size of file to look for."""
        narrow = "bfloat16" if self.dtype == "float32" else self.dtype
        options = {'dtype="bfloat16" (--dtype bfloat16)': self._replace(dtype=narrow)}
        options |= {f'quantize="{name}" (--quantize {name})': self._replace(quantize=name) for name in ("q8_0", "q4_k")}
        usable = _WEIGHTS_SHARE * free
        for option, placement in options.items():
            if (size := sum(map(placement.bytes_held, requests))) <= usable:
                return f"it would fit with {option}, in {format_bytes(size)}"
        return f"a smaller model or quantisation would fit, in a file of up to {format_bytes(usable)}"

    def notice(self, requests: Sequence[WeightRequest]) -> str | None:
        """What it costs to decode the weights that are quantised in the file, and that no kernel takes."""
        parts = [
            part
            for request in requests
            if request.is_matrix
            for part, format in itertools.zip_longest(request.parts, self.formats(request) or ())
            if not part.encoding.dtype and (format is None or format.element.is_dense)
        ]
        if not parts:
            return None
        codes = sorted({part.encoding.code for part in parts if not part.encoding.format})
        cause = f"no kernel takes {' or '.join(codes)}" if codes else "no kernel takes experts of mixed types"
        held = format_bytes(sum(part.size for part in parts) * itemsize(self.dtype))
        stored = format_bytes(sum(part.rows * part.row_bytes for part in parts))
        return (
            f"{cause}, so {stored} of weights are decoded at load, and take {held} of memory in {self.dtype}; "
            'quantize="q4_k" (--quantize q4_k) packs them again'
        )

    def _format(self, part: FileTensor) -> Format | None:
        own, wanted = part.encoding.format, fitting_format(self.quantize, part.width) if self.quantize else None
        # Rounding again loses accuracy, so it must gain memory.
        return own if wanted is None or (own and own.bits <= wanted.bits) else wanted


class Checkpoint(Protocol):
    """A checkpoint's tensors, under the names that transformers gives them."""

    path: Path

    @property
    def tensors(self) -> Mapping[str, FileTensor]: ...

    def find(self, name: str, shape: Shape) -> FileTensor: ...


class Planner(Weights):
    """Checks each tensor's name, shape and dtype, notes the request, and returns None in the array's place."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._unused = set(checkpoint.tensors)
        self.requests: list[WeightRequest] = []
        # The tensors that were found to repeat another.
        self.copies: set[str] = set()

    def has(self, name: str) -> bool:
        return name in self.checkpoint.tensors

    def repeats(self, name: str, original: str) -> bool:
        self._unused.discard(name)
        tensors = self.checkpoint.tensors
        if tensors[name].equals(tensors[original]):
            self.copies.add(name)
        return name in self.copies

    def unused(self, ignored: tuple[str, ...] = ()) -> list[str]:
        """The file's names for the tensors that nothing asked for, less those under an `ignored` prefix."""
        names = (name for name in self._unused if not name.startswith(ignored) and not name.endswith(_BUFFERS))
        return sorted({self.checkpoint.tensors[name].name for name in names})

    def joined(self, parts: Iterable[Part], shape: Shape, gated: bool = False) -> Tensor:
        return self._place(self._request(list(parts), shape, gated))

    def reordered(self, parts: Iterable[Part], shape: Shape, gated: bool) -> tuple[Tensor, Tensor | None]:
        request = self._request(list(parts), shape, gated)
        found = [part.reordered for part in request.parts if part.reordered]
        # Layers that take the same input are given the same order, as it follows from that input.
        if len(found) < len(request.parts) or not all(np.array_equal(each.order, found[0].order) for each in found):
            return self._place(request), None
        return self._place(request._replace(parts=[each.tensor for each in found])), self.constant(found[0].order)

    def computed(
        self, name: str, shape: Shape, compute: Callable[[np.ndarray], np.ndarray] = np.asarray, dtype: str = "float32"
    ) -> Tensor:
        self.requests.append(WeightRequest([self._find((name, shape))], shape, False, False, dtype))
        return None

    def ignore(self, *prefixes: str) -> None:
        self._unused = {name for name in self._unused if not name.startswith(prefixes)}

    def constant(self, values: np.ndarray) -> Tensor:
        return None

    def _request(self, parts: list[Part], shape: Shape, gated: bool) -> WeightRequest:
        is_matrix = len(shape) > 1 and not any(part[0].endswith(_NEVER_PACKED) for part in parts)
        found = list(map(self._find, parts))
        return WeightRequest(found, shape, is_matrix, gated)

    def _find(self, part: Part) -> FileTensor:
        found = self.checkpoint.find(part[0], part[1])
        self._unused.discard(part[0])
        return found.cut(part[2]) if len(part) == 3 else found

    def _place(self, request: WeightRequest) -> Tensor:
        self.requests.append(request)
        return None
