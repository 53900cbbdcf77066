"""LFM2 and LFM2-MoE: a short gated convolution in most layers, and attention with normalised heads in the rest."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from tilewright.llm.cache.specs import KVSpec, RecurrentSpec
from tilewright.llm.models.config import Config
from tilewright.llm.models.experts import EXPERT_COUNTS, Sigmoid, read_experts
from tilewright.llm.models.layers import Attention, FeedForward, FusedQKV, GatedMLP, Mixer
from tilewright.llm.models.llama import FULL, Llama, Role, layer_index
from tilewright.llm.models.recurrent import Recurrent, read_conv
from tilewright.ops.mixers import conv_mixer
from tilewright.spec import ceil_div

CONV = "conv"
_ALIASES = {
    "tie_embedding": "tie_word_embeddings",
    "block_ff_dim": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "theta": "rope_theta",
}
# From the code that trained it. They repeat other keys, or only set the first weights.
_LEFT_OVER = (
    "block_dim", "block_norm_eps", "conv_dim", "conv_dim_out", "num_heads", "block_mlp_init_scale",
    "block_out_init_scale", "block_use_xavier_init", "conv_use_xavier_init",
)  # fmt: skip


class LFM2(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Llama.DEFAULTS,
        **dict.fromkeys((*_ALIASES, *_LEFT_OVER, "layer_types", "full_attn_idxs", "conv_bias")),
        "vocab_size": 65536,
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    }
    FIXED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("block_use_swiglu", "use_pos_enc"), (True,)),
        "hidden_act": ("silu",),
        # It names how training laid out the usual MLP.
        "block__name_mlp": ("parallel_mlp_merged",),
    }
    FINAL_NORM = "embedding_norm"

    @classmethod
    def settings(cls, config: Config) -> Config:
        return super().settings(config.with_aliases(_ALIASES))

    def mixer(self, layer: str) -> Mixer:
        config, norm = self.config, self.norm(f"{layer}.operator_norm")
        attends = not config.is_set("full_attn_idxs") or layer_index(layer) in config.integers("full_attn_idxs")
        if self.layer_type(layer, (CONV, FULL), FULL if attends else CONV) == FULL:
            projection = self.qkv_projection(layer, "qkv")
            q_norm, k_norm = (self.norm(f"{layer}.self_attn.{letter}_layernorm", self.head_dim) for letter in "qk")
            out = self.projection({f"{layer}.self_attn.out_proj": self.width}, self.heads * self.head_dim, "out")
            qkv = FusedQKV(projection, self.rotary, q_norm, k_norm)
            return Attention(norm, qkv, out, KVSpec(self.kv_heads, self.head_dim))
        taps = config.count("conv_L_cache")
        conv = read_conv(self.weights, f"{layer}.conv.conv", self.width, taps, config.flag("conv_bias"))
        projection = self.projection({f"{layer}.conv.in_proj": 3 * self.width}, self.width, "recurrent")
        out = self.projection({f"{layer}.conv.out_proj": self.width}, self.width, "recurrent")
        return Recurrent(norm, projection, partial(conv_mixer, conv=conv), out, RecurrentSpec((taps - 1, self.width)))

    def feed_forward(self, layer: str) -> FeedForward:
        name, inner = f"{layer}.feed_forward", self.config.count("intermediate_size")
        if self.config.flag("block_auto_adjust_ff_dim"):
            inner = 2 * inner // 3
            if factor := self.config.optional_number("block_ffn_dim_multiplier"):
                multiple = self.config.count("block_multiple_of")
                inner = ceil_div(int(factor * inner), multiple) * multiple
        gate_up = self.projection({f"{name}.w1": inner, f"{name}.w3": inner}, self.width, "gate_up")
        down = self.projection({f"{name}.w2": self.width}, inner, "down")
        return GatedMLP(self.norm(f"{layer}.ffn_norm"), gate_up, down, "silu")

    def has_bias(self, role: Role) -> bool:
        return role == "recurrent" and self.config.flag("conv_bias")


class LFM2MoE(LFM2):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **LFM2.DEFAULTS,
        **EXPERT_COUNTS,
        "hidden_size": 2048,
        "intermediate_size": 7168,
        "moe_intermediate_size": 1792,
        "block_auto_adjust_ff_dim": False,
        "num_dense_layers": 2,
        "num_experts_per_tok": 4,
        "use_expert_bias": True,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
    }

    def feed_forward(self, layer: str) -> FeedForward:
        config = self.config
        if layer_index(layer) < config.number("num_dense_layers", may_be_zero=True):
            return super().feed_forward(layer)
        sigmoid = Sigmoid(config.number("routed_scaling_factor"), eps=1e-6, has_bias=config.flag("use_expert_bias"))
        return read_experts(
            self, layer, inner_key="moe_intermediate_size", renormalize=config.flag("norm_topk_prob"),
            default_count=32, norm=self.norm(f"{layer}.ffn_norm"), sigmoid=sigmoid,
        )  # fmt: skip
