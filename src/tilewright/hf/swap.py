"""Sets a forward method on one module, and takes it off again."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from tilewright.hf.families import Part
from tilewright.hf.stock import forward_slot

_OURS = "_tilewright_forward"
_REPLICATE = "_replicate_for_data_parallel"


def swap_obstacle(part: Part) -> str | None:
    module = part.module
    if type(module).forward is not part.stock.forward:
        return f"{type(module).__name__} has a forward method of its own"
    if not _is_transformers_own(part.stock.forward):
        return f"other code has replaced {part.stock.__name__}.forward"
    if part.role == "Attention" and not _is_transformers_own(sys.modules[part.stock.__module__].apply_rotary_pos_emb):
        return "other code has replaced apply_rotary_pos_emb"
    current = vars(module).get(forward_slot(module))
    if current is None or _OURS in vars(module) or getattr(current, "__func__", None) is part.stock.forward:
        return None
    return "other code has replaced its forward method"


def _is_transformers_own(function: object) -> bool:
    """`functools.wraps` copies a function's `__module__`, so this goes by the globals of each wrapper in turn."""
    while inspect.isfunction(function):
        if function.__globals__["__name__"].partition(".")[0] not in ("transformers", "torch", "kernels"):
            return False
        function = getattr(function, "__wrapped__", None)
    return function is None or type(function).__module__.startswith(("kernels.", "transformers."))


def swap(part: Part, forward: Callable[..., Any], *arguments: object) -> None:
    attributes = vars(part.module)
    if _OURS not in attributes:
        # A bound method would come back from a pickle as the class's own.
        attributes[_OURS] = attributes[forward_slot(part.module)] = partial(forward)
        # Trainer and generate read from the signature which inputs a model takes.
        attributes[_OURS].__signature__ = signature_of(part)
        attributes[_REPLICATE] = partial(_replicate, part.module)
    _aim(attributes[_OURS], forward, part.module, part.family, *arguments)


def unswap(module: nn.Module) -> None:
    attributes = vars(module)
    if (method := attributes.get(_OURS)) is None:
        return
    # Other code may have wrapped it since, as accelerate does for mixed precision. Then it stays, and passes calls on.
    _aim(method, _stock_forward, module)
    if attributes.get("forward") is method:
        del attributes["forward"], attributes[_OURS], attributes[_REPLICATE]


def signature_of(part: Part) -> inspect.Signature:
    _self, *parameters = inspect.signature(part.stock.forward).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def _aim(method: Any, function: Callable[..., Any], *arguments: object) -> None:
    method.__setstate__((function, arguments, {}, vars(method)))


def _replicate(module: nn.Module) -> nn.Module:
    """DataParallel copies a module's attributes, and the copy's method would run on the first device's weights."""
    replica, method = type(module)._replicate_for_data_parallel(module), vars(module)[_OURS]
    if vars(replica).get("forward") is method:
        replica.forward = partial(method.func, replica, *method.args[1:])
    return replica


def _stock_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)
