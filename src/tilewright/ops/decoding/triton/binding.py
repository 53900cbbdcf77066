"""Binds the decoding kernels to torch."""

import torch

from tilewright.ops.decoding.triton import adjust as adjusting
from tilewright.ops.decoding.triton import logprobs as scoring
from tilewright.ops.decoding.triton import tokens
from tilewright.runtime.triton.binding import bind


def _fake_like(x: torch.Tensor, *_: object) -> torch.Tensor:
    return x.new_empty(x.shape)


def _fake_logprobs(logits: torch.Tensor, ids: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    shape = logits.shape[0], 1 + count
    return logits.new_empty(shape), ids.new_empty(shape)


resolve = bind("input_tokens", tokens.resolve, fake=_fake_like)
adjust = bind("adjust_logits", adjusting.adjust, fake=_fake_like)
commit = bind("commit_tokens", tokens.commit, fake=lambda *_: None, mutates=("dst", "state"))
logprobs = bind("top_logprobs", scoring.logprobs, fake=_fake_logprobs)
