"""Granite 4: Granite with Mamba-2 in some layers, perhaps no RoPE, and an MLP that may have experts beside it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from tilewright.llm.models.experts import read_experts
from tilewright.llm.models.granite import Granite
from tilewright.llm.models.layers import QKV, FeedForward, FusedQKV, GatedMLP, Mixer
from tilewright.llm.models.llama import FULL, LINEAR, Role
from tilewright.llm.models.recurrent import read_mamba, read_sizes


class GraniteHybrid(Granite):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Granite.DEFAULTS,
        **dict.fromkeys(("layer_types", "position_embedding_type", "time_step_limit", "mamba_proj_bias")),
        **dict.fromkeys(("mamba_d_head", "mamba_chunk_size")),  # the first follows from the rest
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": 1024,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": True,
    }
    FIXED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "position_embedding_type": ("rope", "nope"),
        "normalization_function": ("rmsnorm",),
        "hidden_act": ("silu", "swish"),
    }

    def mixer(self, layer: str) -> Mixer:
        if self.layer_type(layer, (LINEAR, FULL, "mamba", "attention"), LINEAR) in (FULL, "attention"):
            return self.attention(layer)
        config, heads = self.config, self.config.count("mamba_n_heads")
        dim = round(config.number("mamba_expand") * self.width) // heads
        size = read_sizes(config, config.count("mamba_n_groups"), heads, config.count("mamba_d_state"), dim)
        taps, has_bias = config.count("mamba_d_conv"), config.flag("mamba_conv_bias")
        mamba = read_mamba(self, f"{layer}.mamba", self.norm(f"{layer}.input_layernorm"), size, taps, has_bias)
        return replace(mamba, out_scale=config.number("residual_multiplier", 1))

    def qkv(self, layer: str) -> QKV:
        projection, rotates = self.qkv_projection(layer, "qkv"), self.config.values["position_embedding_type"] == "rope"
        return FusedQKV(projection, self.rotary if rotates else self.no_rotary)

    def feed_forward(self, layer: str) -> FeedForward:
        config = self.config
        scale, inner = config.number("residual_multiplier", 1), config.values["shared_intermediate_size"]
        if config.values["num_local_experts"]:
            experts = read_experts(
                self, layer, inner_key="intermediate_size", renormalize=True, default_count=8,
                shared_inner=inner and config.count("shared_intermediate_size"),
            )  # fmt: skip
            return replace(experts, out_scale=scale)
        # A GGUF holds it as any other MLP.
        if not inner or self.weights.has(f"{layer}.mlp.down_proj.weight"):
            return super().feed_forward(layer)
        inner = config.count("shared_intermediate_size")
        gate_up = self.projection({f"{layer}.shared_mlp.input_linear": 2 * inner}, self.width, "gate_up")
        down = self.projection({f"{layer}.shared_mlp.output_linear": self.width}, inner, "down")
        return GatedMLP(self.norm(f"{layer}.post_attention_layernorm"), gate_up, down, "silu", out_scale=scale)

    def has_bias(self, role: Role) -> bool:
        return self.config.flag("mamba_proj_bias") if role == "recurrent" else super().has_bias(role)
