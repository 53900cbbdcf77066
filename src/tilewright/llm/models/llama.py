"""Llama 1 to 3, SmolLM and their kin, and the base of every other family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np

from tilewright.llm.cache.specs import KVSpec
from tilewright.llm.models.config import Config
from tilewright.llm.models.layers import (
    QKV,
    Attention,
    Decoder,
    FeedForward,
    FusedQKV,
    GatedMLP,
    Mixer,
    Part,
    Projection,
    Rotary,
)
from tilewright.llm.models.rotary import frequencies, rotated_channels
from tilewright.ops.norm.contract import Norm
from tilewright.spec import Shape, Tensor

Role = Literal["qkv", "out", "gate_up", "down", "recurrent"]

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_python": "gelu",
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"), "gelu_tanh"),
    "quick_gelu": "quick_gelu",
}


def layer_index(layer: str) -> int:
    return int(layer.rpartition(".")[2])


class Weights(ABC):
    """Hands a family its arrays, by the names that transformers gives a checkpoint's tensors."""

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def joined(self, parts: Iterable[Part], shape: Shape, gated: bool = False) -> Tensor:
        """One array of `shape`, filled with the parts end to end. A matrix, or a stack of them, may be `Quantized`."""

    @abstractmethod
    def constant(self, values: np.ndarray) -> Tensor:
        """A computed array, which keeps its own dtype."""

    @abstractmethod
    def computed(
        self, name: str, shape: Shape, compute: Callable[[np.ndarray], np.ndarray] = np.asarray, dtype: str = "float32"
    ) -> Tensor:
        """A small tensor, as `compute` rearranges its float32 values on the host, in `dtype` whatever the model's."""

    def reordered(self, parts: Iterable[Part], shape: Shape, gated: bool) -> tuple[Tensor, Tensor | None]:
        """As `joined`, but free to reorder the matrix's columns. If it does, it also gives each one's first place."""
        return self.joined(parts, shape, gated), None

    def number(self, name: str) -> float:
        """The value of a tensor of shape (1,), or 1 where no values are read."""
        self.computed(name, (1,))
        return 1.0

    def ignore(self, *prefixes: str) -> None:
        """The checkpoint may hold tensors under these that the model does not use."""
        return

    def tensor(self, name: str, shape: Shape) -> Tensor:
        return self.joined([(name, shape)], shape)

    def linear(self, name: str, shape: Shape) -> Projection:
        """The module `name`, which has no bias."""
        whole = f"{name}.weight", shape
        return Projection(self.tensor(*whole), None, parts=(whole,))

    def first_of(self, *names: str) -> str:
        """The name that this checkpoint uses, among those that writers give one tensor."""
        return next(filter(self.has, names), names[0])

    def repeats(self, name: str, original: str) -> bool:
        """Whether `name` is a second copy of `original`, which then stands for both."""
        return False


class Llama:
    """Builds a `Decoder`. `layer` is the start of a layer's tensor names, such as "model.layers.0"."""

    # Every key of config.json that the family reads, with what transformers assumes if it is left out.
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
        **dict.fromkeys(("num_key_value_heads", "head_dim", "tie_word_embeddings", "attention_bias", "mlp_bias")),
        **dict.fromkeys(("rope_parameters", "rope_scaling", "partial_rotary_factor")),
        "original_max_position_embeddings": None,
    }
    # Keys that describe a variant, with the only values that the family computes.
    FIXED: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    # The starts of the names of tensors that text does not need.
    IGNORED: ClassVar[tuple[str, ...]] = ()
    # The names that writers give the decoder and the head.
    ROOTS: ClassVar[tuple[str, ...]] = ("model",)
    HEADS: ClassVar[tuple[str, ...]] = ("lm_head.weight",)
    EMBEDDING, FINAL_NORM = "embed_tokens", "norm"

    @classmethod
    def settings(cls, config: Config) -> Config:
        """`config` in the form that the family reads, with its defaults."""
        return config.with_defaults(cls.DEFAULTS)

    def __init__(self, config: Config, weights: Weights) -> None:
        self.config, self.weights = config, weights
        self.width, self.heads = config.count("hidden_size"), config.count("num_attention_heads")
        self.kv_heads = config.count("num_key_value_heads", self.heads)
        self.head_dim = config.count("head_dim", self.width // self.heads)
        self.activation = _ACTIVATIONS[config.choice("hidden_act", _ACTIVATIONS, "activation")]
        if self.heads % self.kv_heads:
            raise config.error(f"{self.kv_heads} KV heads do not divide {self.heads} attention heads")

    @cached_property
    def root(self) -> str:
        return self.weights.first_of(*(f"{root}.{self.FINAL_NORM}.weight" for root in self.ROOTS)).rsplit(".", 2)[0]

    def decoder(self) -> Decoder:
        root = self.root
        # Of two tied tensors, safetensors' own `save_model` keeps the head.
        heads = self.HEADS if self.config.flag("tie_word_embeddings") else ()
        table = self.weights.first_of(f"{root}.{self.EMBEDDING}.weight", *heads)
        embedding = self.weights.tensor(table, (self.config.count("vocab_size"), self.width))
        return Decoder(embedding, self.layers(), self.norm(f"{root}.{self.FINAL_NORM}"), self._head(table, embedding))

    def layers(self) -> list[tuple[Mixer, FeedForward]]:
        names = (f"{self.root}.layers.{index}" for index in range(self.config.count("num_hidden_layers")))
        return [(self.mixer(layer), self.feed_forward(layer)) for layer in names]

    def mixer(self, layer: str) -> Mixer:
        return self.attention(layer)

    def attention(self, layer: str) -> Attention:
        qkv = self.qkv(layer)
        out = self.projection({f"{layer}.self_attn.o_proj": self.width}, self.heads * self.head_dim, "out")
        state = KVSpec(self.kv_heads, self.head_dim, self.window(layer))
        return Attention(self.norm(f"{layer}.input_layernorm"), qkv, out, state)

    def qkv(self, layer: str) -> QKV:
        return FusedQKV(self.qkv_projection(layer, "qkv"), self.rotary)

    def window(self, layer: str) -> int | None:
        return None

    def has_bias(self, role: Role) -> bool:
        return self.config.flag("mlp_bias" if role in ("gate_up", "down") else "attention_bias")

    def is_sliding(self, layer: str, unlisted: bool) -> bool:
        """What `layer_types` says, or `unlisted` in a file from before that key."""
        return self.layer_type(layer, (SLIDING, FULL), SLIDING if unlisted else FULL) == SLIDING

    def layer_type(self, layer: str, known: Collection[str], unlisted: str, key: str = "layer_types") -> str:
        types, count = self.config.values.get(key), self.config.count("num_hidden_layers")
        if types is None:
            return unlisted
        if not isinstance(types, list) or len(types) != count:
            raise self.config.error(f"{key} must list the type of each of the {count} layers")
        listed = self.config.with_values({key: types[layer_index(layer)]})
        return listed.choice(key, known, "layer type")

    def head_norms(self, layer: str) -> tuple[Norm, Norm]:
        """Those of each head of the queries and of the keys."""
        q_norm, k_norm = (self.norm(f"{layer}.self_attn.{letter}_norm", self.head_dim) for letter in "qk")
        return q_norm, k_norm

    def feed_forward(self, layer: str) -> FeedForward:
        return self.mlp(layer, "post_attention_layernorm")

    def mlp(self, layer: str, norm_name: str, inner: int | None = None) -> GatedMLP:
        inner = inner or self.config.count("intermediate_size")
        gate_up = self.gate_up_projection(layer, inner)
        down = self.projection({f"{layer}.mlp.down_proj": self.width}, inner, "down")
        return GatedMLP(self.norm(f"{layer}.{norm_name}"), gate_up, down, self.activation)

    @cached_property
    def rotary(self) -> Rotary:
        return self.rotary_for(self.config)

    @cached_property
    def no_rotary(self) -> Rotary:
        """An angle of zero changes nothing, and lets every layer share one kernel."""
        return Rotary(self.weights.constant(np.zeros(self.head_dim // 2, np.float32)), scale=1.0)

    def rotary_for(self, config: Config) -> Rotary:
        inv_freq, scale = frequencies(config, rotated_channels(config, self.head_dim))
        return Rotary(self.weights.constant(inv_freq), scale)

    def norm(self, name: str, width: int | None = None) -> Norm:
        weight = self.weights.tensor(f"{name}.weight", (width or self.width,))
        return Norm(weight, self.config.number("rms_norm_eps", may_be_zero=True))

    def qkv_projection(self, layer: str, letters: str) -> Projection:
        heads = {letter: self.heads if letter == "q" else self.kv_heads for letter in letters}
        outputs = {f"{layer}.self_attn.{letter}_proj": count * self.head_dim for letter, count in heads.items()}
        return self.projection(outputs, self.width, "qkv")

    def gate_up_projection(self, layer: str, inner: int) -> Projection:
        return self.projection({f"{layer}.mlp.{name}_proj": inner for name in ("gate", "up")}, self.width, "gate_up")

    def projection(self, outputs: Mapping[str, int], inputs: int, role: Role) -> Projection:
        """The linear layers in `outputs`, stacked so that one matmul computes them all."""
        total = sum(outputs.values())
        parts = [(f"{name}.weight", (n, inputs)) for name, n in outputs.items()]
        weight, order = self.weights.reordered(parts, (total, inputs), gated=role == "gate_up")
        biases = [(f"{name}.bias", (n,)) for name, n in outputs.items()]
        bias = self.weights.joined(biases, (total,)) if self.has_bias(role) else None
        return Projection(weight, bias, order, tuple(parts))

    def _head(self, table: str, embedding: Tensor) -> Tensor:
        # As in transformers, a stored head that differs from the embedding overrides the flag.
        head, is_tied = self.weights.first_of(*self.HEADS), self.config.flag("tie_word_embeddings")
        if is_tied and (head == table or not self.weights.has(head) or self.weights.repeats(head, table)):
            return embedding
        return self.weights.tensor(head, (self.config.count("vocab_size"), self.width))
