"""Nemotron-H and Nemotron 3: a list of blocks, each of Mamba-2, attention with no RoPE, an ungated MLP, or experts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from tilewright.llm.cache.specs import KVSpec
from tilewright.llm.models.config import Config
from tilewright.llm.models.experts import grouped_sigmoid, read_experts
from tilewright.llm.models.layers import (
    Attention,
    FeedForward,
    FusedQKV,
    Mixer,
    Projection,
    add_to_residual,
    project_residual,
)
from tilewright.llm.models.llama import FULL, LINEAR, Llama, Role
from tilewright.llm.models.recurrent import read_mamba, read_sizes
from tilewright.ops.norm.contract import Norm
from tilewright.spec import Tensor

_BLOCKS = {"M": LINEAR, "mamba": LINEAR, LINEAR: LINEAR, "*": FULL, "attention": FULL, FULL: FULL}
_BLOCKS |= {"-": "mlp", "mlp": "mlp", "E": "moe", "moe": "moe"}
_ALIASES = {
    "layer_norm_epsilon": "rms_norm_eps",
    "mlp_hidden_act": "hidden_act",
    "attention_head_dim": "head_dim",
    "layers_block_type": "layer_types",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
}
# They set the first weights or a way of computing, or repeat other keys.
_LEFT_OVER = (
    "expand", "chunk_size", "time_step_min", "time_step_max", "time_step_floor", "time_step_rank", "mamba_expand",
    "mamba_chunk_size", "mamba_dt_min", "mamba_dt_max", "mamba_dt_init_floor", "mamba_state_dim", "mamba_num_groups",
    "mamba_proj_bias", "rescale_prenorm_residual", "residual_in_fp32", "num_logits_to_keep", "n_shared_experts",
    "moe_shared_expert_overlap", "norm_eps", "num_query_groups",
)  # fmt: skip
_SIZES = {"n_groups": 8, "mamba_num_heads": 128, "ssm_state_size": 128, "mamba_head_dim": 64}


@dataclass(frozen=True)
class _MLP:
    norm: Norm
    up: Projection
    down: Projection
    activation: str

    def __call__(self, x: Tensor) -> Tensor:
        return add_to_residual(x, project_residual(x, self.norm, self.up, activation=self.activation), self.down, None)


@dataclass(frozen=True)
class _Chain:
    """The blocks between one that looks at earlier tokens and the next."""

    blocks: list[FeedForward] = field(default_factory=list)

    def __call__(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return x


class NemotronH(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Llama.DEFAULTS,
        **dict.fromkeys((*_ALIASES, *_LEFT_OVER, "layer_types", "time_step_limit", "use_bias", "moe_latent_size")),
        **dict.fromkeys(("n_routed_experts", "num_local_experts", "n_group", "topk_group", "routed_scaling_factor")),
        **_SIZES,
        "hybrid_override_pattern": "ME*-",
        "vocab_size": 131072,
        "intermediate_size": 21504,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "hidden_act": "relu2",
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
    }
    FIXED: ClassVar[Mapping[str, tuple[Any, ...]]] = {"mamba_hidden_act": ("silu", "swish")}
    IGNORED = ("mtp.",)
    ROOTS = ("backbone", "model")
    EMBEDDING, FINAL_NORM = "embeddings", "norm_f"

    @classmethod
    def settings(cls, config: Config) -> Config:
        config = super().settings(config.with_aliases(_ALIASES))
        listed = config.values["layer_types"] or config.values["hybrid_override_pattern"]
        if not isinstance(listed, str | list):
            raise config.error("layers_block_type must be a list, and hybrid_override_pattern a string")
        named = (config.with_values({"block": each}).choice("block", _BLOCKS, "type of block") for each in listed)
        types = [_BLOCKS[name] for name in named]
        if types[:1] not in ([LINEAR], [FULL]):
            raise config.error("the first block must be Mamba-2 or attention")
        return config.with_values({"layer_types": types, "num_hidden_layers": len(types)})

    def layers(self) -> list[tuple[Mixer, FeedForward]]:
        layers = list[tuple[Mixer, _Chain]]()
        for index, kind in enumerate(self.config.values["layer_types"]):
            layer = f"{self.root}.layers.{index}"
            name, norm = f"{layer}.mixer", self.norm(f"{layer}.norm")
            if kind in (LINEAR, FULL):
                layers.append(((self._attention if kind == FULL else self._mamba)(name, norm), _Chain()))
            else:
                layers[-1][1].blocks.append(self._mlp(name, norm) if kind == "mlp" else self._experts(layer, norm))
        return list(layers)

    def has_bias(self, role: Role) -> bool:
        return role not in ("qkv", "out") and self.config.flag("use_bias" if role == "recurrent" else "mlp_bias")

    def _mamba(self, name: str, norm: Norm) -> Mixer:
        size, taps = read_sizes(self.config, *map(self.config.count, _SIZES)), self.config.count("conv_kernel")
        return read_mamba(self, name, norm, size, taps, self.config.flag("use_conv_bias"))

    def _attention(self, name: str, norm: Norm) -> Mixer:
        heads = {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads}
        qkv = self.projection({f"{name}.{x}_proj": n * self.head_dim for x, n in heads.items()}, self.width, "qkv")
        out = self.projection({f"{name}.o_proj": self.width}, self.heads * self.head_dim, "out")
        return Attention(norm, FusedQKV(qkv, self.no_rotary), out, KVSpec(self.kv_heads, self.head_dim))

    def _mlp(self, name: str, norm: Norm) -> FeedForward:
        inner = self.config.count("intermediate_size")
        up = self.projection({f"{name}.up_proj": inner}, self.width, "gate_up")
        return _MLP(norm, up, self.projection({f"{name}.down_proj": self.width}, inner, "down"), self.activation)

    def _experts(self, layer: str, norm: Norm) -> FeedForward:
        config = self.config
        return read_experts(
            self, layer, inner_key="moe_intermediate_size", renormalize=config.flag("norm_topk_prob"), default_count=8,
            norm=norm, sigmoid=grouped_sigmoid(config), gated=False, latent=config.optional_count("moe_latent_size"),
            shared_inner=config.count("moe_shared_expert_intermediate_size"),
        )  # fmt: skip
