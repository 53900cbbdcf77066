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
from tilewright.hf.stock import is_recording, lacks_sdpa

_HOLES = "tilewright: in a compiled graph, padding must be at the ends of each row of attention_mask"
_NOT_CAUSAL = "tilewright: in a compiled graph, a mask over packed sequences must be causal"
_PACKED_WITH_CACHE = "tilewright: in a compiled graph, packed sequences need use_cache=False"
PACKED_WITH_PADDING = "tilewright: cu_seq_lens_q needs a batch with no padding, and no keys from a KV cache"
_TENSORS = ("kv_start", "kv_len", "q_start", "padding", "offsets")


class Unpadded:
    """Passed as `attention_mask`, it says that there is neither padding nor packing, so nothing need look for them."""

    ndim = 0

    def __init__(self, shape: torch.Size) -> None:
        self.shape = shape


class Mask:
    """A causal mask, as the arguments of `tw.attention`, or with `offsets` as those of `tw.attention_packed`."""

    # `generate` makes a static cache's mask ahead, and this keeps the model from taking it for padding.
    ndim = 4

    def __init__(self, window: int | None, kv_len: torch.Tensor | None = None) -> None:
        self.window, self.kv_len = window, kv_len
        self.kv_start: torch.Tensor | None = None
        self.q_start: torch.Tensor | None = None
        # (batch, keys), true at real tokens. None if there is no padding.
        self.padding: torch.Tensor | None = None
        self.offsets: torch.Tensor | None = None
        self.may_hide_packing = False
        self.may_be_skipped = False
        # The batch, queries and keys that it was made for, and their device.
        self.sizes: tuple[int, int, int, torch.device]

    def __getitem__(self, index: tuple[slice, ...]) -> "Mask | torch.Tensor":
        """Gemma 4 keeps only the last queries, for the layers that write no keys."""
        batch, q_length, kv_length, device = self.sizes
        kept = range(q_length)[index[2]]
        if len(kept) == q_length and index == (slice(None), slice(None), index[2], slice(None)):
            return self
        if self.offsets is not None or index != (slice(None), slice(None), slice(-len(kept), None), slice(None)):
            return self.dense(*self.sizes)[index]
        mask = copy.copy(self)
        mask.sizes, mask.may_be_skipped, mask.may_hide_packing = (batch, len(kept), kv_length, device), False, False
        mask.q_start = None if self.q_start is None else self.q_start + kept.start
        return mask

    def on(self, device: torch.device) -> "Mask":
        """With a device map, a layer may be on another device than the mask."""
        strays = [name for name in _TENSORS if (x := getattr(self, name)) is not None and x.device != device]
        if not strays:
            return self
        moved = copy.copy(self)
        vars(moved).update({name: getattr(self, name).to(device) for name in strays})
        return moved

    def pack_at_restarts(self, position_ids: torch.Tensor, batch: int) -> None:
        """transformers does not look for packing once there is a KV cache, and by default it makes one."""
        restarts = restarts_of(position_ids, batch)
        if is_recording():
            torch._assert_async(~restarts.any(), _PACKED_WITH_CACHE)
        else:
            self.offsets = offsets_of(restarts)
            self.may_hide_packing = False

    def packed_at(self, offsets: torch.Tensor, batch: int, q_length: int, kv_length: int) -> "Mask":
        """For flash-attn's `cu_seq_lens_q`, which transformers passes beside the mask."""
        is_whole = self.padding is None or _holds(self.padding.all(), PACKED_WITH_PADDING)
        if not is_whole or q_length != kv_length or (self.padding is None and self.kv_len is not None):
            raise UnsupportedError(PACKED_WITH_PADDING)
        mask = Mask(self.window)
        mask.offsets = covering(offsets, batch * q_length)
        return mask

    def is_skipped_by_sdpa(self, kv_length: int) -> bool:
        return self.may_be_skipped and self.offsets is None and (self.window is None or kv_length < self.window)

    def dense(self, batch: int, q_length: int, kv_length: int, device: torch.device) -> torch.Tensor:
        """As stock attention takes it: (batch or 1, 1, q_length, kv_length), true where a query sees a key."""
        first = (kv_length if self.kv_len is None else self.kv_len[:, None, None]) - q_length
        if self.q_start is not None:
            first = self.q_start[:, None, None]
        queries = first + torch.arange(q_length, device=device)[None, :, None]
        distance = queries - torch.arange(kv_length, device=device)
        seen = distance >= 0 if self.window is None else (distance >= 0) & (distance < self.window)
        if self.padding is not None:
            seen = seen & self.padding[:, None, :]
        if self.offsets is not None:
            tokens = torch.arange(batch * q_length, device=device).view(batch, q_length)
            sequences = torch.searchsorted(self.offsets.long(), tokens, right=True)
            seen = seen & (sequences[:, :, None] == sequences[:, None, :])
        return seen[:, None]


def restarts_of(position_ids: torch.Tensor, batch: int) -> torch.Tensor:
    return (position_ids[:, 1:] == position_ids.amin(-1, keepdim=True)).expand(batch, -1)


def offsets_of(starts: torch.Tensor) -> torch.Tensor | None:
    """`starts` is (batch, length - 1): whether each token after a row's first begins a sequence. None if none does."""
    if not (is_recording() or starts.any()):
        return None
    starts = functional.pad(starts, (1, 0), value=True)
    offsets = functional.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
    torch._check(offsets.shape[0] >= 2)
    return offsets


def covering(offsets: torch.Tensor, tokens: int) -> torch.Tensor:
    """Tokens outside the offsets, as a collator's filler is, make a sequence of their own."""
    return functional.pad(functional.pad(offsets, (1, 0)), (0, 1), value=tokens)


def describe_mask(**request: Any) -> Mask | torch.Tensor | None:
    """The mask interface's function."""
    mask = _describe(request)
    if isinstance(mask, Mask):
        mask.sizes = request["batch_size"], request["q_length"], request["kv_length"], request.get("device", "cpu")
    return mask


def _describe(request: dict[str, Any]) -> Mask | torch.Tensor | None:
    if isinstance(request.get("attention_mask"), Mask):
        return request["attention_mask"]
    if isinstance(request.get("attention_mask"), Unpadded):
        request |= {"attention_mask": None, "may_be_packed": False}
    config, window = request.get("config"), request.get("local_size")
    # A model without SDPA may add the tensor to its scores itself, so it must not be one of booleans.
    is_additive = lacks_sdpa(type(config).__module__.replace(".configuration_", ".modeling_"))
    stock_mask = masking_utils.eager_mask if is_additive else masking_utils.sdpa_mask
    if "allow_is_bidirectional_skip" in request:
        return stock_mask(**request)
    model_window = getattr(config, "sliding_window", None)
    has_overlay = request.get("use_vmap") or request["mask_function"].__name__ not in (
        "causal_mask_function",
        "and_mask",
    )
    has_chunks = window is not None and (window != model_window or getattr(config, "attention_chunk_size", None))
    if not (has_overlay or has_chunks) and (mask := _as_causal(window, **request)) is not None:
        is_plain = mask.kv_len is None and request["q_length"] in (1, request["kv_length"])
        mask.may_be_skipped = is_plain and request.get("allow_is_causal_skip", True)
        return mask

    unskipped = request | {"allow_is_causal_skip": False}
    dense = masking_utils.sdpa_mask(**unskipped)
    # An overlay may change nothing, as that of Gemma 3's images does in a batch of text.
    sizes = request["batch_size"], request["q_length"], request["kv_length"]
    for window in (None, model_window) if has_overlay and not is_recording() else ():
        mask = _as_causal(window, **request | {"mask_function": masking_utils.causal_mask_function})
        if mask is not None and mask.may_hide_packing:
            # A token that does not see the one before it begins a sequence.
            mask.offsets = offsets_of(~dense[:, 0].diagonal(-1, 1, 2).expand(sizes[0], -1))
            mask.may_hide_packing = mask.offsets is None
        if mask is not None and bool((mask.dense(*sizes, dense.device) == dense).all()):
            return mask
    return stock_mask(**unskipped) if is_additive else dense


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
    # One past the last query's own key. A static KV cache keeps its length on the device, and has unfilled slots.
    end = q_offset + q_length - kv_offset
    if attention_mask is not None:
        padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        padding = padding[:, kv_offset : kv_offset + kv_length].bool()
        is_filled = torch.arange(kv_length, device=padding.device) < end
        if is_recording() or bool((is_filled & ~padding).any()):
            return _padded(window, padding & is_filled, end - q_length)
        may_be_packed = False

    kv_len = None
    if isinstance(end, torch.Tensor) or end != kv_length:
        kv_len = torch.zeros(batch_size, dtype=torch.int32, device=device) + end
    mask = Mask(window, kv_len)
    if not may_be_packed or kv_len is not None or q_length != kv_length or q_length < 2:
        return mask
    if allow_is_causal_skip or mask_function is masking_utils.causal_mask_function:
        mask.may_hide_packing = True
        return mask
    # Packing is inside the function. Asking it about each pair of neighbours finds the boundaries.
    rows, later = torch.arange(batch_size, device=device)[:, None], torch.arange(1, q_length, device=device)[None, :]
    if not _holds(~mask_function(rows, 0, later - 1, later).any(), _NOT_CAUSAL):
        return None
    mask.offsets = offsets_of(~mask_function(rows, 0, later, later - 1).expand(batch_size, -1))
    return mask


def _padded(window: int | None, padding: torch.Tensor, q_start: int | torch.Tensor) -> Mask | None:
    """None if a row has padding between real tokens, which no range of keys describes."""
    keys = torch.arange(padding.shape[1], device=padding.device)
    kv_start = (padding.cumsum(-1) == 0).sum(-1, dtype=torch.int32)
    kv_len = kv_start + padding.sum(-1, dtype=torch.int32)
    if not _holds(~(padding & (keys >= kv_len[:, None])).any(), _HOLES):
        return None
    mask = Mask(window, kv_len)
    mask.padding, mask.kv_start, mask.q_start = padding, kv_start, torch.zeros_like(kv_len) + q_start
    return mask


def _holds(condition: torch.Tensor, refusal: str) -> bool:
    """A graph cannot branch on a value, so there the condition is asserted on the device."""
    if is_recording():
        torch._assert_async(condition, refusal)
        return True
    return bool(condition)
