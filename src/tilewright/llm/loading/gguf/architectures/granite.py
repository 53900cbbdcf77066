"""Granite, dense or with experts."""

from tilewright.llm.loading.gguf.architectures.common import Architecture, Values, experts, interleaved_heads
from tilewright.llm.loading.gguf.keys import Keys


def _granite_moe(model: Keys, values: Values) -> Values:
    return _granite(model, values) | experts(model)


def _granite(model: Keys, values: Values) -> Values:
    # A Granite 4 with no Mamba layer still states their sizes. One that had any would leave its tensors unused.
    for size in ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank"):
        model.get(f"ssm.{size}")
    # For Granite, llama.cpp takes this key to say whether positions are rotated at all.
    if not model.flag("rope.scaling.finetuned", True):
        raise model.error(
            f"{model.full('rope.scaling.finetuned')} is false, and a model with no rotation is not supported"
        )
    return {
        "attention_multiplier": model.optional("attention.scale") or values["head_dim"] ** -0.5,
        "embedding_multiplier": model.optional("embedding_scale"),
        "residual_multiplier": model.optional("residual_scale"),
        "logits_scaling": model.optional("logit_scale"),
    }


ARCHITECTURES = {
    "granite": Architecture("granite", _granite, interleaved_heads),
    "granitemoe": Architecture("granitemoe", _granite_moe, interleaved_heads),
}
