"""The public functions that make, read, record and wait for arrays on any device."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tilewright.runtime.device import Device, Outputs
from tilewright.runtime.recording import arrays_in, recording_on, refuse_while_recording
from tilewright.runtime.registry import device_of, get_device, opened_devices
from tilewright.runtime.shader.array import Array
from tilewright.spec import FLOATS, INTEGERS, NUMPY_DTYPES, Tensor, as_shape, dtype_name, dtype_of


def asarray(data: Any, dtype: object = None, *, device: object = None) -> Tensor:
    """`data` as an array of `device`. An array that is already there, in that dtype, is returned as it is.

    Python floats become float32. So does float64 on a GPU, and int64 becomes int32 on WebGPU, after a range check.
    """
    target = get_device(device)
    name = None if dtype is None else dtype_name(dtype)
    if _is_array(data):
        if device_of(data) is target and name in (None, dtype_of(data)) and dtype_of(data) in NUMPY_DTYPES:
            return data
        host = data if isinstance(data, np.ndarray) else to_numpy(data)
    else:
        host = np.asarray(data)
        if name is None and host.dtype == np.float64 and not isinstance(data, np.generic):
            name = "float32"
    if host.dtype.kind not in "biuf" and host.dtype.name not in NUMPY_DTYPES:
        raise TypeError(f"tw.asarray takes real numbers, got {host.dtype.name}")
    if name is None:
        name = host.dtype.name if host.dtype.name in NUMPY_DTYPES else "int64"
        name = "float32" if name == "float64" and target.info.backend not in ("cpu", "reference") else name
    refuse_while_recording("upload")
    return target.upload(_converted(host, target.holds(name)))


def zeros(shape: int | Iterable[int], dtype: object = "float32", *, device: object = None) -> Tensor:
    target = get_device(device)
    return target.zeros(as_shape(shape), target.holds(dtype_name(dtype, or_fp8=True)))


def to_numpy(x: Tensor) -> np.ndarray:
    """A copy of `x` on the host. Waits for it, and raises any fault that a kernel flagged."""
    refuse_while_recording("read an array")
    return device_of(x).start_read(x)()


def synchronize(device: object = None) -> None:
    """Wait for `device`, or for every device in use, then raise any fault that a kernel flagged."""
    refuse_while_recording("synchronize")
    for target in opened_devices() if device is None else [get_device(device)]:
        target.synchronize()


def record(fn: Callable[..., Outputs], *inputs: Any) -> Callable[[], Outputs]:
    """Run the launches of `fn(*inputs)` once. The result repeats them, on the same arrays, and returns its outputs.

    The inputs choose the device; with none it is the default one. `fn` may not upload or read back.
    """
    with recording_on(device := _common_device(inputs)):
        return device.record(lambda: fn(*inputs))


def run_and_record(fn: Callable[..., Outputs], *inputs: Any) -> tuple[Outputs, Callable[[], Outputs]]:
    """As `record`, with the outputs of its one real run, for work that is all ops and must not be done twice."""
    first: list[Outputs] = []

    def keeping_first() -> Outputs:
        outputs = fn(*inputs)
        if not is_recorded and not first:
            first.append(outputs)
        return outputs

    is_recorded = False
    with recording_on(device := _common_device(inputs)):
        replay = device.record_ops(keeping_first)
    is_recorded = True
    return first.pop(), replay


def _common_device(inputs: tuple[Any, ...]) -> Device:
    owners = {device_of(x) for x in arrays_in(inputs)}
    if len(owners) > 1:
        names = " and ".join(sorted(owner.info.name for owner in owners))
        raise ValueError(f"record: the inputs are on different devices, {names}")
    return owners.pop() if owners else get_device()


def _is_array(data: object) -> bool:
    return isinstance(data, np.ndarray | Array) or hasattr(data, "is_cuda")


def _converted(host: np.ndarray, dtype: str) -> np.ndarray:
    if dtype in INTEGERS and host.size and host.dtype != NUMPY_DTYPES[dtype]:
        limits = np.iinfo(dtype)
        exact = float if host.dtype.name in FLOATS else int
        low, high = exact(host.min()), exact(host.max())
        if not limits.min <= low <= high <= limits.max:
            raise ValueError(f"values from {low} to {high} do not fit in {dtype}")
    return host.astype(NUMPY_DTYPES[dtype], copy=False)
