"""LFM2 and LFM2-MoE."""

from functools import partial

from tilewright.llm.loading.gguf.architectures.common import (
    Architecture,
    Values,
    experts,
    has_tensor,
    recurrent_parts,
)
from tilewright.llm.loading.gguf.keys import Keys
from tilewright.llm.models.lfm2 import CONV
from tilewright.llm.models.llama import FULL

_NAMES = {
    "attn_norm": "operator_norm",
    "attn_output": "self_attn.out_proj",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_up": "feed_forward.w3",
    "ffn_down": "feed_forward.w2",
}
# The converter gives the last norm the name that other architectures have for the embedding's.
_OUTER_NAMES = {"token_embd_norm": "model.embedding_norm", "output_norm": "model.embedding_norm"}


def _lfm2(model: Keys, values: Values) -> Values:
    layers = range(values["num_hidden_layers"])
    return {
        "layer_types": [CONV if f"blk.{index}.shortconv.conv.weight" in model.tensors else FULL for index in layers],
        "conv_L_cache": model.count("shortconv.l_cache"),
        "conv_bias": has_tensor(model, "shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }


def _lfm2_moe(model: Keys, values: Values) -> Values:
    model.require("expert_gating_func", 2)
    return {
        **_lfm2(model, values),
        **experts(model),
        "moe_intermediate_size": model.count("expert_feed_forward_length"),
        "num_dense_layers": model.optional("leading_dense_block_count") or 0,
        "use_expert_bias": has_tensor(model, "exp_probs_b.bias"),
        "routed_scaling_factor": model.optional("expert_weights_scale") or 1,
        "norm_topk_prob": model.flag("expert_weights_norm", True),
    }


_architecture = partial(Architecture, undo=recurrent_parts, names=_NAMES, outer_names=_OUTER_NAMES)
ARCHITECTURES = {"lfm2": _architecture("lfm2", _lfm2), "lfm2moe": _architecture("lfm2_moe", _lfm2_moe)}
