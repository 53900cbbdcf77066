"""The memory of a KV cache: each layer's keys and values. It grows a layer at a time, so it needs little spare room."""

import numpy as np

from tilewright.llm.models.layers import Decoder
from tilewright.ops.elementwise import copy
from tilewright.runtime.arrays import asarray, zeros
from tilewright.spec import Tensor

# An outgrown array is too small for any that follows, so an allocator would keep it idle. They go back to the driver
# once there are this many bytes of them, and no sooner, because that waits for the device.
_MOST_OUTGROWN_BYTES = 64 << 20


class KVBuffers:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._device = decoder, decoder.device
        self.layers: list[tuple[Tensor, ...]] = [() for _ in decoder.windows]
        self._outgrown_bytes = 0

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for pair in self.layers for array in pair)

    def block_table(self, pages: np.ndarray) -> Tensor:
        return asarray(pages, "int32", device=self._device.info.name)

    def grow(self, layer: int, runs: int, run_length: int, keep: int) -> None:
        """Give a layer `runs` rings or pages of `run_length` slots, carrying over the first `keep` slots."""
        self._outgrown_bytes += sum(array.nbytes for array in self.layers[layer])
        self.layers[layer] = self._grown(self.layers[layer], runs, run_length, keep)
        if self._outgrown_bytes > _MOST_OUTGROWN_BYTES:
            self._device.release_idle()
            self._outgrown_bytes = 0

    def _grown(self, pair: tuple[Tensor, ...], runs: int, run_length: int, keep: int) -> tuple[Tensor, ...]:
        slot = self._decoder.kv_heads, self._decoder.head_dim
        grown = tuple(
            zeros((runs, run_length, *slot), self._decoder.dtype, device=self._device.info.name) for _ in "kv"
        )
        for old, new in zip(pair, grown, strict=True) if keep else ():
            copy(old.reshape(-1, *slot)[:keep], new.reshape(-1, *slot)[:keep])
        return grown
