"""The state that a layer declares, and the view of it that the layer gets in a step."""

from typing import NamedTuple

from tilewright.spec import Tensor, itemsize


class KVSpec(NamedTuple):
    """Paged keys and values. With a `window`, a token sees only so many, its own included."""

    kv_heads: int
    head_dim: int
    window: int | None = None

    def token_bytes(self, dtype: str) -> int:
        return 2 * self.kv_heads * self.head_dim * itemsize(dtype)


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
