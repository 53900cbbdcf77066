"""The parts of a decoder, in public ops. Each layer takes the residual stream and returns it, added to."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tilewright.ops.attention import attention
from tilewright.ops.elementwise import scaled
from tilewright.ops.linear import linear
from tilewright.ops.moe import moe, moe_route
from tilewright.ops.norm import rms_norm
from tilewright.ops.norm.contract import Norm
from tilewright.ops.rope import rope_and_cache
from tilewright.ops.rows import gather_rows
from tilewright.spec import Tensor, dtype_of


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class Rotary(NamedTuple):
    inv_freq: Tensor
    scale: float


class LayerCache(NamedTuple):
    """Each is (batch, capacity, kv_heads, dim), or with a `block_table` (pool, page_size, kv_heads, dim)."""

    keys: Tensor
    values: Tensor
    block_table: Tensor | None = None


class Cursor(NamedTuple):
    """Where the new tokens stand, and how full the cache is with them in it. Both are on the device."""

    positions: Tensor
    kv_len: Tensor


class QKV(Protocol):
    def queries(self, x: Tensor, norm: Norm, positions: Tensor, cache: LayerCache) -> Tensor:
        """The rotated queries. Also writes the keys and values to the cache."""


@dataclass(frozen=True)
class FusedQKV:
    projection: Projection
    rotary: Rotary
    q_norm: Norm | None = None
    k_norm: Norm | None = None

    def queries(self, x: Tensor, norm: Norm, positions: Tensor, cache: LayerCache) -> Tensor:
        qkv = linear(x, *self.projection, norm=norm)
        inv_freq, scale = self.rotary
        return rope_and_cache(
            qkv, positions, inv_freq, cache.keys, cache.values,
            q_norm=self.q_norm, k_norm=self.k_norm, scale=scale, block_table=cache.block_table,
        )  # fmt: skip


@dataclass(frozen=True)
class Attention:
    norm: Norm
    qkv: QKV
    out: Projection
    window: int | None = None
    score_scale: float | None = None
    out_scale: float = 1.0

    def __call__(self, x: Tensor, cursor: Cursor, cache: LayerCache) -> Tensor:
        q = self.qkv.queries(x, self.norm, cursor.positions, cache)
        mixed = attention(
            q, cache.keys, cache.values,
            causal=True, window=self.window, scale=self.score_scale, kv_len=cursor.kv_len, block_table=cache.block_table,
        )  # fmt: skip
        return linear(mixed.reshape(*x.shape[:2], -1), *self.out, scale=self.out_scale, residual=x)


@dataclass(frozen=True)
class GatedMLP:
    norm: Norm
    gate_up: Projection
    down: Projection
    activation: str

    def __call__(self, x: Tensor) -> Tensor:
        inner = linear(x, *self.gate_up, norm=self.norm, activation=self.activation, gated=True)
        return linear(inner, *self.down, residual=x)


@dataclass(frozen=True)
class Experts:
    norm: Norm
    router: Tensor
    gate_up: Tensor
    down: Tensor
    activation: str
    top_k: int
    renormalize: bool
    out_scale: float = 1.0

    def __call__(self, x: Tensor) -> Tensor:
        normed = rms_norm(x, self.norm.weight, eps=self.norm.eps)
        logits = linear(normed, self.router, out_dtype="float32")
        weights, experts = moe_route(logits, self.top_k, renormalize=self.renormalize)
        return moe(
            normed, self.gate_up, self.down, experts, weights,
            activation=self.activation, residual=x, scale=self.out_scale,
        )  # fmt: skip


@dataclass(frozen=True)
class Decoder:
    embedding: Tensor
    layers: list[tuple[Attention, GatedMLP | Experts]]
    norm: Norm
    head: Tensor
    kv_heads: int
    head_dim: int
    embedding_scale: float = 1.0
    logit_scale: float = 1.0

    @property
    def dtype(self) -> str:
        """That of the activations and the cache."""
        return dtype_of(self.embedding)

    @property
    def windows(self) -> list[int | None]:
        return [attend.window for attend, _ in self.layers]

    def hidden(self, tokens: Tensor, cursor: Cursor, caches: list[LayerCache]) -> Tensor:
        """The residual stream, (1, length, width), after the last layer, for `tokens` of shape (1, length)."""
        x = gather_rows(self.embedding, tokens)
        if self.embedding_scale != 1:
            x = scaled(x, self.embedding_scale)
        for (attend, feed_forward), cache in zip(self.layers, caches, strict=True):
            x = feed_forward(attend(x, cursor, cache))
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.head, norm=self.norm, scale=self.logit_scale, out_dtype="float32")
