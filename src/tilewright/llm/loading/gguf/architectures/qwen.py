"""Qwen 2 and 3."""

from tilewright.llm.loading.gguf.architectures.common import Architecture, Values, experts
from tilewright.llm.loading.gguf.keys import Keys


def _qwen3_vl(model: Keys, _: Values) -> Values:
    # Only images reach these.
    model.get("rope.dimension_sections")
    model.get("n_deepstack_layers")
    return {}


def qwen_experts(model: Keys, values: Values) -> Values:
    layers = range(values["num_hidden_layers"])
    return {
        **experts(model),
        "norm_topk_prob": model.flag("expert_weights_norm", True),
        "moe_intermediate_size": model.count("expert_feed_forward_length"),
        "mlp_only_layers": [index for index in layers if f"blk.{index}.ffn_down.weight" in model.tensors],
    }


ARCHITECTURES = {
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", qwen_experts),
    "qwen3vl": Architecture("qwen3_vl_text", _qwen3_vl),
}
