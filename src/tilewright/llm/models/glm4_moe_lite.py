"""GLM-4.7-Flash: DeepSeek-V3 in other sizes, with a list of its dense layers."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tilewright.llm.models.deepseek_v3 import DeepSeekV3


class GLM4MoELite(DeepSeekV3):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **DeepSeekV3.DEFAULTS,
        "vocab_size": 154880,
        "hidden_size": 2048,
        "intermediate_size": 10240,
        "num_hidden_layers": 47,
        "num_attention_heads": 20,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "first_k_dense_replace": 1,
        "mlp_layer_types": None,
        "moe_intermediate_size": 1536,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
    }

    def is_dense(self, layer: str) -> bool:
        unlisted = "dense" if super().is_dense(layer) else "sparse"
        return self.layer_type(layer, ("dense", "sparse"), unlisted, key="mlp_layer_types") == "dense"
