"""Turns the mask that transformers asks for into the few numbers that the attention kernels take.

transformers gives a function of (batch, head, query, key), and the padding beside it. A causal mask, with a window,
with padding at the ends of each row or with packed sequences, becomes a `Mask`. Any other becomes the stock tensor.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from transformers import masking_utils

from tilewright.errors import UnsupportedError
from tilewright.hf import right_padding
from tilewright.hf.stock import is_recording

_HOLES = "tilewright: in a compiled graph, padding must be at the ends of each row of attention_mask"
_NOT_CAUSAL = "tilewright: in a compiled graph, a mask over packed sequences must be causal"
_PACKED_WITH_CACHE = "tilewright: in a compiled graph, packed sequences need use_cache=False"
_PACKED_WITH_PADDING = "tilewright: cu_seq_lens_q needs a batch with no padding, and no keys from a cache"
_TENSORS = ("kv_start", "kv_len", "padding", "offsets")


class Unpadded:
    """Passed as `attention_mask`, it says that there is neither padding nor packing, so nothing need look for them."""

    ndim = 0

    def __init__(self, shape: torch.Size) -> None:
        self.shape = shape


class Mask:
    """Causal attention over the keys `kv_start <= j < kv_len`, or within each sequence between `offsets`."""

    # `generate` makes a static cache's mask ahead, and this keeps the model from taking it for padding.
    ndim = 4

    def __init__(self, window: int | None, kv_len: torch.Tensor | None, padding: torch.Tensor | None) -> None:
        self.window, self.kv_len, self.padding = window, kv_len, padding
        self.kv_start = None if padding is None else (padding.cumsum(-1) == 0).sum(-1, dtype=torch.int32)
        self.offsets: torch.Tensor | None = None
        self.may_hide_packing = False
        self.may_be_skipped = False
        self.has_right_padding = self.must_hide_right_padding = False

    def on(self, device: torch.device) -> "Mask":
        """With a device map, a layer may be on another device than the mask."""
        strays = [name for name in _TENSORS if (x := getattr(self, name)) is not None and x.device != device]
        if not strays:
            return self
        moved = copy.copy(self)
        vars(moved).update({name: getattr(self, name).to(device) for name in strays})
        return moved

    def pack(self, starts: torch.Tensor) -> None:
        """`starts` is (batch, length - 1): whether each token after a row's first begins a sequence."""
        if is_recording() or starts.any():
            starts = functional.pad(starts, (1, 0), value=True)
            self.offsets = functional.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
            torch._check(self.offsets.shape[0] >= 2)

    def pack_at_restarts(self, position_ids: torch.Tensor, batch: int) -> None:
        """transformers does not look for packing once there is a cache, and by default it makes one."""
        restarts = (position_ids[:, 1:] == position_ids.amin(-1, keepdim=True)).expand(batch, -1)
        if is_recording():
            torch._assert_async(~restarts.any(), _PACKED_WITH_CACHE)
        else:
            self.pack(restarts)
            self.may_hide_packing = False

    def packed_at(self, offsets: torch.Tensor, q_length: int, kv_length: int) -> "Mask":
        """For flash-attn's `cu_seq_lens_q`, which transformers passes beside the mask."""
        is_whole = self.padding is None or _holds(self.padding.all(), _PACKED_WITH_PADDING)
        if not is_whole or self.kv_len is not None or q_length != kv_length:
            raise UnsupportedError(_PACKED_WITH_PADDING)
        mask = Mask(self.window, None, None)
        mask.offsets = offsets
        return mask

    def is_skipped_by_sdpa(self, kv_length: int) -> bool:
        return self.may_be_skipped and self.offsets is None and (self.window is None or kv_length < self.window)

    def dense(self, batch: int, q_length: int, kv_length: int, device: torch.device) -> torch.Tensor:
        """As stock attention takes it: (batch or 1, 1, q_length, kv_length), true where a query sees a key."""
        end = kv_length if self.kv_len is None else self.kv_len[:, None, None]
        queries = torch.arange(-q_length, 0, device=device)[None, :, None] + end
        distance = queries - torch.arange(kv_length, device=device)
        seen = distance >= 0 if self.window is None else (distance >= 0) & (distance < self.window)
        if self.padding is not None:
            seen = seen & self.padding[:, None, :]
        if self.offsets is not None:
            tokens = torch.arange(batch * q_length, device=device).view(batch, q_length)
            sequences = torch.searchsorted(self.offsets.long(), tokens, right=True)
            seen = seen & (sequences[:, :, None] == sequences[:, None, :])
        return seen[:, None]


def describe_mask(**request: Any) -> Mask | torch.Tensor | None:
    """The mask interface's function."""
    if isinstance(request.get("attention_mask"), Mask):
        return request["attention_mask"]
    if isinstance(request.get("attention_mask"), Unpadded):
        request |= {"attention_mask": None, "may_be_packed": False}
    if "allow_is_bidirectional_skip" in request:
        return masking_utils.sdpa_mask(**request)
    config, window = request.get("config"), request.get("local_size")
    model_window = getattr(config, "sliding_window", None)
    has_overlay = request.get("use_vmap") or request["mask_function"].__name__ not in (
        "causal_mask_function",
        "and_mask",
    )
    has_chunks = window is not None and (window != model_window or getattr(config, "attention_chunk_size", None))
    if not (has_overlay or has_chunks) and (mask := _as_causal(window, **request)) is not None:
        mask.may_be_skipped = request.get("allow_is_causal_skip", True) and mask.padding is None and mask.kv_len is None
        return mask

    dense = masking_utils.sdpa_mask(**request | {"allow_is_causal_skip": False})
    # An overlay may change nothing, as that of Gemma 3's images does in a batch of text.
    sizes = request["batch_size"], request["q_length"], request["kv_length"]
    for window in (None, model_window) if has_overlay and not is_recording() else ():
        mask = _as_causal(window, **request | {"mask_function": masking_utils.causal_mask_function})
        if mask is not None and bool((mask.dense(*sizes, dense.device) == dense).all()):
            return mask
    return dense


def hide_right_padding(masks: object) -> None:
    """For the masks that `generate` makes before it calls the model: one, or one for each type of layer."""
    for mask in masks.values() if isinstance(masks, dict) else (masks,):
        if isinstance(mask, Mask) and mask.has_right_padding:
            mask.must_hide_right_padding = True


def _as_causal(
    window: int | None,
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., torch.Tensor],
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    attention_mask: torch.Tensor | None = None,
    allow_is_causal_skip: bool = True,
    may_be_packed: bool = True,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Mask | None:
    # One past the last query's own key. A static cache counts on the device, and is longer than it is full.
    end = q_offset + q_length - kv_offset
    kv_len = None
    if isinstance(end, torch.Tensor) or end != kv_length:
        kv_len = torch.zeros(batch_size, dtype=torch.int32, device=device) + end
    if attention_mask is not None:
        padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        return _padded(window, kv_len, padding[:, kv_offset : kv_offset + kv_length].bool(), end, q_length)

    mask = Mask(window, kv_len, None)
    if not may_be_packed or kv_len is not None or q_length != kv_length or q_length < 2:
        return mask
    if allow_is_causal_skip or mask_function is masking_utils.causal_mask_function:
        mask.may_hide_packing = True
        return mask
    # Packing is inside the function. Asking it about each pair of neighbours finds the seams.
    rows, later = torch.arange(batch_size, device=device)[:, None], torch.arange(1, q_length, device=device)[None, :]
    if not _holds(~mask_function(rows, 0, later - 1, later).any(), _NOT_CAUSAL):
        return None
    mask.pack(~mask_function(rows, 0, later, later - 1).expand(batch_size, -1))
    return mask


def _padded(
    window: int | None, kv_len: torch.Tensor | None, padding: torch.Tensor, end: int | torch.Tensor, q_length: int
) -> Mask | None:
    keys = torch.arange(padding.shape[1], device=padding.device)
    if not is_recording() and bool((padding | (keys >= end)).all()):
        return Mask(window, kv_len, None)
    # No real query reaches the padding on its right, so that needs no mask. Any other after a row's first token does.
    gaps = ~padding & (padding.cumsum(-1) > 0) & (keys < end)
    holes = (gaps & (keys < end - q_length)) | (padding & (gaps.cumsum(-1) > 0) & (keys < end))
    if not _holds(~holes.any(), _HOLES):
        return None
    mask = Mask(window, kv_len, padding)
    if not is_recording() and gaps.any():
        mask.has_right_padding, mask.must_hide_right_padding = True, right_padding.is_being_read()
    return mask


def _holds(condition: torch.Tensor, refusal: str) -> bool:
    """A graph cannot branch on a value, so there the condition is asserted on the device."""
    if is_recording():
        torch._assert_async(condition, refusal)
        return True
    return bool(condition)
