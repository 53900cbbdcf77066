"""Qwen 3: Qwen 2 with a norm on each head of the queries and keys, and biases only on request."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tilewright.llm.models.layers import QKV, FusedQKV
from tilewright.llm.models.llama import Role
from tilewright.llm.models.qwen2 import Qwen2


class Qwen3(Qwen2):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {**Qwen2.DEFAULTS, "head_dim": 128}

    def has_bias(self, role: Role) -> bool:
        return role in ("qkv", "out") and self.config.flag("attention_bias")

    def qkv(self, layer: str) -> QKV:
        return FusedQKV(self.qkv_projection(layer, "qkv"), self.rotary, *self.head_norms(layer))
