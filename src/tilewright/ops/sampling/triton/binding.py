"""Binds the sampling kernels to torch."""

from typing import Any

import torch

from tilewright.ops.sampling.triton import sample
from tilewright.runtime.triton.binding import bind


def _fake_tokens(logits: torch.Tensor, *_: Any) -> torch.Tensor:
    return logits.new_empty(logits.shape[:-1], dtype=torch.int32)


_greedy = bind("sample_greedy", sample.greedy, fake=_fake_tokens)
_draw = bind("sample", sample.draw, fake=_fake_tokens, mutates=("state",))
_draw_rows = bind("sample_rows", sample.draw_rows, fake=_fake_tokens, mutates=("state",))


def greedy(logits: torch.Tensor) -> torch.Tensor:
    return _greedy(_untracked(logits))


def draw(logits: torch.Tensor, state: torch.Tensor, *options: float) -> torch.Tensor:
    return _draw(_untracked(logits), state, *options)


def draw_rows(logits: torch.Tensor, state: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
    return _draw_rows(_untracked(logits), state, settings)


def _untracked(logits: torch.Tensor) -> torch.Tensor:
    """Tokens are integers, so a model's logits may come with their graph attached."""
    return logits.detach() if logits.requires_grad else logits
