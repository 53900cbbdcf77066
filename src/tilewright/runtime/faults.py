"""How a kernel reports a bad index: it stores a code in its thread's fault flag, and that thread raises later.

A recording has a flag of its own, which belongs to the thread that replayed it last.
"""

import threading
import zlib

_MESSAGES: dict[int, str] = {}


class Fault:
    """One way in which an index can be out of range."""

    def __init__(self, message: str) -> None:
        # A checksum, not a counter: kernels hold the code, and import order must not invalidate their cache.
        self.code = zlib.crc32(message.encode()) >> 2 | 1
        self.message = _MESSAGES[self.code] = message

    def raise_if(self, condition: object) -> None:
        """For references, which raise at once."""
        if condition:
            raise IndexError(self.message)


def fault_error(code: int) -> IndexError:
    return IndexError(_MESSAGES[code])


def is_for_this_thread(owner: threading.Thread | None) -> bool:
    """Any thread raises a fault that has no living owner, which would otherwise be lost."""
    return owner is None or owner is threading.current_thread() or not owner.is_alive()
