"""What Gemma 4 has that no other family does."""

from dataclasses import dataclass
from typing import Any

from tilewright.llm.cache.specs import KVCache, SharedKV
from tilewright.llm.models.experts import RoutedExperts
from tilewright.llm.models.layers import (
    AttentionMetadata,
    Decoder,
    GatedMLP,
    Projection,
    Rotary,
    normed,
    picked,
    project_residual,
    suited,
)
from tilewright.ops.activation import gated
from tilewright.ops.elementwise import scaled
from tilewright.ops.moe import moe_of_logits
from tilewright.ops.moe.contract import Layer
from tilewright.ops.norm.contract import Norm
from tilewright.ops.rope import rope
from tilewright.ops.rows import gather_rows
from tilewright.spec import Tensor, dtype_of


@dataclass(frozen=True)
class Queries:
    """Of a layer that reads another's keys and values."""

    projection: Projection
    rotary: Rotary
    q_norm: Norm
    head_dim: int

    def queries(self, x: Tensor, norm: Norm, positions: Tensor, cache: KVCache) -> Tensor:
        q = project_residual(x, norm, self.projection).reshape(*x.shape[:2], -1, self.head_dim)
        return rope(q, positions, self.rotary.inv_freq, norm=self.q_norm, scale=self.rotary.scale)


@dataclass(frozen=True)
class ParallelExperts(RoutedExperts):
    """Experts beside an MLP. The router has a norm of its own, and each side's output is normalised."""

    router_norm: Norm
    out_norm: Norm
    mlp_norm: Norm

    def __call__(self, x: Tensor, mlp_output: Tensor) -> Tensor:
        logits = self.router(x, self.router_norm)
        # For one token the GEMV applies the norm.
        inputs, norm = (x, self.norm) if x.shape[:2] == (1, 1) else (normed(x, self.norm), None)
        layer = Layer(self.gate_up, self.down, None, None, None, self.activation, gated=True)
        mixed = moe_of_logits(suited(inputs, dtype_of(self.down)), layer, logits, norm)
        return normed(mlp_output, self.mlp_norm, post_residual=normed(mixed, self.out_norm))


@dataclass(frozen=True)
class Gemma4FeedForward:
    mlp: GatedMLP
    out_norm: Norm
    stream_scale: float  # of the sum with the residual
    experts: ParallelExperts | None = None

    def __call__(self, x: Tensor) -> Tensor:
        mlp = self.mlp
        inner = project_residual(x, mlp.norm, mlp.gate_up, activation=mlp.activation, gated=True)
        output = mlp.down(inner, out_dtype=dtype_of(x))
        if self.experts is not None:
            output = self.experts(x, output)
        return normed(output, self.out_norm, post_residual=x, scale=self.stream_scale)


@dataclass(frozen=True)
class EmbeddingGate:
    """Ends a layer: the residual stream gates the layer's own embedding of the token, which is then added to it."""

    gate: Projection
    activation: str
    out: Projection
    out_norm: Norm
    stream_scale: float

    def __call__(self, x: Tensor, embedding: Tensor) -> Tensor:
        dtype = dtype_of(self.gate.weight)
        gate = self.gate(suited(x, dtype), out_dtype=dtype)
        output = self.out(gated(gate, embedding, activation=self.activation), out_dtype=dtype_of(x))
        return normed(output, self.out_norm, post_residual=x, scale=self.stream_scale)


@dataclass(frozen=True)
class PerLayerEmbeddings:
    """A short embedding of each token for each layer: a row of `table`, plus a projection of the usual embedding."""

    table: Tensor
    projection: Projection
    norm: Norm
    gates: list[EmbeddingGate]
    # 0, layers, 2 * layers, and so on: a tw.Array has no strided views, so a layer gathers its embeddings.
    first_rows: Tensor

    def __call__(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        """(batch, length, layers, width)."""
        dtype, width = dtype_of(self.table), self.table.shape[1] // len(self.gates)
        shape, scale = (*tokens.shape, len(self.gates), width), embedded.shape[-1] ** -0.5
        projected = self.projection(suited(embedded, dtype), scale=scale, out_dtype=dtype)
        rows = scaled(gather_rows(self.table, tokens), width**0.5)
        return normed(projected.reshape(shape), self.norm, post_residual=rows.reshape(shape), scale=0.5**0.5)

    def add(self, x: Tensor, embeddings: Tensor, layer: int) -> Tensor:
        count, rows = x.shape[0] * x.shape[1], embeddings.reshape(-1, embeddings.shape[-1])[layer:]
        own = rows[0] if count == 1 else gather_rows(rows, self.first_rows[:count])
        return self.gates[layer](x, own.reshape(*x.shape[:2], -1))


@dataclass(frozen=True)
class Gemma4Decoder(Decoder):
    per_layer: PerLayerEmbeddings | None = None

    def hidden(self, tokens: Tensor, metadata: AttentionMetadata, caches: list[Any]) -> Tensor:
        x = self.embedded(tokens)
        embeddings = self.per_layer(tokens, x) if self.per_layer else None
        # Once the last keys and values are written, only the wanted tokens go on, as if they were decodes.
        last_writer = sum(not isinstance(state, SharedKV) for state in self.states) - 1
        wanted, metadata = metadata.wanted, metadata._replace(wanted=None)
        for index, ((attend, feed_forward), cache) in enumerate(zip(self.layers, caches, strict=True)):
            if wanted is not None and index == last_writer:
                x = attend(x, metadata._replace(wanted=wanted), cache)
                metadata = AttentionMetadata(picked(metadata.positions, wanted), metadata.kv_len)
                embeddings = picked(embeddings, wanted) if self.per_layer else None
            else:
                x = attend(x, metadata, cache)
            x = feed_forward(x)
            if self.per_layer:
                x = self.per_layer.add(x, embeddings, index)
        return x
