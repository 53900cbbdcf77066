"""Adds Tilewright to transformers' own lists of implementations."""

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

from tilewright.hf.attention import attend
from tilewright.hf.experts import mix_experts
from tilewright.hf.masks import describe_mask

NAME = "tilewright"


def register() -> None:
    """Let any model choose `attn_implementation="tilewright"` and `experts_implementation="tilewright"`."""
    AttentionInterface.register(NAME, attend)
    # Without one, transformers drops the padding mask and says nothing.
    AttentionMaskInterface.register(NAME, describe_mask)
    ExpertsInterface.register(NAME, mix_experts)
