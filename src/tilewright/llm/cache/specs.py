"""The state that a layer declares, and the view of it that the layer gets in a step."""

import math
from typing import NamedTuple

from tilewright.spec import Shape, Tensor, itemsize


class KVSpec(NamedTuple):
    """Paged keys and values. With a `window`, a token sees only so many, its own included."""

    kv_heads: int
    head_dim: int
    window: int | None = None
    value_dim: int | None = None  # where it is not `head_dim`

    @property
    def dims(self) -> tuple[int, int]:
        return self.head_dim, self.value_dim or self.head_dim

    def token_bytes(self, dtype: str) -> int:
        return self.kv_heads * sum(self.dims) * itemsize(dtype)


class SharedKV(NamedTuple):
    """The keys and values of an earlier layer, whose window this must be."""

    layer: int
    window: int | None = None


class RecurrentSpec(NamedTuple):
    """The shapes of one sequence's states. They cannot be trimmed, only restored from a snapshot."""

    conv: Shape
    scan: Shape | None = None  # in float32

    def slot_bytes(self, dtype: str) -> int:
        return math.prod(self.conv) * itemsize(dtype) + (4 * math.prod(self.scan) if self.scan else 0)


StateSpec = KVSpec | SharedKV | RecurrentSpec


class KVCache(NamedTuple):
    """Keys and values are (pool, page_size, kv_heads, dim), and the block table has a row for each sequence."""

    keys: Tensor
    values: Tensor
    block_table: Tensor
    # In a packed batch, where each new token goes: page * page_size + offset.
    slots: Tensor | None = None

    @property
    def destination(self) -> dict[str, Tensor]:
        """The option that tells `write_kv` and `rope_and_cache` where to write."""
        return {"block_table": self.block_table} if self.slots is None else {"slots": self.slots}


class RecurrentCache(NamedTuple):
    """Pools of states, and (2, sequences) slots to read and to write. In a prefill, `offsets` finds the tokens."""

    conv: Tensor
    scan: Tensor | None
    slots: Tensor
    offsets: Tensor | None
    # In a short step, (length, sequences, 1): each token's place among all. Each column then has its own `slots`.
    columns: Tensor | None = None
