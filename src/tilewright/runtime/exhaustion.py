"""Turns each library's way of running out of memory into `tw.OutOfMemoryError`, and gives back what the job took."""

import functools
from collections.abc import Callable
from types import TracebackType

from tilewright.errors import OutOfMemoryError, is_out_of_memory
from tilewright.runtime.device import Device


class MemoryGuard:
    """A `with` block around a job. `need` ends the sentence "... is out of memory: ", and says what would help.

    A traceback holds its frames' arrays, and a handler that tries a smaller job holds the traceback. So the frames
    under the block are dropped. The block's own stays: let it call a function, and keep no array in a variable.
    `forget` drops whatever else the job's owner can spare.
    """

    def __init__(self, device: Device, need: str, forget: Callable[[], None] = lambda: None) -> None:
        self._device, self._need, self._forget = device, need, forget

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None or traceback is None or not is_out_of_memory(error):
            return
        traceback.tb_next = error.__context__ = error.__cause__ = None
        self._forget()
        self._device.release_idle()
        # NumPy and Python raise the plain kind, whichever device the job is on.
        is_host = isinstance(error, MemoryError) and not isinstance(error, OutOfMemoryError)
        original: type = type(error)
        kind = _also(original) if original.__name__ == "OutOfMemoryError" else OutOfMemoryError
        raise kind(f"{'cpu' if is_host else self._device.info.name} is out of memory: {self._need}") from None


@functools.cache
def _also(original: type[BaseException]) -> type[BaseException]:
    """Ours, which a handler of the original class catches too. To another process it travels as ours alone."""
    if issubclass(original, OutOfMemoryError):
        return original
    methods = {"__module__": OutOfMemoryError.__module__, "__reduce__": lambda error: (OutOfMemoryError, error.args)}
    return type("OutOfMemoryError", (OutOfMemoryError, original), methods)
