"""The forward method of a model with a language-model head, which in training fuses that head with the loss."""

from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.loss.loss_utils import ForCausalLMLoss

from tilewright.hf.families import Family
from tilewright.hf.stock import hook_tables, is_replaced, warn_of_stock
from tilewright.ops.cross_entropy import linear_cross_entropy


def head_forward(model: Any, family: Family, names: tuple[str, ...], fuses: bool, *args: Any, **kwargs: Any) -> Any:
    """`names` are the stock method's parameters. A pickled model holds the first four arguments."""
    labels = dict(zip(names, args, strict=False), **kwargs).get("labels")
    if labels is None or not (fuses and model.training):
        return type(model).forward(model, *args, **kwargs)
    if reason := loss_obstacle(model):
        warn_of_stock("the loss", reason)
        return type(model).forward(model, *args, **kwargs)

    return_dict = kwargs.pop("return_dict", None)
    output = type(model).forward(_WithoutLogits(model, family), *args, return_dict=True, **kwargs)
    fields = {name: value for name, value in output.items() if name != "logits"}
    if model.config.return_dict if return_dict is None else return_dict:
        return type(output)(**fields)
    loss, *rest = [fields.get(name) for name in output]
    return loss, *rest


def loss_obstacle(model: Any) -> str | None:
    head = model.lm_head
    hooks = [hook for table in hook_tables(head) for hook in table.values()]
    # FSDP2 derives a class from the module's own, and its hooks gather the weight for each call.
    is_gathered = any(map(_is_fsdps, hooks)) and type(head).__bases__[-1] is nn.Linear
    if not (is_gathered or (type(head) is nn.Linear and type(head.weight) in (nn.Parameter, torch.Tensor))):
        return "lm_head is not a plain Linear: it is adapted, quantised or sharded"
    if not all(map(_is_fsdps, hooks)) or is_replaced(head) or hasattr(head, "_hf_hook"):
        return "lm_head has hooks or a replaced forward method, which expect to be called"
    if model.loss_function is not ForCausalLMLoss:
        return "the model has a loss function of its own"
    return None


def _is_fsdps(hook: object) -> bool:
    return getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")


class _WithoutLogits:
    """Stands in for the model in one call of its stock forward method, which goes on to add any router loss."""

    def __init__(self, model: Any, family: Family) -> None:
        self._model, self._family = model, family

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def lm_head(self, hidden_states: torch.Tensor) -> torch.Tensor:
        self._hidden_states = hidden_states
        return hidden_states.new_empty(0)

    def loss_function(
        self, logits: torch.Tensor, labels: torch.Tensor, vocab_size: int, **options: Any
    ) -> torch.Tensor:
        head = self._model.lm_head
        if type(head) is nn.Linear:
            return self._loss(self._hidden_states, labels, **options)
        # The loss must be made inside the head's call, and be its output: FSDP2's backward pass starts from that.
        replaced, head.forward = vars(head).get("forward"), partial(self._loss, labels=labels, **options)
        try:
            return head(self._hidden_states).float()
        finally:
            del head.forward
            if replaced is not None:
                head.forward = replaced

    def _loss(
        self,
        x: torch.Tensor,
        labels: torch.Tensor,
        num_items_in_batch: torch.Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: torch.Tensor | None = None,
        **_: Any,
    ) -> torch.Tensor:
        head, config, family = self._model.lm_head, self._model.config, self._family
        if shift_labels is None:
            shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
        targets = shift_labels.flatten().to(x.device)
        if ignore_index != -1:
            # The op skips -1, and stock refuses it. So it becomes a label that the op refuses too.
            targets = targets.masked_fill(targets == -1, min(ignore_index, -1) - 1)
        # Gemma 3 with images has no cap, whatever its config says.
        has_cap = family.caps_logits and (family.always_caps or not hasattr(config, "vision_config"))
        loss = linear_cross_entropy(
            x.flatten(0, -2),
            head.weight,
            targets,
            bias=head.bias,
            ignore_index=ignore_index,
            softcap=config.get_text_config().final_logit_softcapping if has_cap else None,
            logit_scale=1 / config.logits_scaling if family.divides_logits else 1.0,
            reduction="mean" if num_items_in_batch is None else "sum",
        )
        if isinstance(num_items_in_batch, torch.Tensor):
            num_items_in_batch = num_items_in_batch.to(loss.device)
        return loss if num_items_in_batch is None else loss / num_items_in_batch
