"""Llama 1 to 3, SmolLM and their kin, and the base of every other family."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

from tilewright.llm.config import Config
from tilewright.llm.layers import QKV, Attention, Decoder, Experts, FusedQKV, GatedMLP, Projection, Rotary
from tilewright.llm.rotary import frequencies
from tilewright.llm.weights import Weights
from tilewright.ops.norm.contract import Norm
from tilewright.spec import Tensor

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}


class Llama:
    """Builds a `Decoder`. `layer` is the start of a layer's tensor names, such as "model.layers.0"."""

    # What transformers assumes for a key that config.json leaves out.
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
    }

    def __init__(self, config: Config, weights: Weights) -> None:
        self.config, self.weights = config, weights
        self.width, self.heads = config.count("hidden_size"), config.count("num_attention_heads")
        self.kv_heads = config.count("num_key_value_heads", self.heads)
        self.head_dim = config.count("head_dim", self.width // self.heads)
        self.activation = _ACTIVATIONS[config.choice("hidden_act", _ACTIVATIONS, "activation")]
        if self.heads % self.kv_heads:
            raise config.error(f"{self.kv_heads} key-value heads do not divide {self.heads} attention heads")

    def decoder(self) -> Decoder:
        embedding = self.weights.tensor(_EMBEDDING, (self.config.count("vocab_size"), self.width))
        names = (f"model.layers.{index}" for index in range(self.config.count("num_hidden_layers")))
        layers = [(self.attention(layer), self.feed_forward(layer)) for layer in names]
        return Decoder(embedding, layers, self.norm("model.norm"), self._head(embedding), self.kv_heads, self.head_dim)

    def attention(self, layer: str) -> Attention:
        qkv = self.qkv(f"{layer}.self_attn")
        out = self.projection({f"{layer}.self_attn.o_proj": self.width}, self.heads * self.head_dim, "attention_bias")
        return Attention(self.norm(f"{layer}.input_layernorm"), qkv, out, self.window())

    def qkv(self, prefix: str) -> QKV:
        return FusedQKV(self.qkv_projection(prefix, "qkv"), self.rotary)

    def window(self) -> int | None:
        return None

    def feed_forward(self, layer: str) -> GatedMLP | Experts:
        inner = self.config.count("intermediate_size")
        gate_up = self.projection(
            {f"{layer}.mlp.{name}_proj": inner for name in ("gate", "up")}, self.width, "mlp_bias"
        )
        down = self.projection({f"{layer}.mlp.down_proj": self.width}, inner, "mlp_bias")
        return GatedMLP(self.norm(f"{layer}.post_attention_layernorm"), gate_up, down, self.activation)

    @cached_property
    def rotary(self) -> Rotary:
        inv_freq, scale = frequencies(self.config, self.head_dim)
        return Rotary(self.weights.constant(inv_freq), scale)

    def norm(self, name: str, width: int | None = None) -> Norm:
        weight = self.weights.tensor(f"{name}.weight", (width or self.width,))
        return Norm(weight, self.config.number("rms_norm_eps", may_be_zero=True))

    def qkv_projection(self, prefix: str, letters: str) -> Projection:
        heads = {f"{prefix}.{letter}_proj": self.heads if letter == "q" else self.kv_heads for letter in letters}
        return self.projection({name: n * self.head_dim for name, n in heads.items()}, self.width, "attention_bias")

    def projection(self, outputs: Mapping[str, int], inputs: int, bias_flag: str) -> Projection:
        """The linear layers in `outputs`, stacked so that one product computes them all."""
        total = sum(outputs.values())
        weight = self.weights.joined([(f"{name}.weight", (n, inputs)) for name, n in outputs.items()], (total, inputs))
        if not self.config.flag(bias_flag):
            return Projection(weight, None)
        return Projection(
            weight, self.weights.joined([(f"{name}.bias", (n,)) for name, n in outputs.items()], (total,))
        )

    def _head(self, embedding: Tensor) -> Tensor:
        # As in transformers, a stored head that differs from the embedding overrides the flag.
        is_tied = self.config.flag("tie_word_embeddings")
        if is_tied and (not self.weights.has(_HEAD) or self.weights.repeats(_HEAD, _EMBEDDING)):
            return embedding
        return self.weights.tensor(_HEAD, (self.config.count("vocab_size"), self.width))
