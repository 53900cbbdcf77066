"""`patch`, `unpatch` and `register`.

A patch sets forward methods on one model's modules, and names our attention and experts in a copy of its config.
Classes and other models are left alone.
"""

import copy
import inspect
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from tilewright.hf import experts, layers, recurrent, rotary
from tilewright.hf.attention import attend
from tilewright.hf.families import FAMILIES, Part, known_parts
from tilewright.hf.loss import head_forward, loss_obstacle
from tilewright.hf.masks import describe_mask
from tilewright.hf.stock import IMPLEMENTATION, OURS, activation_of, forward_slot, has_hooks, is_altered, is_only_ours
from tilewright.ops.attention.contract import MAX_DIM
from tilewright.ops.moe.contract import MAX_KERNEL_EXPERTS
from tilewright.ops.scan.contract import MAX_KEY_DIM

_MAMBA = recurrent.mamba_forward, "tw.causal_conv and Mamba-2's scan"
# By a part's role: the forward method, and what the report calls it.
_SWAPS: dict[str, tuple[Callable[..., Any], str]] = {
    "RMSNorm": (layers.norm_forward, "tw.rms_norm"),
    "RMSNormGated": (recurrent.gated_norm_forward, "tw.rms_norm and tw.gated"),
    "MLP": (layers.gate_forward, "tw.gated"),
    "GatedDeltaNet": (recurrent.delta_forward, "tw.causal_conv and tw.gated_delta_rule"),
    "MambaLayer": _MAMBA,
    "Mamba2Mixer": _MAMBA,
    "ShortConv": (recurrent.conv_forward, "tw.causal_conv"),
    "TopkRouter": (experts.grouped_router_forward, "tw.moe_route"),
}
_RECURRENT = ("GatedDeltaNet", "MambaLayer", "Mamba2Mixer", "ShortConv")
_HEADS = ("ForCausalLM", "ForConditionalGeneration")
_STORES_WEIGHTS = "the config sets output_attentions, and the kernels store no weights"
# Other attributes that a patch adds to a module.
_REPLICATE, _RECORD = "_replicate_for_data_parallel", "_tilewright_configs"


@dataclass
class PatchReport:
    """By a module's name, or by "attention", "experts", "loss" or "model": what now runs it, or why nothing does."""

    swapped: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = []
        for verb, entries in ("swapped", self.swapped), ("skipped", self.skipped):
            alike = Counter((re.sub(r"\.\d+\b", ".*", name), text) for name, text in entries.items())
            lines += [f"{verb} {name}{f' ({count})' * (count > 1)}: {text}" for (name, text), count in alike.items()]
        return "\n".join(lines)


def register() -> None:
    """Let any model choose `attn_implementation="tilewright"` and `experts_implementation="tilewright"`."""
    AttentionInterface.register(IMPLEMENTATION, attend)
    # Without one, transformers drops the padding mask and says nothing.
    AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
    ExpertsInterface.register(IMPLEMENTATION, experts.experts_forward)


def patch(model: nn.Module, *, fused_loss: bool = True) -> PatchReport:
    """Run this one model on Tilewright's kernels, in place. It may be wrapped, as by PEFT.

    With `fused_loss`, a call in training mode with labels gives `logits=None`. A second `patch` replaces the first.
    """
    _require_module("patch", model)
    register()
    unpatch(model)
    report, parts = PatchReport(), known_parts(model)
    owners = _outermost_models(model)
    if not owners or not any(part.role == "Attention" or _is_decoder(part) for part in parts):
        report.skipped["model"] = f"unknown architecture {type(model).__name__}; patch knows {', '.join(FAMILIES)}"
        warnings.warn(f"tw.hf.patch changed nothing: {report.skipped['model']}", stacklevel=2)
        return report

    for part in parts:
        _swap_leaf(part, report)
    for part in parts:
        if part.role == "DecoderLayer":
            _swap_layer(part, report)
        elif _is_decoder(part):
            modules = set(part.module.modules())
            inside = [each for each in parts if each.module in modules]
            _swap_rope(inside, report)
            _swap_decoder(part, inside, report)
    for owner in owners:
        _choose_implementations(owner, report)
    report.skipped["loss"] = "the model has no known language-model head" if fused_loss else "fused_loss is False"
    for part in parts:
        if fused_loss and part.role in _HEADS:
            _swap_head(part, report)
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel) and not any(OURS in vars(each) for each in module.modules()):
            report.skipped.setdefault(name, f"unknown architecture {type(module).__name__}")
    return report


def unpatch(model: nn.Module) -> None:
    """Undo `patch`. A model that is not patched is left as it is."""
    _require_module("unpatch", model)
    for module in model.modules():
        _unswap(module)
        _restore_configs(module)


def _require_module(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"tw.hf.{function}: model must be a torch module, got {type(model).__name__}")


def _outermost_models(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, PreTrainedModel):
        return [module]
    return [model for child in module.children() for model in _outermost_models(child)]


def _is_decoder(part: Part) -> bool:
    return part.role == "Model" and hasattr(part.module, "layers")


def _try_swap(part: Part, report: PatchReport, forward: Callable[..., Any], op: str, reason: str | None) -> None:
    if reason := _swap_obstacle(part) or reason:
        report.skipped[part.name] = reason
    else:
        report.swapped[part.name] = op
        _swap(part, forward)


def _swap_leaf(part: Part, report: PatchReport) -> None:
    if part.role == "TopKRouter" and part.family.prefix == "Lfm2Moe":
        _try_swap(part, report, experts.router_forward, "tw.moe_route", _kernel_obstacle(part))
    # gpt-oss's MLP is a block of experts, and Nemotron's has no gate.
    elif part.role in _SWAPS and (part.role != "MLP" or layers.mlp_parts(part.module)):
        _try_swap(part, report, *_SWAPS[part.role], _kernel_obstacle(part))


def _kernel_obstacle(part: Part) -> str | None:
    module = part.module
    if part.role == "MLP" and (parts := layers.mlp_parts(module)):
        if isinstance(act_fn := parts[1], nn.Module) and is_altered(act_fn):
            return "its activation has hooks or a replaced forward method"
        return None if activation_of(act_fn) else f"the kernels have no {type(act_fn).__name__}"
    if (activation := getattr(module, "activation", "silu")) not in ("silu", "swish"):
        return f"the kernels' recurrent layers have no {activation}"
    if max(getattr(module, "head_k_dim", 0), getattr(module, "ssm_state_size", 0)) > MAX_KEY_DIM:
        return f"the kernels' states have up to {MAX_KEY_DIM} rows"
    if getattr(module, "num_experts", 0) > MAX_KERNEL_EXPERTS:
        return f"the kernels take up to {MAX_KERNEL_EXPERTS} experts"
    return None


def _swap_rope(parts: list[Part], report: PatchReport) -> None:
    """A decoder's frequencies and its attention are of use only together."""
    table = next((part for part in parts if part.role == "RotaryEmbedding"), None)
    users = [part for part in parts if part.role == "Attention" and getattr(part.module, "use_rope", True)]
    if table is None or not users:
        return
    for part in users:
        reason = _STORES_WEIGHTS if part.module.config.output_attentions else _swap_obstacle(table)
        if part.family.prefix == "Gemma3" and (has_hooks(part.module.q_norm) or has_hooks(part.module.k_norm)):
            reason = "the norms of q and k have hooks, which expect the stock layout"
        _try_swap(part, report, rotary.attention_forward, "tw.rope", reason)
    unused = None if any(part.name in report.swapped for part in users) else report.skipped[users[0].name]
    _try_swap(table, report, rotary.rotary_forward, "frequencies for tw.rope", unused)


def _swap_layer(part: Part, report: PatchReport) -> None:
    reason, mixer = None, layers.recurrent_mixer_of(part.module)
    if not is_only_ours(layers.norms_of(part.module)[1]):
        reason = "its norm is not swapped, or has hooks"
    elif mixer is not None and OURS not in vars(mixer):
        reason = f"its {type(mixer).__name__} is not swapped"
    _try_swap(part, report, layers.layer_forward, "the residual add, in tw.rms_norm", reason)


def _swap_decoder(part: Part, inside: list[Part], report: PatchReport) -> None:
    reason, mixers = _swap_obstacle(part), [each.module for each in inside if each.role in _RECURRENT]
    if reason and mixers:
        report.skipped["packing by position_ids"] = reason
    elif mixers:
        _swap(part, layers.hybrid_decoder_forward, tuple(_signature_of(part).parameters), mixers[0].layer_idx)
    elif not reason:
        _swap(part, layers.decoder_forward)


def _choose_implementations(model: nn.Module, report: PatchReport) -> None:
    for part in known_parts(model):
        if part.role == "Attention":
            if part.module.config.output_attentions:
                report.skipped["attention"] = _STORES_WEIGHTS
                continue
            _choose(model, part.module, "attn")
            if getattr(part.module, "head_dim", 0) > MAX_DIM:
                report.skipped["attention"] = f"the kernels take head sizes up to {MAX_DIM}"
                continue
            report.swapped["attention"] = "tw.attention and tw.attention_packed"
            if getattr(part.module, "attention_dropout", 0.0):
                report.skipped["attention in training"] = "the kernels have no attention dropout"
        elif _is_decoder(part) and not part.module.config.output_attentions:
            # It makes the mask, and layers that were copied, as by PEFT, no longer share its config.
            _choose(model, part.module, "attn")
        elif part.role == "Experts":
            if reason := _swap_obstacle(part) or experts.experts_obstacle(part.module):
                report.skipped["experts"] = reason
                continue
            _choose(model, part.module, "experts")
            report.swapped["experts"] = "tw.moe" if experts.fused_activation(part.module) else "tw.grouped_linear"


def _swap_head(part: Part, report: PatchReport) -> None:
    if _is_trls(part.module.forward):
        report.skipped["loss"] = "TRL computes its own"
    elif reason := _swap_obstacle(part) or loss_obstacle(part.module):
        report.skipped["loss"] = reason
    else:
        _swap(part, head_forward, tuple(_signature_of(part).parameters), True)
        report.skipped.pop("loss", None)
        report.swapped["loss"] = "tw.linear_cross_entropy"
        if "trl" in sys.modules:
            report.skipped["loss in TRL's trainers"] = "they compute their own"


def _is_trls(method: Any) -> bool:
    """Goes by the globals of each wrapper in turn, as `_is_transformers_own` does."""
    while method is not None:
        method = getattr(method, "__func__", method)
        if getattr(method, "__globals__", {}).get("__name__", "").startswith("trl."):
            return True
        method = getattr(method, "__wrapped__", None)
    return False


def _swap_obstacle(part: Part) -> str | None:
    module = part.module
    if type(module).forward is not part.stock.forward:
        return f"{type(module).__name__} has a forward method of its own"
    if not _is_transformers_own(part.stock.forward):
        return f"other code has replaced {part.stock.__name__}.forward"
    if part.role == "Attention" and not _is_transformers_own(sys.modules[part.stock.__module__].apply_rotary_pos_emb):
        return "other code has replaced apply_rotary_pos_emb"
    current = vars(module).get(forward_slot(module))
    if current is None or OURS in vars(module) or getattr(current, "__func__", None) is part.stock.forward:
        return None
    return "other code has replaced its forward method"


def _is_transformers_own(function: object) -> bool:
    """`functools.wraps` copies a function's `__module__`, so this goes by the globals of each wrapper in turn."""
    while inspect.isfunction(function):
        if function.__globals__["__name__"].partition(".")[0] not in ("transformers", "torch", "kernels"):
            return False
        function = getattr(function, "__wrapped__", None)
    return function is None or type(function).__module__.startswith(("kernels.", "transformers."))


def _swap(part: Part, forward: Callable[..., Any], *arguments: object) -> None:
    attributes = vars(part.module)
    if OURS not in attributes:
        # A bound method would come back from a pickle as the class's own.
        attributes[OURS] = attributes[forward_slot(part.module)] = partial(forward)
        # Trainer and generate read from the signature which inputs a model takes.
        attributes[OURS].__signature__ = _signature_of(part)
        attributes[_REPLICATE] = partial(_replicate, part.module)
    _retarget(attributes[OURS], forward, part.module, part.family, *arguments)


def _unswap(module: nn.Module) -> None:
    attributes = vars(module)
    if (method := attributes.get(OURS)) is None:
        return
    # Other code may have wrapped it since, as accelerate does for mixed precision. Then it stays, and passes calls on.
    _retarget(method, _stock_forward, module)
    if attributes.get("forward") is method:
        del attributes["forward"], attributes[OURS], attributes[_REPLICATE]


def _signature_of(part: Part) -> inspect.Signature:
    _self, *parameters = inspect.signature(part.stock.forward).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def _retarget(method: Any, function: Callable[..., Any], *arguments: object) -> None:
    method.__setstate__((function, arguments, {}, vars(method)))


def _replicate(module: nn.Module) -> nn.Module:
    """DataParallel copies a module's attributes, and the copy's method would run on the first device's weights."""
    replica, method = type(module)._replicate_for_data_parallel(module), vars(module)[OURS]
    if vars(replica).get("forward") is method:
        replica.forward = partial(method.func, replica, *method.args[1:])
    return replica


def _stock_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


class _Record:
    """What `unpatch` needs to restore the configs. The model has copies, since others may share the originals."""

    def __init__(self) -> None:
        # Each config of the model's own, with the one that it was copied from.
        self.copies: list[tuple[Any, Any]] = []
        self.choices: list[tuple[Any, str, str | None]] = []

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A patched model may be unpickled in a process that has patched none."""
        register()
        vars(self).update(state)


def _choose(model: nn.Module, user: Any, kind: str) -> None:
    """Make `user`, a module of `model`, take our implementation of `kind`: "attn" or "experts"."""
    attribute = f"_{kind}_implementation_internal"
    if getattr(user.config, attribute) == IMPLEMENTATION:
        return
    if _RECORD not in vars(model):
        vars(model)[_RECORD] = _copy_configs(model)
    vars(model)[_RECORD].choices.append((user.config, attribute, getattr(user.config, attribute)))
    setattr(user.config, attribute, IMPLEMENTATION)


def _restore_configs(model: nn.Module) -> None:
    record = vars(model).pop(_RECORD, None)
    if record is None:
        return
    chosen = {id(config) for config, _, _ in record.choices}
    # A layer that was copied meanwhile took a copy of its config, with our choice in it.
    later = [config for key, config in _configs(model).items() if key not in chosen]
    for config, attribute, before in record.choices:
        for each in config, *(other for other in later if type(other) is type(config)):
            if getattr(each, attribute) == IMPLEMENTATION:
                setattr(each, attribute, before)
    # A config that was changed meanwhile, as by resizing the vocabulary, must stay the model's own.
    if all(vars(own) == vars(shared) for own, shared in record.copies):
        _replace_configs(model, {id(own): shared for own, shared in record.copies})


def _configs(model: nn.Module) -> dict[int, Any]:
    return {id(config): config for module in model.modules() if (config := vars(module).get("config")) is not None}


def _copy_configs(model: nn.Module) -> _Record:
    record, memo = _Record(), dict[int, Any]()
    # One memo keeps a text config the same object in its model and in the config around it.
    record.copies = [(copy.deepcopy(config, memo), config) for config in _configs(model).values()]
    _replace_configs(model, {id(config): own for own, config in record.copies})
    return record


def _replace_configs(model: nn.Module, replacements: dict[int, Any]) -> None:
    for attributes in map(vars, model.modules()):
        if id(attributes.get("config")) in replacements:
            attributes["config"] = replacements[id(attributes["config"])]
