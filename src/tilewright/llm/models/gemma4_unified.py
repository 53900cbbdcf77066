"""Gemma 4 12B, and the base of the other sizes: larger heads in the global layers, and layers that share their KV."""

import reprlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

from tilewright.llm.cache.specs import KVSpec, SharedKV
from tilewright.llm.models.config import Config
from tilewright.llm.models.gemma3 import Gemma3, local_settings
from tilewright.llm.models.gemma4_layers import Gemma4Decoder, Gemma4FeedForward, Queries
from tilewright.llm.models.layers import QKV, Attention, FusedQKV, Rotary
from tilewright.llm.models.llama import FULL, Llama, Weights, layer_index
from tilewright.llm.models.rotary import frequencies
from tilewright.ops.norm.contract import Norm

_TOWERS = ("audio_tower.", "embed_audio.", "embed_vision.", "vision_embedder.")
_ROTARY = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
_BY_LAYER = ("num_key_value_heads", "head_dim")


class Gemma4Unified(Gemma3):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Gemma3.DEFAULTS,
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "global_head_dim": 512,
        "vocab_size_per_layer_input": 262144,
        **dict.fromkeys(("per_layer_config", "num_global_key_value_heads", "attention_k_eq_v")),
        **dict.fromkeys(("num_kv_shared_layers", "use_double_wide_mlp")),
    }
    IGNORED = (*Gemma3.IGNORED, *_TOWERS, *(f"model.{tower}" for tower in _TOWERS))

    @classmethod
    def settings(cls, config: Config) -> Config:
        key = "use_bidirectional_attention"
        covers_text = config.values.get(key) not in (None, False, "vision")
        rope = config.values.get("rope_parameters") or _ROTARY
        config = super().settings(config.with_values({key: covers_text, "rope_parameters": rope}))
        if _first_shared(config) < 1:
            raise config.error("num_kv_shared_layers covers every layer, so this is an assistant, which only drafts")
        return config

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(config, weights)
        self._rotaries: dict[tuple[bool, int], Rotary] = {}
        # The last layer so far with keys and values of its own, by window.
        self._writers: dict[int | None, tuple[int, KVSpec]] = {}

    def decoder(self) -> Gemma4Decoder:
        return Gemma4Decoder(**vars(super().decoder()))

    def attention(self, layer: str) -> Attention:
        name, spec, is_shared = f"{layer}.self_attn", self._kv_spec(layer), self._is_shared(layer)
        dim, k_eq_v = spec.head_dim, spec.window is None and self.config.flag("attention_k_eq_v")
        letters = "q" if is_shared else "qk" if k_eq_v else "qkv"
        outputs = {f"{name}.{each}_proj": dim * (self.heads if each == "q" else spec.kv_heads) for each in letters}
        # This comes first, since its shape checks the head's size, for which the frequencies are then allocated.
        projection = self.projection(outputs, self.width, "qkv")
        rotary, q_norm = self._rotary(spec), self.norm(f"{name}.q_norm", dim)
        qkv: QKV
        if is_shared:
            self.weights.ignore(f"{name}.k_proj.", f"{name}.v_proj.", f"{name}.k_norm.")
            qkv = Queries(projection, rotary, q_norm, dim)
        else:
            self._writers[spec.window] = layer_index(layer), spec
            qkv = FusedQKV(projection, rotary, q_norm, self.norm(f"{name}.k_norm", dim), Norm(None, q_norm.eps), k_eq_v)
        writer, written = self._writers.get(spec.window, (0, None))
        if written != spec:
            raise self.config.error(f"layer {layer_index(layer)} shares its KV, and no earlier layer is of its kind")
        out = self.projection({f"{name}.o_proj": self.width}, self.heads * dim, "out")
        norm, out_norm = self.norm(f"{layer}.input_layernorm"), self.norm(f"{layer}.post_attention_layernorm")
        state = SharedKV(writer, spec.window) if is_shared else spec
        return Attention(norm, qkv, out, state, score_scale=1.0, out_norm=out_norm)

    def feed_forward(self, layer: str) -> Gemma4FeedForward:
        is_double = self._is_shared(layer) and self.config.flag("use_double_wide_mlp")
        mlp = self.mlp(layer, "pre_feedforward_layernorm", self.config.count("intermediate_size") * (1 + is_double))
        return Gemma4FeedForward(mlp, self.norm(f"{layer}.post_feedforward_layernorm"), self.stream_scale(layer))

    def stream_scale(self, layer: str) -> float:
        """What multiplies the residual stream after the MLP."""
        return self.weights.number(f"{layer}.layer_scalar")

    def window(self, layer: str) -> int | None:
        """As in transformers, the last layer has none, whatever `layer_types` says."""
        window = super().window(layer)
        return None if layer_index(layer) == self.config.count("num_hidden_layers") - 1 else window

    def window_period(self) -> int:
        return 6

    def norm(self, name: str, width: int | None = None) -> Norm:
        return Llama.norm(self, name, width)

    def _is_shared(self, layer: str) -> bool:
        return layer_index(layer) >= _first_shared(self.config)

    def _kv_spec(self, layer: str) -> KVSpec:
        config, window = self.config, self.window(layer)
        if config.is_set("per_layer_config"):
            own = self._per_layer.get(layer_index(layer), {})
        elif window is None:
            kv_heads = config.values["num_global_key_value_heads"] if config.flag("attention_k_eq_v") else None
            own = {"num_key_value_heads": kv_heads, "head_dim": config.values["global_head_dim"]}
        else:
            own = {}
        config = config.with_values(own)
        spec = KVSpec(
            config.count("num_key_value_heads", self.kv_heads), config.count("head_dim", self.head_dim), window
        )
        if self.heads % spec.kv_heads:
            raise config.error(f"{spec.kv_heads} KV heads do not divide {self.heads} attention heads")
        return spec

    @cached_property
    def _per_layer(self) -> dict[int, Mapping[str, Any]]:
        """Later releases of transformers write this in place of the two keys for the global layers."""
        listed, count = self.config.section("per_layer_config"), self.config.count("num_hidden_layers")
        for index in listed.values:
            if not (index.isdecimal() and len(index) < 10 and int(index) < count):
                raise listed.error(f"per_layer_config names the layer {reprlib.repr(index)}, and there are {count}")
            for key, value in listed.section(index).values.items():
                if key not in _BY_LAYER and value != self.config.values.get(key, []):
                    raise listed.unsupported(f"per_layer_config.{index}.{key}", value)
        return {int(index): listed.section(index).values for index in listed.values}

    def _rotary(self, spec: KVSpec) -> Rotary:
        key = spec.window is None, spec.head_dim
        if key not in self._rotaries:
            inv_freq, scale = frequencies(local_settings(self.config) if spec.window else self.config, spec.head_dim)
            self._rotaries[key] = Rotary(self.weights.constant(inv_freq), scale)
        return self._rotaries[key]


def _first_shared(config: Config) -> int:
    shared = config.count("num_kv_shared_layers") if config.values["num_kv_shared_layers"] else 0
    return config.count("num_hidden_layers") - shared
