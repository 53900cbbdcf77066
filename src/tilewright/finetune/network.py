"""A decoder's loss on packed sequences. It is the model's own code, but for the parts that would touch a cache."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from tilewright.errors import UnsupportedError
from tilewright.finetune.batches import Pack
from tilewright.finetune.lora import Adapted, adapted
from tilewright.finetune.mixers import stateless
from tilewright.llm.cache.specs import RecurrentCache, RecurrentSpec, SharedKV, StateSpec
from tilewright.llm.models.config import Config
from tilewright.llm.models.deepseek_v3 import LatentAttention
from tilewright.llm.models.layers import (
    Attention,
    AttentionMetadata,
    Decoder,
    FeedForward,
    FusedQKV,
    Mixer,
    Packing,
    Projection,
    add_to_residual,
    converted,
    normed,
    project_residual,
)
from tilewright.llm.models.olmoe import WideNormedQKV
from tilewright.llm.models.recurrent import Recurrent
from tilewright.llm.models.rewrite import parts_of, rewritten
from tilewright.ops.attention import attention_packed
from tilewright.ops.cross_entropy import linear_cross_entropy
from tilewright.ops.linear import linear
from tilewright.ops.norm.contract import Norm
from tilewright.ops.rope import rope


@dataclass
class _KeysAndValues:
    """In place of a KV cache: they go from the projection to attention, and stay only if a later layer reads them."""

    heads: int
    dim: int
    is_shared: bool = False
    both: tuple[torch.Tensor, ...] = ()


class _FusedQKV(FusedQKV):
    def queries(self, x: torch.Tensor, norm: Norm, positions: torch.Tensor, cache: Any) -> torch.Tensor:
        heads = project_residual(x, norm, self.projection).unflatten(-1, (-1, cache.dim))
        others = [cache.heads] * (1 if self.k_eq_v else 2)
        q, *kv = heads.split([heads.shape[2] - sum(others), *others], dim=2)
        rotate = partial(rope, positions=positions, inv_freq=self.rotary.inv_freq, scale=self.rotary.scale)
        cache.both = rotate(kv[0], norm=self.k_norm), normed(kv[-1], self.v_norm) if self.v_norm else kv[-1]
        return rotate(q, norm=self.q_norm)


class _WideNormedQKV(WideNormedQKV):
    def queries(self, x: torch.Tensor, norm: Norm, positions: torch.Tensor, cache: Any) -> torch.Tensor:
        q, *cache.both = self.heads(x, norm, positions, cache.dim)
        return q


class _Attention(Attention):
    def attend(self, q: torch.Tensor, metadata: AttentionMetadata, cache: Any, options: dict[str, Any]) -> torch.Tensor:
        k, v = cache.both
        if not cache.is_shared:
            cache.both = ()
        return _attend(q, k, v, metadata, **options)


class _LatentAttention(LatentAttention):
    def __call__(self, x: torch.Tensor, metadata: AttentionMetadata, cache: Any) -> torch.Tensor:
        (heads, _, rank), (inv_freq, interleaved, scale), rope_dim = self.kv_up.shape, self.rotation, cache.dim
        projected = project_residual(x, self.norm, self.down)
        q, latent, key = projected.split([projected.shape[-1] - rank - rope_dim, rank, rope_dim], dim=-1)
        q = (q if self.q_up is None else project_residual(q, *self.q_up)).unflatten(-1, (heads, -1))
        kv = linear(latent, self.kv_up.flatten(0, 1), norm=self.latent_norm).unflatten(-1, (heads, -1))
        nope_dim = q.shape[-1] - rope_dim
        (q, q_rotary), (k, v) = (each.split([nope_dim, each.shape[-1] - nope_dim], dim=-1) for each in (q, kv))
        rotate = partial(rope, positions=metadata.positions, inv_freq=inv_freq, interleaved=interleaved, scale=scale)
        q = torch.cat([q, rotate(q_rotary)], dim=-1)
        k = torch.cat([k, rotate(key[:, :, None]).expand(-1, -1, heads, -1)], dim=-1)
        mixed = _attend(q, k, v, metadata, causal=True, scale=self.score_scale)
        return add_to_residual(x, mixed.reshape(*x.shape[:2], -1), self.out, None)


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, metadata: AttentionMetadata, **options: Any) -> Any:
    assert metadata.packing is not None
    # Indexing would cost the backward pass a copy of each.
    q, k, v = (each.squeeze(0) for each in (q, k, v))
    return attention_packed(q, k, v, *metadata.packing, len(q), len(q), **options)


@dataclass(frozen=True)
class _Checkpointed:
    """A whole layer, of which only the input is kept for the backward pass."""

    mix: Mixer
    feed_forward: FeedForward

    @property
    def state(self) -> StateSpec:
        return self.mix.state

    def __call__(self, x: torch.Tensor, metadata: AttentionMetadata, cache: Any) -> torch.Tensor:
        def layer(x: torch.Tensor) -> torch.Tensor:
            return self.feed_forward(self.mix(x, metadata, cache))

        return checkpoint(layer, x, use_reentrant=False, preserve_rng_state=False, determinism_check="none")


def _as(kind: type) -> Callable[[Any], Any]:
    return lambda part: kind(**vars(part))


_WITHOUT_CACHE: dict[type, Callable[[Any], Any]] = {
    FusedQKV: _as(_FusedQKV),
    WideNormedQKV: _as(_WideNormedQKV),
    Attention: _as(_Attention),
    LatentAttention: _as(_LatentAttention),
    Recurrent: stateless,
}


class Network:
    """It shares the decoder's weights. Its `projections` run once a `Lora` has been made for them."""

    def __init__(self, decoder: Decoder, config: Config) -> None:
        layers = decoder.layers
        if unknown := [type(mix).__name__ for mix, _ in layers if type(mix) not in _WITHOUT_CACHE]:
            raise UnsupportedError(f"finetune cannot train a layer of the kind {unknown[0]}")
        for kind, replacement in _WITHOUT_CACHE.items():
            layers = rewritten(layers, kind, replacement)
        layers = rewritten(layers, Projection, partial(adapted, config=config))
        self.projections = parts_of(layers, Adapted)
        self._decoder = replace(decoder, layers=[(_Checkpointed(*layer), lambda x: x) for layer in layers])

    def loss(self, pack: Pack) -> torch.Tensor:
        """The sum over the pack's scored tokens."""
        decoder = self._decoder
        tokens, positions, offsets, scored, labels = map(decoder.device.upload, pack)
        metadata = AttentionMetadata(positions[None], None, Packing(offsets, offsets))
        hidden = decoder.hidden(tokens[None], metadata, self._caches(offsets)).squeeze(0)
        x = normed(hidden if len(scored) == len(tokens) else hidden.index_select(0, scored), decoder.norm)
        options: Any = {"logit_scale": decoder.logit_scale, "softcap": decoder.logit_softcap, "reduction": "sum"}
        return linear_cross_entropy(converted(x, decoder.dtype), decoder.head, labels, **options)

    def _caches(self, offsets: torch.Tensor) -> list[Any]:
        caches: list[Any] = []
        for state in self._decoder.states:
            if isinstance(state, RecurrentSpec):
                caches.append(RecurrentCache(None, None, None, offsets))
            elif isinstance(state, SharedKV):
                caches[state.layer].is_shared = True
                caches.append(caches[state.layer])
            else:
                caches.append(_KeysAndValues(state.kv_heads, state.head_dim))
        return caches
