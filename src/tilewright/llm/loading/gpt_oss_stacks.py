"""Presents the experts in gpt-oss's safetensors as every other family's are stacked.

In the file gate and up alternate. A dense stack is transposed, and one in MXFP4 is not.
"""

from functools import partial

import numpy as np

from tilewright.errors import FileFormatError
from tilewright.llm.loading.file_tensor import FileTensor
from tilewright.spec import ceil_div

_STACKS = (".experts.gate_up_proj", ".experts.down_proj")


def restack(tensors: dict[str, FileTensor]) -> None:
    """A tensor of the wrong form is left as it is, for the plan to refuse."""
    for name, stored in list(tensors.items()):
        if name.endswith(".experts.gate_up_proj_bias") and stored.encoding.dtype and stored.width % 2 == 0:
            tensors[name] = stored._replace(gather=partial(_gates_first, stored))
        if not name.endswith(_STACKS) or len(stored.shape) != 3:
            continue
        stack = stored
        if not stored.gather:
            count, inputs, outputs = stored.shape
            stack = stored._replace(shape=(count, outputs, inputs), gather=partial(_transposed, stored))
        elif not stored.name.endswith("_blocks"):
            # Writers differ in whether they transpose it, and the shape may not tell.
            raise FileFormatError(
                stored.path, f"{name} is quantised, but not in OpenAI's MXFP4, so it is not supported"
            )
        tensors[name] = stack._replace(interleaved=stack.shape[1] if name.endswith(_STACKS[0]) else 0)


def _gates_first(bias: FileTensor, piece: range) -> np.ndarray:
    pairs = bias.values(piece).reshape(len(piece), -1, 2)
    return np.ascontiguousarray(pairs.swapaxes(1, 2)).reshape(len(piece), -1).view(np.uint8)


def _transposed(stack: FileTensor, piece: range) -> np.ndarray:
    _, inputs, outputs = stack.shape
    first, end = piece.start // outputs, ceil_div(piece.stop, outputs)
    matrices = stack.values(range(first * inputs, end * inputs)).reshape(-1, inputs, outputs)
    rows = matrices.swapaxes(1, 2).reshape(-1, inputs)[piece.start - first * outputs :][: len(piece)]
    return np.ascontiguousarray(rows).view(np.uint8)
