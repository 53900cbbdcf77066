"""Phi-3, which keeps its fused matrices, may rotate part of a head, and scales only by LongRoPE."""

from tilewright.llm.loading.gguf.architectures.common import (
    Architecture,
    Values,
    listed,
    rotated_fraction,
    trained_length,
)
from tilewright.llm.loading.gguf.keys import Keys

_SHORT_FACTORS, _LONG_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"


def _phi3_rotary(model: Keys, head_dim: int) -> Values:
    rotated = model.count("rope.dimension_count", head_dim)
    rope = {"partial_rotary_factor": rotated_fraction(rotated, head_dim)}
    if not model.tensors.keys() & {_SHORT_FACTORS, _LONG_FACTORS}:
        model.require("rope.scaling.attn_factor", 1)
        model.require("rope.scaling.type", "none")
        return rope
    model.require("rope.scaling.type", "longrope")
    if (short := model.tensors.get(_SHORT_FACTORS)) is None or short.shape != (rotated // 2,):
        raise model.error(f"{_SHORT_FACTORS} must hold {rotated // 2} factors")
    sharpness = model.number("rope.scaling.attn_factor", 1)
    return {**rope, "rope_type": "longrope", "short_factor": listed(short), "attention_factor": sharpness}


def _phi3(model: Keys, _: Values) -> Values:
    """llama.cpp ignores the window, which the model was trained with."""
    window = model.optional("attention.sliding_window")
    return {"sliding_window": window, "original_max_position_embeddings": trained_length(model)}


_NAMES = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
ARCHITECTURES = {
    "phi3": Architecture(
        "phi3", _phi3, names=_NAMES, rotary=_phi3_rotary, rotary_tensors=(_SHORT_FACTORS, _LONG_FACTORS)
    )
}
