"""The parts of a decoder, in public ops. Each layer takes the residual stream and returns it, added to."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from tilewright.llm.cache.specs import KVCache, KVSpec, SharedKV, StateSpec
from tilewright.ops.activation import gated
from tilewright.ops.attention import attention, attention_packed
from tilewright.ops.elementwise import copy, scaled, take_columns
from tilewright.ops.linear import linear
from tilewright.ops.norm import rms_norm
from tilewright.ops.norm.contract import Norm
from tilewright.ops.rope import rope_and_attend, rope_and_cache
from tilewright.ops.rope.contract import Fusions, Scoring
from tilewright.ops.rows import gather_rows
from tilewright.quant.weight import stored
from tilewright.runtime.device import Device
from tilewright.runtime.registry import backend_of, device_of
from tilewright.runtime.settled import settled
from tilewright.spec import Shape, Tensor, dtype_of

# A tensor's name and shape, and perhaps the rows that are wanted of it. A vector counts as a column.
Part = tuple[str, Shape] | tuple[str, Shape, range]


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    # The input that each column of the weight takes, where the loader has reordered them.
    order: Tensor | None = None
    # The checkpoint's tensors that its rows are, in order, by transformers' names: what an adapter targets.
    parts: tuple[Part, ...] = ()

    def __call__(self, x: Tensor, norm: Norm | None = None, **options: Any) -> Tensor:
        x, norm = self.ordered(x, norm)
        return linear(x, self.weight, self.bias, norm=norm, **options)

    def ordered(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, Norm | None]:
        """The input as the weight's columns take it, and the norm if that is still to be applied."""
        if self.order is None:
            return x, norm
        return take_columns(x if norm is None else normed(x, norm), self.order), None


def head_part(vocab: int, width: int) -> Part:
    return "lm_head.weight", (vocab, width)


class Rotary(NamedTuple):
    inv_freq: Tensor
    scale: float


class Packing(NamedTuple):
    """Sequences laid end to end in one row: where each one's new tokens start, and its keys likewise."""

    q_offsets: Tensor
    kv_offsets: Tensor


class AttentionMetadata(NamedTuple):
    """Where the new tokens stand, and how long each sequence is with them. All are on the device."""

    positions: Tensor
    kv_len: Tensor
    packing: Packing | None = None
    # (sequences, 1): where each one's last token is among all the new ones, if no other's output is needed.
    wanted: Tensor | None = None


def converted(x: Tensor, dtype: str) -> Tensor:
    return x if dtype_of(x) == dtype else copy(x, device_of(x).empty(tuple(x.shape), dtype))


def picked(x: Tensor, wanted: Tensor) -> Tensor:
    """(batch, 1, ...) of x, which is (batch, length, ...)."""
    return gather_rows(x.reshape(-1, math.prod(x.shape[2:])), wanted).reshape(-1, 1, *x.shape[2:])


def normed(x: Tensor, norm: Norm, **options: Any) -> Tensor:
    return rms_norm(x, norm.weight, eps=norm.eps, weight_offset=norm.weight_offset, **options)


def _suits(x: Tensor, dtype: str) -> bool:
    """Whether x is fast in a matmul with weights of `dtype`. A GPU's GEMV is the one that needs no narrow x."""
    return dtype_of(x) == dtype or (math.prod(x.shape[:-1]) == 1 and backend_of(x) != "cpu")


def suited(x: Tensor, dtype: str) -> Tensor:
    return x if _suits(x, dtype) else converted(x, dtype)


def project_residual(x: Tensor, norm: Norm, projection: Projection, **options: Any) -> Tensor:
    """A projection of the normalised residual stream, in the weights' dtype even if the stream's is wider."""
    dtype = dtype_of(projection.weight)
    if _suits(x, dtype):
        options.setdefault("out_dtype", dtype)
        return projection(x, norm, **options)
    return projection(converted(normed(x, norm), dtype), **options)


def add_to_residual(x: Tensor, inner: Tensor, projection: Projection, norm: Norm | None, scale: float = 1.0) -> Tensor:
    """x plus a projection of `inner`, which `norm` normalises first."""
    if norm is None:
        return projection(inner, scale=scale, residual=x)
    return normed(projection(inner, scale=scale, out_dtype=dtype_of(x)), norm, post_residual=x)


FeedForward = Callable[[Tensor], Tensor]


class Mixer(Protocol):
    """The half of a layer that looks at earlier tokens. It returns only the rows that `metadata` wants."""

    @property
    def state(self) -> StateSpec: ...

    def __call__(self, x: Tensor, metadata: AttentionMetadata, cache: Any) -> Tensor: ...


class QKV(Protocol):
    def queries(self, x: Tensor, norm: Norm, positions: Tensor, cache: KVCache) -> Tensor:
        """The rotated queries. Also writes the keys and values to the KV cache."""


@dataclass(frozen=True)
class FusedQKV:
    projection: Projection
    rotary: Rotary
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    k_eq_v: bool = False

    def queries(self, x: Tensor, norm: Norm, positions: Tensor, cache: KVCache) -> Tensor:
        qkv, options = project_residual(x, norm, self.projection), self._fusions._asdict() | cache.destination
        return rope_and_cache(qkv, positions, self.rotary.inv_freq, cache.keys, cache.values, **options)

    def attended(self, x: Tensor, norm: Norm, metadata: AttentionMetadata, cache: KVCache, scoring: Scoring) -> Tensor:
        """`queries` and their attention in one op, for every token of a rectangular step."""
        return rope_and_attend(
            project_residual(x, norm, self.projection), metadata.positions, self.rotary.inv_freq,
            cache.keys, cache.values, cache.block_table, metadata.kv_len, self._fusions, scoring,
        )  # fmt: skip

    @property
    def _fusions(self) -> Fusions:
        return Fusions(self.q_norm, self.k_norm, self.v_norm, self.k_eq_v, self.rotary.scale)


@dataclass(frozen=True)
class Attention:
    norm: Norm
    qkv: QKV
    out: Projection
    state: KVSpec | SharedKV
    score_scale: float | None = None
    out_scale: float = 1.0
    softcap: float | None = None
    out_norm: Norm | None = None
    sinks: Tensor | None = None
    # Its sigmoid multiplies the heads' outputs.
    gate: Projection | None = None

    def __call__(self, x: Tensor, metadata: AttentionMetadata, cache: KVCache) -> Tensor:
        scoring = Scoring(self.state.window, self.softcap, self.score_scale, self.sinks)
        if isinstance(self.qkv, FusedQKV) and metadata.packing is None and metadata.wanted is None:
            mixed = self.qkv.attended(x, self.norm, metadata, cache, scoring)
        else:
            q = self.qkv.queries(x, self.norm, metadata.positions, cache)
            if metadata.wanted is not None:
                q, x = picked(q, metadata.wanted), picked(x, metadata.wanted)
            mixed = self.attend(q, metadata, cache, {"causal": True, **scoring._asdict()})
        mixed = mixed.reshape(*x.shape[:2], -1)
        if self.gate is not None:
            mixed = gated(project_residual(x, self.norm, self.gate), mixed, activation="sigmoid")
        return add_to_residual(x, mixed, self.out, self.out_norm, self.out_scale)

    def attend(self, q: Tensor, metadata: AttentionMetadata, cache: Any, options: dict[str, Any]) -> Tensor:
        keys, values, table, _ = cache
        if metadata.packing is None or metadata.wanted is not None:
            return attention(q, keys, values, kv_len=metadata.kv_len, block_table=table, **options)
        longest = q.shape[1], table.shape[1] * keys.shape[1]
        return attention_packed(q[0], keys, values, *metadata.packing, *longest, block_table=table, **options)


@dataclass(frozen=True)
class GatedMLP:
    norm: Norm
    gate_up: Projection
    down: Projection
    activation: str
    out_norm: Norm | None = None
    out_scale: float = 1.0

    def __call__(self, x: Tensor) -> Tensor:
        inner = project_residual(x, self.norm, self.gate_up, activation=self.activation, gated=True)
        return add_to_residual(x, inner, self.down, self.out_norm, self.out_scale)


@dataclass(frozen=True)
class Decoder:
    embedding: Tensor
    layers: list[tuple[Mixer, FeedForward]]
    norm: Norm
    head: Tensor
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    residual_dtype: str | None = None  # where the residual stream is wider than the activations
    own_head: Projection | None = None  # where something stands in for `head`

    @property
    def dtype(self) -> str:
        """That of the activations, and by default of the KV cache."""
        return dtype_of(self.embedding)

    @property
    def device(self) -> Device:
        return device_of(stored(self.embedding))

    @property
    def states(self) -> list[StateSpec]:
        return [mixer.state for mixer, _ in self.layers]

    @property
    def head_projection(self) -> Projection:
        return self.own_head or Projection(self.head, None, parts=(head_part(*self.head.shape),))

    def embedded(self, tokens: Tensor) -> Tensor:
        x = converted(gather_rows(self.embedding, tokens), self.residual_dtype or self.dtype)
        return x if self.embedding_scale == 1 else scaled(x, self.embedding_scale)

    def hidden(self, tokens: Tensor, metadata: AttentionMetadata, caches: list[Any]) -> Tensor:
        """The residual stream, (batch, length, width), after the last layer, for `tokens` of (batch, length)."""
        x = self.embedded(tokens)
        # Every token's keys and values are needed in every layer, so only the last can leave any out.
        per_layer = [metadata._replace(wanted=None)] * (len(self.layers) - 1) + [metadata]
        with settled():
            for (mix, feed_forward), own_metadata, cache in zip(self.layers, per_layer, caches, strict=True):
                x = feed_forward(mix(x, own_metadata, cache))
        return x

    @settled()
    def logits(self, hidden: Tensor) -> Tensor:
        cap, head = self.logit_softcap, self.head_projection
        if cap is None:
            return project_residual(hidden, self.norm, head, scale=self.logit_scale, out_dtype="float32")
        # cap * tanh(z / cap), with the division made before the matmul.
        x = suited(normed(hidden, self.norm, scale=self.logit_scale / cap), self.dtype)
        return head(x, activation="tanh", scale=cap, out_dtype="float32")
