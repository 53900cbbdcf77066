"""Qwen 3.5 and its successors: Gated DeltaNet in most layers, and in the rest attention with a gate on each head."""

from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar

from tilewright.llm.cache.specs import KVSpec, RecurrentSpec
from tilewright.llm.models.config import Config
from tilewright.llm.models.layers import Attention, FusedQKV, Mixer, Projection
from tilewright.llm.models.llama import FULL, LINEAR, Llama, Part, Role, layer_index
from tilewright.llm.models.multimodal import Multimodal
from tilewright.llm.models.recurrent import Recurrent, read_conv, read_decay, read_sizes
from tilewright.llm.models.rotary import allow_partial, without_mrope
from tilewright.ops.mixers import delta_mixer
from tilewright.ops.mixers.contract import Sizes
from tilewright.ops.norm.contract import Norm

_SIZES = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


class Qwen3_5(Multimodal):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Llama.DEFAULTS,
        **_SIZES,
        "vocab_size": 248320,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
        "full_attention_interval": 4,
        "layer_types": None,
    }
    FIXED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "attn_output_gate": (True,),
        "output_gate_type": ("silu", "swish"),
        "hidden_act": ("silu", "swish"),
    }
    IGNORED = (*Multimodal.IGNORED, "mtp.", "model.mtp.")

    @classmethod
    def settings(cls, config: Config) -> Config:
        return allow_partial(without_mrope(super().settings(config)))

    def mixer(self, layer: str) -> Mixer:
        attends = (layer_index(layer) + 1) % self.config.count("full_attention_interval", 4) == 0
        kind = self.layer_type(layer, (LINEAR, FULL), FULL if attends else LINEAR)
        return self.attention(layer) if kind == FULL else self._delta_net(layer)

    def attention(self, layer: str) -> Attention:
        """`q_proj` has each head's queries, then its gate."""
        name, dim, rows = f"{layer}.self_attn", self.head_dim, self.kv_heads * self.head_dim
        # This comes first, since its shape checks the count of heads, each of which is then listed.
        out = self.projection({f"{name}.o_proj": self.width}, self.heads * dim, "out")
        halves = [
            (f"{name}.q_proj", 2 * self.heads * dim, range(at * dim, (at + 1) * dim)) for at in range(2 * self.heads)
        ]
        qkv = self._joined([*halves[::2], *((f"{name}.{letter}_proj", rows, range(rows)) for letter in "kv")])
        return Attention(
            self.norm(f"{layer}.input_layernorm"), FusedQKV(qkv, self.rotary, *self.head_norms(layer)), out,
            KVSpec(self.kv_heads, dim), gate=self._joined(halves[1::2]),
        )  # fmt: skip

    def has_bias(self, role: Role) -> bool:
        return role in ("qkv", "out") and self.config.flag("attention_bias")

    def norm(self, name: str, width: int | None = None) -> Norm:
        return super().norm(name, width)._replace(weight_offset=1.0)

    def _joined(self, cuts: list[tuple[str, int, range]]) -> Projection:
        total = sum(len(rows) for *_, rows in cuts)
        parts = tuple((f"{name}.weight", (n, self.width), rows) for name, n, rows in cuts)
        weight = self.weights.joined(parts, (total, self.width))
        biases = [(f"{name}.bias", (n,), rows) for name, n, rows in cuts]
        return Projection(weight, self.weights.joined(biases, (total,)) if self.has_bias("qkv") else None, parts=parts)

    def _delta_net(self, layer: str) -> Recurrent:
        name, size = f"{layer}.linear_attn", read_sizes(self.config, *map(self.config.count, _SIZES))
        channels, taps = 2 * size.keys + size.values, self.config.count("linear_conv_kernel_dim")
        # As in `attention`, this checks the count of heads.
        decay = read_decay(self.weights, name, size.value_heads)
        parts = [
            *self._inputs(name, {"qkv": channels, "z": size.values}, size),
            *self._inputs(name, dict.fromkeys("ba", size.value_heads), size),
        ]
        projection = self.weights.joined(parts, (channels + size.values + 2 * size.value_heads, self.width))
        mix = partial(
            delta_mixer,
            conv=read_conv(self.weights, f"{name}.conv1d", channels, taps, has_bias=False),
            decay=decay,
            norm=super().norm(f"{name}.norm", size.value_dim),
            tiled_heads=self.config.flag("tiled_value_heads"),
        )
        out = self.weights.linear(f"{name}.out_proj", (self.width, size.values))
        state = RecurrentSpec((taps - 1, channels), size[1:])
        return Recurrent(
            self.norm(f"{layer}.input_layernorm"), Projection(projection, None, parts=tuple(parts)), mix, out, state
        )

    def _inputs(self, name: str, rows: Mapping[str, int], size: Sizes) -> list[Part]:
        """Qwen3-Next holds them in one tensor, with all the rows of one head of the keys together."""
        fused, total = f"{name}.in_proj_{''.join(rows)}.weight", sum(rows.values())
        if not self.weights.has(fused):
            return [(f"{name}.in_proj_{letters}.weight", (n, self.width)) for letters, n in rows.items()]
        wholes = [size.keys, size.keys, size.values, size.values] if "z" in rows else list(rows.values())
        starts = [sum(wholes[:at]) // size.heads for at in range(len(wholes) + 1)]
        return [
            (fused, (total, self.width), range(head + start, head + stop))
            for start, stop in pairwise(starts)
            for head in range(0, total, total // size.heads)
        ]
