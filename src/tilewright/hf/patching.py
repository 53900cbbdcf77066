"""`patch` and `unpatch`."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from tilewright.hf import configs, layers
from tilewright.hf.experts import experts_obstacle
from tilewright.hf.families import FAMILIES, Part, known_parts
from tilewright.hf.interfaces import register
from tilewright.hf.loss import head_forward, loss_obstacle
from tilewright.hf.report import PatchReport
from tilewright.hf.stock import activation_of
from tilewright.hf.swap import signature_of, swap, swap_obstacle, unswap

# By a class's name, less its family's: the forward method, and what the report calls it.
_SWAPS: dict[str, tuple[Callable[..., Any], str]] = {
    "RMSNorm": (layers.norm_forward, "tw.rms_norm"),
    "MLP": (layers.gate_forward, "tw.gated"),
    "RotaryEmbedding": (layers.rotary_forward, "frequencies for tw.rope"),
    "Attention": (layers.attention_forward, "tw.rope"),
}
_HEADS = ("ForCausalLM", "ForConditionalGeneration")


def patch(model: nn.Module, *, fused_loss: bool = True) -> PatchReport:
    """Run this one model on Tilewright's kernels, in place. It may be wrapped, as by PEFT.

    With `fused_loss`, a call in training mode with labels gives `logits=None`. A second `patch` replaces the first.
    """
    _require_module("patch", model)
    register()
    unpatch(model)
    report, parts = PatchReport(), known_parts(model)
    owners = _outermost_models(model)
    if not owners or not any(part.role == "Attention" for part in parts):
        report.skipped["model"] = f"unknown architecture {type(model).__name__}; patch knows {', '.join(FAMILIES)}"
        warnings.warn(f"tw.hf.patch changed nothing: {report.skipped['model']}", stacklevel=2)
        return report

    for part in parts:
        if part.role in _SWAPS:
            _swap_layer(part, report)
        elif _is_decoder(part) and not swap_obstacle(part):
            swap(part, layers.decoder_forward)
    for owner in owners:
        _choose_implementations(owner, report)
    report.skipped["loss"] = "the model has no known language-model head" if fused_loss else "fused_loss is False"
    for part in parts:
        if fused_loss and part.role in _HEADS:
            _swap_head(part, report)
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel) and not known_parts(module):
            report.skipped[name] = f"unknown architecture {type(module).__name__}"
    return report


def unpatch(model: nn.Module) -> None:
    """Undo `patch`. A model that is not patched is left as it is."""
    _require_module("unpatch", model)
    for module in model.modules():
        unswap(module)
        configs.restore(module)


def _require_module(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"tw.hf.{function}: model must be a torch module, got {type(model).__name__}")


def _outermost_models(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, PreTrainedModel):
        return [module]
    return [model for child in module.children() for model in _outermost_models(child)]


def _is_decoder(part: Part) -> bool:
    return hasattr(part.module, "rotary_emb")


def _swap_layer(part: Part, report: PatchReport) -> None:
    reason = swap_obstacle(part)
    if part.role == "MLP" and activation_of(part.module) is None:
        reason = f"the kernels have no {type(part.module.act_fn).__name__}"
    if reason:
        report.skipped[part.name] = reason
    else:
        forward, report.swapped[part.name] = _SWAPS[part.role]
        swap(part, forward)


def _choose_implementations(model: nn.Module, report: PatchReport) -> None:
    for part in known_parts(model):
        if part.role == "Attention":
            if part.module.config.output_attentions:
                report.skipped["attention"] = "the config sets output_attentions, and the kernels store no weights"
                continue
            configs.choose(model, part.module, "attn")
            report.swapped["attention"] = "tw.attention and tw.attention_packed"
            if part.module.attention_dropout:
                report.skipped["attention in training"] = "the kernels have no attention dropout"
        elif _is_decoder(part) and not part.module.config.output_attentions:
            # It makes the mask, and layers that were copied, as by PEFT, no longer share its config.
            configs.choose(model, part.module, "attn")
        elif part.role == "Experts":
            if reason := swap_obstacle(part) or experts_obstacle(part.module):
                report.skipped["experts"] = reason
                continue
            configs.choose(model, part.module, "experts")
            report.swapped["experts"] = "tw.moe"


def _swap_head(part: Part, report: PatchReport) -> None:
    if reason := swap_obstacle(part) or loss_obstacle(part.module):
        report.skipped["loss"] = reason
    else:
        swap(part, head_forward, list(signature_of(part).parameters).index("labels"))
        report.skipped.pop("loss", None)
        report.swapped["loss"] = "tw.linear_cross_entropy"
