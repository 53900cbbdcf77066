"""Watches the memory that loading and running a model take."""

import threading
from collections.abc import Callable
from typing import TypeVar

import psutil

from tilewright.runtime.device import Device
from tilewright.runtime.shader.queue import QueuedDevice

Made = TypeVar("Made")


def with_host_peak(make: Callable[[], Made]) -> tuple[Made, int]:
    """What `make` returns, and the most that this process's resident memory grew meanwhile."""
    process, is_done = psutil.Process(), threading.Event()
    before = peak = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not is_done.wait(0.002):
            peak = max(peak, process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        made = make()
    finally:
        is_done.set()
        watcher.join()
    return made, peak - before


def watch_device(device: Device) -> Callable[[], int]:
    """A function that gives the most that the GPU's allocator has held since now, idle blocks included."""
    if isinstance(device, QueuedDevice):
        pool = device.pool
        pool.forget_peak()
        held = pool.held_bytes
        return lambda: pool.most_held_bytes - held

    import torch

    place = device.info.name
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(place)
    reserved = torch.cuda.memory_reserved(place)
    return lambda: torch.cuda.max_memory_reserved(place) - reserved


def held_bytes(device: Device) -> dict[str, int]:
    """This process's resident memory, and what the device's allocator holds, idle blocks included."""
    held = {"host": psutil.Process().memory_info().rss}
    if isinstance(device, QueuedDevice):
        held["device"] = device.pool.held_bytes
    elif device.info.is_gpu:
        import torch

        held["device"] = torch.cuda.memory_reserved(device.info.name)
    return held
