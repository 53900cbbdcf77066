"""Presents the experts in gpt-oss's safetensors as every other family's are stacked.

In the file gate and up alternate. A dense stack is transposed, and one in MXFP4 is two tensors, of codes and of scales.
"""

from functools import partial

import numpy as np

from tilewright.errors import FileFormatError
from tilewright.llm.loading.file_tensor import ENCODINGS, FileTensor
from tilewright.spec import ceil_div

_STACKS = (".experts.gate_up_proj", ".experts.down_proj")
_MXFP4 = ENCODINGS["MXFP4"]
# 2^22, the most that the kernels decode.
_LARGEST_SCALE = 127 + 22


def restack(tensors: dict[str, FileTensor]) -> None:
    """A tensor of the wrong form is left as it is, for the plan to refuse."""
    for name, stored in list(tensors.items()):
        stem = name.removesuffix("_blocks")
        if name.endswith(".experts.gate_up_proj_bias") and stored.encoding.dtype and stored.width % 2 == 0:
            tensors[name] = stored._replace(gather=partial(_gates_first, stored))
        if not stem.endswith(_STACKS):
            continue
        if stem != name and stem not in tensors:
            stack = _packed(tensors.pop(name), tensors.pop(f"{stem}_scales", None))
        elif stem == name and len(stored.shape) == 3:
            count, inputs, outputs = stored.shape
            stack = stored._replace(shape=(count, outputs, inputs), gather=partial(_transposed, stored))
        else:
            continue
        tensors[stem] = stack._replace(interleaved=stack.shape[1] if stem.endswith(_STACKS[0]) else 0)


def _gates_first(bias: FileTensor, piece: range) -> np.ndarray:
    pairs = bias.values(piece).reshape(len(piece), -1, 2)
    return np.ascontiguousarray(pairs.swapaxes(1, 2)).reshape(len(piece), -1).view(np.uint8)


def _transposed(stack: FileTensor, piece: range) -> np.ndarray:
    _, inputs, outputs = stack.shape
    first, end = piece.start // outputs, ceil_div(piece.stop, outputs)
    matrices = stack.values(range(first * inputs, end * inputs)).reshape(-1, inputs, outputs)
    rows = matrices.swapaxes(1, 2).reshape(-1, inputs)[piece.start - first * outputs :][: len(piece)]
    return np.ascontiguousarray(rows).view(np.uint8)


def _packed(codes: FileTensor, scales: FileTensor | None) -> FileTensor:
    if scales is None:
        raise FileFormatError(codes.path, f"the tensor {codes.name.removesuffix('blocks')}scales is missing")
    is_bytes = codes.encoding.code == scales.encoding.code == "U8"
    if not is_bytes or len(scales.shape) != 3 or codes.shape != (*scales.shape, 16):
        found = " and ".join(f"{each.encoding.code} {each.shape}" for each in (codes, scales))
        raise FileFormatError(codes.path, f"{codes.name} and its scales are {found}, which is not MXFP4")
    count, rows, blocks = scales.shape
    gather = partial(_as_blocks, codes._replace(shape=(count, rows, 16 * blocks)), scales)
    return codes._replace(encoding=_MXFP4, shape=(count, rows, _MXFP4.block * blocks), gather=gather)


def _as_blocks(codes: FileTensor, scales: FileTensor, piece: range) -> np.ndarray:
    """GGUF's blocks: a scale, then codes j and j + 16 in each byte. Here a byte holds codes 2j and 2j + 1."""
    halves = codes.read(piece).view(np.uint64).reshape(-1, 2)
    first, second, low = halves[:, 0], halves[:, 1], np.uint64(0x0F0F0F0F0F0F0F0F)
    blocks = np.empty((len(halves), _MXFP4.block_bytes), np.uint8)
    blocks[:, 0] = scales.read(piece).ravel()
    if blocks[:, 0].max(initial=0) > _LARGEST_SCALE:
        raise FileFormatError(scales.path, f"{scales.name} holds a scale that is NaN, or too large")
    blocks[:, 1::2] = (first & low | (second & low) << np.uint64(4)).view(np.uint8).reshape(-1, 8)
    blocks[:, 2::2] = (first >> np.uint64(4) & low | second & ~low).view(np.uint8).reshape(-1, 8)
    return blocks.reshape(len(piece), -1)
