"""A WebGPU device's fault flags: small buffers, which travel with every read until they are seen to be clear."""

import threading
from collections.abc import Callable
from typing import Any

from tilewright.runtime.faults import fault_error, is_for_this_thread

FLAG_BYTES = 8


class Flag:
    def __init__(self, buffer: Any, unchecked: set["Flag"]) -> None:
        self.buffer, self._unchecked = buffer, unchecked
        self.owner: threading.Thread | None = None
        self.uses = self.cleared_after = 0

    def mark_used(self) -> None:
        self.owner = threading.current_thread()
        self.uses += 1
        self._unchecked.add(self)


class FaultFlags:
    def __init__(self, gpu: Any, new_buffer: Callable[[int], Any], submit: Callable[[], int], lock: Any) -> None:
        self._gpu, self._new_buffer, self._submit, self._lock = gpu, new_buffer, submit, lock
        self._unchecked: set[Flag] = set()

    def new(self) -> Flag:
        return Flag(self._new_buffer(FLAG_BYTES), self._unchecked)

    def to_check(self) -> list[tuple[Flag, int]]:
        """The flags that a read by this thread must carry, each with its uses so far."""
        return [(flag, flag.uses) for flag in self._unchecked if is_for_this_thread(flag.owner)]

    def raise_if_set(self, flag: Flag, uses: int, code: int, ticket: int) -> None:
        """`code` is what the submission `ticket` saw. A fault is raised once, though several reads may see it."""
        with self._lock:
            if code and ticket > flag.cleared_after:
                flag.cleared_after = self._submit()
                self._gpu.queue.write_buffer(flag.buffer, 0, bytes(FLAG_BYTES))
                raise fault_error(code)
            if flag.uses == uses:
                self._unchecked.discard(flag)
