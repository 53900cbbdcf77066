"""What a recorded function may not do. The rules are the same on every device, so a program that obeys them ports."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any

from tilewright.runtime.device import Device
from tilewright.spec import Tensor

# By thread. Ops test whether this is empty, which is quick, and which torch.compile can trace.
recordings: dict[int, Device] = {}


@contextmanager
def recording_on(device: Device) -> Iterator[None]:
    refuse_while_recording("record")
    recordings[threading.get_ident()] = device
    try:
        yield
    finally:
        del recordings[threading.get_ident()]


def refuse_while_recording(action: str) -> None:
    if threading.get_ident() in recordings:
        raise ValueError(f"a recorded function cannot {action}: a replay repeats only its launches")


def require_recorded(op: str, device: Device) -> None:
    recorder = recordings.get(threading.get_ident(), device)
    if recorder is not device:
        raise ValueError(
            f"{op}: this runs on {device.info.name}, but the recording is of {recorder.info.name}; "
            "give tw.record an array of the right device as an input"
        )


def arrays_in(value: Any) -> list[Tensor]:
    """The arrays in any nest of lists, tuples, mappings and dataclasses, in order."""
    if hasattr(value, "shape") and hasattr(value, "device") and hasattr(value, "dtype") and not is_dataclass(value):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in fields(value)]
    return [array for item in value for array in arrays_in(item)] if isinstance(value, list | tuple) else []
