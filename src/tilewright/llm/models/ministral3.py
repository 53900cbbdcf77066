"""Ministral 3 and Devstral 2: Mistral with YaRN, and queries that grow after each stretch of the trained length."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from tilewright.llm.cache.specs import KVCache
from tilewright.llm.models.config import Config
from tilewright.llm.models.layers import QKV
from tilewright.llm.models.mistral3 import Mistral3
from tilewright.llm.models.rotary import context_limit, limit_context, replace_rotary, stated_rotary
from tilewright.ops.activation import gated
from tilewright.ops.norm.contract import Norm
from tilewright.ops.rows import gather_rows
from tilewright.spec import Tensor

_TRAINED, _BETA, _STRETCH = "original_max_position_embeddings", "llama_4_scaling_beta", "query_stretch"
_ROTARY = {
    "type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1, "mscale_all_dim": 1, _TRAINED: 16384, _BETA: 0.1
}  # fmt: skip
# These bound the two tables.
_MOST_POSITIONS, _MOST_STRETCHES = 1 << 24, 1 << 10


@dataclass(frozen=True)
class _GrowingQKV:
    plain: QKV
    stretches: Tensor  # (positions, 1): the row of `scales` for each
    scales: Tensor  # as wide as a token's queries, since no product broadcasts

    def queries(self, x: Tensor, norm: Norm, positions: Tensor, cache: KVCache) -> Tensor:
        q = self.plain.queries(x, norm, positions, cache)
        scales = gather_rows(self.scales, gather_rows(self.stretches, positions))
        return gated(q, scales.reshape(*q.shape), activation=None)


class Ministral3(Mistral3):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Mistral3.DEFAULTS,
        "vocab_size": 131072,
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    }

    @classmethod
    def settings(cls, config: Config) -> Config:
        config = super().settings(config)
        if not config.is_set("rope_parameters") and not config.values["rope_scaling"]:
            config = config.with_values({"rope_parameters": _ROTARY})
        rope = stated_rotary(config)
        beta = rope.number(_BETA, 0, may_be_zero=True)
        stretch = config.optional_count(_TRAINED) or rope.count(_TRAINED, config.count("max_position_embeddings"))
        if beta:
            most = min(_MOST_POSITIONS, _MOST_STRETCHES * stretch)
            config = limit_context(config, most, f"the table of scales for {_BETA} ends")
        config = config.with_values({_BETA: beta, _STRETCH: stretch})
        return replace_rotary(config, {_BETA: None, "max_position_embeddings": None})

    def qkv(self, layer: str) -> QKV:
        plain = super().qkv(layer)
        return _GrowingQKV(plain, *self._growth) if self.config.values[_BETA] else plain

    @cached_property
    def _growth(self) -> tuple[Tensor, Tensor]:
        stretches = np.arange(context_limit(self.config).tokens, dtype=np.int32) // self.config.count(_STRETCH)
        scales = 1 + self.config.number(_BETA) * np.log1p(np.arange(stretches[-1] + 1))
        rows = np.repeat(scales.astype(np.float32)[:, None], self.heads * self.head_dim, axis=1)
        return self.weights.constant(stretches[:, None]), self.weights.constant(rows)
