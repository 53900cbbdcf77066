"""The processes that torchrun starts. Alone, a process is rank 0 of 1."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as distributed

from tilewright.errors import UnsupportedError
from tilewright.runtime.device import Device
from tilewright.runtime.registry import get_device
from tilewright.runtime.torch import torch_device


class Ranks(NamedTuple):
    own: int = 0
    total: int = 1

    def add_up(self, x: torch.Tensor) -> None:
        if self.total > 1:
            distributed.all_reduce(x)

    def copy_first(self, x: torch.Tensor) -> None:
        if self.total > 1:
            distributed.broadcast(x, 0)

    def first(self, value: Any) -> Any:
        """Rank 0's value."""
        values = [value]
        if self.total > 1:
            distributed.broadcast_object_list(values, 0)
        return values[0]


def training_device(name: str | None) -> Device:
    """With no name, CUDA if there is any. Under torchrun, a bare "cuda" is the GPU of the local rank."""
    name = name or os.environ.get("TILEWRIGHT_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cpu":
        return torch_device(torch.device("cpu"))
    if name.startswith(("webgpu", "vulkan")):
        raise UnsupportedError(f"finetune needs torch's autograd, so it runs on 'cuda' or 'cpu', and not on {name!r}")
    return get_device(f"cuda:{os.environ['LOCAL_RANK']}" if name == "cuda" and "LOCAL_RANK" in os.environ else name)


@contextmanager
def joined(device: Device) -> Iterator[Ranks]:
    if device.info.is_gpu:
        torch.cuda.set_device(device.info.name)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks()
        return
    distributed.init_process_group("nccl" if device.info.is_gpu else "gloo")
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
