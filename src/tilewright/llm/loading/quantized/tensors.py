"""Finds the tensors that make each quantised matrix, and puts one under the name of the dense weight in their place."""

import functools
import re
import threading
from collections.abc import Callable, Collection

import numpy as np

from tilewright.errors import FileFormatError
from tilewright.llm.loading.file_tensor import FileTensor
from tilewright.llm.loading.quantized import nibbles
from tilewright.llm.loading.quantized.matrix import Matrix, Reader
from tilewright.llm.loading.quantized.schemes import BY_TENSOR, MXFP4, NVFP4, Quantization
from tilewright.llm.loading.safetensors import DTYPES
from tilewright.spec import Shape, ceil_div

_FLOATS = ("F32", "F16", "BF16")
_EXPONENTS = ("F8_E8M0", "U8")
# For rounding activations and the KV cache. Where activations are rounded here, each token has its own scale.
_UNNEEDED = re.compile(
    r"[._](input|output|activation|[qkv]|kv|prob)_(global_)?(scale(_ub)?|zero_point)$|\.[kv]_proj\.[kv]_bias$"
)


def assemble(tensors: dict[str, FileTensor], quantization: Quantization, ignored: tuple[str, ...]) -> None:
    """A tensor that no matrix takes is left as it is, for the plan to refuse."""
    for name in list(filter(_UNNEEDED.search, tensors)):
        del tensors[name]
    assembler = _Assembler(tensors, quantization)
    for name in list(tensors):
        if name in tensors and not name.startswith(ignored) and (found := assembler.take(tensors[name])):
            tensors[found[0]] = found[1].tensor(quantization.fp8_activations)


def is_blank_bias(name: str, tensors: dict[str, FileTensor]) -> bool:
    """AutoGPTQ gave zeros to each layer that had no bias."""
    weight = tensors.get(f"{name.removesuffix('.bias')}.weight")
    return weight is not None and weight.name.endswith(".qweight") and _is_zero(tensors[name])


class _Assembler:
    def __init__(self, tensors: dict[str, FileTensor], quantization: Quantization) -> None:
        self._tensors, self._layout, self._schemes = tensors, quantization.layout, quantization.schemes
        self._is_act_order = quantization.is_act_order
        # Each piece of a transposed matrix needs some of every row in the file, so the latest few stay in memory.
        self._held = functools.lru_cache(maxsize=6)(_Whole)

    def take(self, codes: FileTensor) -> tuple[str, Matrix] | None:
        """If these are a matrix's codes: its name as a dense weight, and the matrix."""
        name, code = codes.name, codes.encoding.code
        read: Callable[[FileTensor, str], Matrix]
        if self._layout != "rows" and name.endswith(".qweight"):
            weight, read = f"{name.removesuffix('qweight')}weight", self._transposed
        elif self._layout != "rows":
            return None
        elif name.endswith("_blocks"):
            weight, read = name.removesuffix("_blocks"), self._blocks
        elif name.endswith("_packed"):
            weight, read = name.removesuffix("_packed"), self._fp4 if code == "U8" else self._packed_integers
        elif name.endswith((".weight", "_proj")) and code in ("F8_E4M3", "I8", "U8"):
            weight, read = name, self._fp4 if code == "U8" else self._bytes
        else:
            return None
        if weight != name and weight in self._tensors:
            return None
        if len(codes.shape) < 2 or not codes.size:
            raise _misshapen(codes)
        del self._tensors[name]
        return weight, read(codes, weight)

    def _bytes(self, codes: FileTensor, weight: str) -> Matrix:
        """fp8, or integers that each have a byte."""
        if codes.encoding.code == "I8":
            return self._integers(codes, weight, codes.shape, 8, ("int4", "int8"), _unsigned(_rows(codes)))
        scales = self._take(codes, (*_FLOATS, *_EXPONENTS), f"{weight}_scale", f"{weight}_scale_inv")
        block = self._block(codes, codes.shape, ("e4m3",), scales)
        # Early releases of compressed-tensors stored zeros.
        if (unused := self._tensors.get(f"{weight}_zero_point")) and _is_zero(unused):
            del self._tensors[unused.name]
        by_row = _by_row(scales, codes.shape, block)
        return Matrix(codes, codes.shape, "e4m3", block[1], codes.read, by_row, scales.encoding.code)

    def _packed_integers(self, codes: FileTensor, weight: str) -> Matrix:
        stated = self._tensors.pop(f"{weight}_shape", None)
        widths = [bits for bits in (4, 8) if any(each.element == f"int{bits}" for each in self._schemes)]
        if len(widths) > 1 and stated and stated.shape == (len(codes.shape),) and stated.encoding.code in DTYPES:
            widths = [bits for bits in widths if _array(stated)[-1, 0] * bits == 32 * codes.width]
        if codes.encoding.code != "I32" or len(widths) != 1:
            raise _misshapen(codes)
        (bits,) = widths
        shape = (*codes.shape[:-1], codes.width * 32 // bits)
        return self._integers(codes, weight, shape, bits, (f"int{bits}",), codes.read)

    def _integers(
        self, codes: FileTensor, weight: str, shape: Shape, bits: int, elements: Collection[str], read: Reader
    ) -> Matrix:
        """compressed-tensors' integers."""
        scales = self._take(codes, _FLOATS, f"{weight}_scale")
        block, name = self._block(codes, shape, elements, scales), f"{weight}_zero_point"
        matching = (each for each in self._schemes if each.element in elements and _cut(each.block, shape) == block)
        zero_points = None
        if name in self._tensors or {each.is_symmetric for each in matching} == {False}:
            zero_points = _zero_points(self._take(codes, ("I8", "I32"), name), shape, block, bits)
        order = self._column_groups(codes, f"{weight}_g_idx", shape[-1], block[1])
        by_row = _by_row(scales, shape, block)
        return Matrix(
            codes, shape, f"int{bits}", block[1], read, by_row, scales.encoding.code, zero_points, None, order
        )

    def _fp4(self, codes: FileTensor, weight: str) -> Matrix:
        shape = (*codes.shape[:-1], 2 * codes.width)
        scales = self._take(codes, ("F8_E4M3", *_EXPONENTS), f"{weight}_scale")
        scheme = NVFP4 if scales.encoding.code == "F8_E4M3" else MXFP4
        if scheme not in self._schemes or not _fits(scales, _grid(shape, scheme.block)):
            raise _misshapen(codes, scales)
        by_row = _by_row(scales, shape, scheme.block)
        matrix = Matrix(codes, shape, "e2m1", scheme.block[1], codes.read, by_row, scales.encoding.code)
        if scheme == MXFP4:
            return matrix
        # compressed-tensors divides by its own, and ModelOpt multiplies.
        divides = codes.name != weight
        outer = self._take(codes, _FLOATS, f"{weight}_global_scale" if divides else f"{weight}_scale_2")
        if outer.size != 1 and not _fits(outer, shape[:-2]):
            raise _misshapen(codes, outer)
        read = _by_row(outer, shape, _cut(BY_TENSOR, shape))

        def global_scales(piece: range) -> np.ndarray:
            values = read(piece).astype(np.float32)
            with np.errstate(divide="ignore", over="ignore"):
                return 1 / values if divides else values

        return matrix._replace(global_scales=global_scales)

    def _blocks(self, codes: FileTensor, weight: str) -> Matrix:
        """gpt-oss's MXFP4, in which the last axis is a block."""
        scales = self._take(codes, _EXPONENTS, f"{weight}_scales")
        is_sound = codes.encoding.code == "U8" and len(scales.shape) > 1 and codes.shape == (*scales.shape, 16)
        if MXFP4 not in self._schemes or not is_sound:
            raise _misshapen(codes, scales)
        *outer, blocks = scales.shape
        read = codes._replace(shape=(*outer, 16 * blocks)).read
        return Matrix(codes, (*outer, 32 * blocks), "e2m1", 32, read, _rows(scales), scales.encoding.code)

    def _transposed(self, codes: FileTensor, weight: str) -> Matrix:
        """A word of GPTQ's codes holds several inputs. One of AWQ's, or of zero points, holds several outputs."""
        stem, is_awq, held = weight.removesuffix("weight"), self._layout == "awq", self._held
        scales, zeros = self._take(codes, _FLOATS, f"{stem}scales"), self._take(codes, ("I32",), f"{stem}qzeros")
        if codes.encoding.code != "I32" or any(
            len(each.shape) != 2 or not each.size for each in (codes, scales, zeros)
        ):
            raise _misshapen(codes, scales, zeros)
        (groups, outputs), bits = scales.shape, 4 if is_awq else 32 * zeros.width // scales.width
        is_sound = bits in (4, 8) and (zeros.rows, zeros.width * 32) == (groups, outputs * bits)
        if not is_sound or codes.width != (zeros.width if is_awq else outputs) or (is_awq and codes.rows % 8):
            raise _misshapen(codes, scales, zeros)
        shape = outputs, codes.rows if is_awq else codes.rows * 32 // bits
        block = self._block(codes, shape, (f"int{bits}",), scales, (outputs, groups))
        # As GPTQModel does it, a zero point of 0 has borrowed from its neighbour.
        ones = np.uint32(0xFFFFFFFF // (2**bits - 1) * (self._layout == "gptq"))

        def read_codes(piece: range) -> np.ndarray:
            words = held(codes).get().view(np.uint32)
            if is_awq:
                rows = nibbles.from_awq(words[:, piece.start // 8 : ceil_div(piece.stop, 8)])
                return rows[piece.start % 8 :][: len(piece)]
            # Gathered first, so that the transposition stays in the CPU's cache.
            return words[:, piece.start : piece.stop].copy().T.copy().view(np.uint8)

        def read_scales(piece: range) -> np.ndarray:
            return held(scales).get()[:, piece.start : piece.stop].T.copy()

        def read_zero_points(piece: range) -> np.ndarray:
            word, place = np.divmod(np.arange(piece.start, piece.stop), 32 // bits)
            words = held(zeros).get().view(np.uint32).T[word] + ones
            return _field(words, nibbles.AWQ_NIBBLES[place] if is_awq else place, bits)

        order = self._column_groups(codes, f"{stem}g_idx", shape[1], block[1])
        readers = read_codes, read_scales, scales.encoding.code, read_zero_points
        return Matrix(codes, shape, f"int{bits}", block[1], *readers, column_groups=order)

    def _take(self, codes: FileTensor, dtypes: Collection[str], *names: str) -> FileTensor:
        name = next(filter(self._tensors.__contains__, names), None)
        if name is None:
            raise FileFormatError(codes.path, f"the tensor {' or '.join(names)} is missing")
        if (found := self._tensors.pop(name)).encoding.code not in dtypes:
            raise _misshapen(codes, found)
        return found

    def _block(
        self, codes: FileTensor, shape: Shape, elements: Collection[str], scales: FileTensor, grid: Shape | None = None
    ) -> tuple[int, int]:
        """That of the one scheme which gives these scales."""
        blocks = {_cut(each.block, shape) for each in self._schemes if each.element in elements}
        is_single = scales.size == 1 and len(scales.shape) < 2
        if blocks and is_single and "e4m3" in elements:
            return _cut(BY_TENSOR, shape)
        if grid is None:
            blocks = {block for block in blocks if _fits(scales, _grid(shape, block))}
        else:
            blocks = {block for block in blocks if grid == _grid(shape, block)}
        if len(blocks) != 1:
            raise _misshapen(codes, scales)
        return blocks.pop()

    def _column_groups(self, codes: FileTensor, name: str, width: int, group: int) -> np.ndarray | None:
        """None if they are in order."""
        if name not in self._tensors and not (self._is_act_order and group < width):
            return None
        if (stored := self._take(codes, ("I32", "I64"), name)).shape != (width,):
            raise _misshapen(stored)
        groups = _array(stored).ravel()
        # compressed-tensors leaves -1 where it has not ordered them.
        if np.array_equal(groups, _in_order(width, group)) or (groups == -1).all():
            return None
        if groups.min() < 0 or groups.max() >= ceil_div(width, group):
            raise FileFormatError(stored.path, f"{name} is damaged: it names a group that has no scale")
        return groups


class _Whole:
    """A tensor that the first thread to need it reads for all."""

    def __init__(self, stored: FileTensor) -> None:
        self._lock, self._read = threading.Lock(), functools.cache(lambda: _array(stored))

    def get(self) -> np.ndarray:
        with self._lock:
            return self._read()


def _rows(stored: FileTensor) -> Reader:
    """Bytes that scale are powers of two."""
    dtype = DTYPES["F8_E8M0" if stored.encoding.code == "U8" else stored.encoding.code]
    return lambda piece: stored.read(piece).view(dtype)


def _array(stored: FileTensor) -> np.ndarray:
    return _rows(stored)(range(stored.rows))


def _is_zero(stored: FileTensor) -> bool:
    return stored.size > 0 and stored.encoding.code in DTYPES and not stored.read(range(stored.rows)).any()


def _unsigned(read: Reader) -> Reader:
    return lambda piece: read(piece).view(np.uint8) ^ 128


def _by_row(factors: FileTensor, shape: Shape, block: tuple[int, int]) -> Reader:
    """Each matrix of a stack starts a new block."""
    *_, down, across = _grid(shape, block)
    read = _rows(factors._replace(shape=(factors.size // across, across)))
    if factors.size == 1:
        return lambda piece: read(range(1)).repeat(len(piece), axis=0)
    if block[0] == 1:
        return read

    def spread(piece: range) -> np.ndarray:
        matrix, row = np.divmod(np.arange(piece.start, piece.stop), shape[-2])
        own = matrix * down + row // block[0]
        return read(range(own[0], own[-1] + 1))[own - own[0]]

    return spread


def _zero_points(stored: FileTensor, shape: Shape, block: tuple[int, int], bits: int) -> Reader:
    """compressed-tensors has them signed, a byte each; or unsigned, with several rows' in a word."""
    is_packed = stored.encoding.code == "I32"
    sharing = (32 // bits, block[1]) if is_packed else block
    if not _fits(stored, _grid(shape, sharing)) or (is_packed and block[0] != 1):
        raise _misshapen(stored)
    read = _by_row(stored, shape, sharing)
    if not is_packed:
        return lambda piece: read(piece).view(np.uint8) + np.uint8(2 ** (bits - 1))
    return lambda piece: _field(read(piece), np.arange(piece.start, piece.stop) % shape[-2] % sharing[0], bits)


def _field(words: np.ndarray, places: np.ndarray, bits: int) -> np.ndarray:
    """From each row of words, the field in that row's place."""
    return (words.view(np.uint32) >> (bits * places[:, None]).astype(np.uint32) & 2**bits - 1).astype(np.uint8)


@functools.lru_cache(maxsize=16)
def _in_order(width: int, group: int) -> np.ndarray:
    return np.arange(width, dtype=np.int32) // group


def _cut(block: tuple[int, int], shape: Shape) -> tuple[int, int]:
    """No larger than the matrix."""
    return min(block[0] or shape[-2], shape[-2]), min(block[1] or shape[-1], shape[-1])


def _grid(shape: Shape, block: tuple[int, int]) -> Shape:
    return (*shape[:-2], ceil_div(shape[-2], block[0]), ceil_div(shape[-1], block[1]))


def _fits(factors: FileTensor, grid: Shape) -> bool:
    """Writers differ in where they put axes of 1."""
    return [size for size in factors.shape if size != 1] == [size for size in grid if size != 1]


def _misshapen(*tensors: FileTensor) -> FileFormatError:
    found = " and ".join(f"{each.name} is {each.encoding.code} {each.shape}" for each in tensors)
    return FileFormatError(tensors[0].path, f"{found}, which does not fit the quantisation that the checkpoint states")
