"""Binds attention's Triton kernels to torch. They have no backward pass, so asking for one raises."""

import torch

from tilewright.ops.attention import triton_forward, triton_merge
from tilewright.runtime.triton.binding import bind


def _fake_attend(q: torch.Tensor, *_: object) -> tuple[torch.Tensor, torch.Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=torch.float32)


def _fake_merge(accs: torch.Tensor, *_: object) -> tuple[torch.Tensor, torch.Tensor]:
    return accs.new_empty(accs.shape[1:]), accs.new_empty(accs.shape[1:-1], dtype=torch.float32)


attend = bind("attention", triton_forward.forward, fake=_fake_attend)
merge = bind("merge_attention", triton_merge.merge, fake=_fake_merge)
