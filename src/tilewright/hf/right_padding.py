"""Finds the calls that use an output at right padding.

The kernels leave that padding to the causal mask, so a query in it also sees the padding before it. Stock's does not.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from tilewright.hf.stock import is_recording

_IS_READ = ContextVar("tilewright_reads_right_padding", default=False)


def is_read_by(inputs: dict[str, Any]) -> bool:
    """Whether a language model's labels score an output at right padding, or `generate` goes on from one."""
    mask = inputs.get("attention_mask")
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2 or is_recording():
        return False
    labels, shifted, kept = inputs.get("labels"), inputs.get("shift_labels"), inputs.get("logits_to_keep")
    if labels is None and not (isinstance(kept, int) and kept == 1):
        return False
    padded = (mask == 0) & ((mask != 0).cumsum(-1) > 0)
    if labels is None:
        return bool(padded[:, -1:].any())
    if shifted is None:
        padded, shifted = padded[:, :-1], labels[..., 1:]
    if not shifted.numel():
        return False
    scored = shifted.to(mask.device).reshape(len(mask), -1) != inputs.get("ignore_index", -100)
    return bool((padded[:, -scored.shape[1] :] & scored).any())


@contextmanager
def being_read() -> Iterator[None]:
    token = _IS_READ.set(True)
    try:
        yield
    finally:
        _IS_READ.reset(token)


def is_being_read() -> bool:
    return _IS_READ.get()
