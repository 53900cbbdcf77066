"""Binds a function that launches kernels to torch: autograd, torch.compile and autocast."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, get_origin

import torch
from torch.compiler import is_dynamo_compiling

from tilewright.errors import UnsupportedError
from tilewright.runtime.fast_path import MISS, Site, cache, current_trace, every_time, private
from tilewright.runtime.fast_path.guards import PLAIN_TENSORS
from tilewright.runtime.fast_path.private import is_traced

__all__ = ["bind", "is_plain_eager", "is_traced", "needs_gradient", "suit_unbound_kernel"]

_NO_OPTIONS: dict[str, Any] = {}


def bind(
    name: str,
    run: Callable[..., Any],
    *,
    fake: Callable[..., Any] | None = None,
    mutates: tuple[str, ...] = (),
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Register `run` as `torch.ops.tilewright.<name>`, and return the function that ops should call.

    `run`'s annotations give the schema, and every argument is passed by position. `fake` returns empty outputs of
    the right shapes. `save(ctx, inputs, output)` and `backward(ctx, *grads)` are those of `register_autograd`;
    without them, backward raises. On the fast path an eager call skips the dispatcher, which costs more than a small
    kernel, and a repeated one is replayed. So `run` may have no effect but by torch ops, `launch` and `every_time`.
    """
    definition = torch.library.custom_op(f"tilewright::{name}", run, mutates_args=mutates)
    if fake is not None:
        definition.register_fake(fake)
    backward = backward or _refusal(name)
    if not mutates:
        definition.register_autograd(backward, setup_context=save)
    registered = getattr(torch.ops.tilewright, name).default
    eager = _eager_function(name, run, save, backward)
    bare_apply = private.bare_apply(eager) if private.ENABLED else None
    mutated = [index for index, parameter in enumerate(inspect.signature(run).parameters) if parameter in mutates]

    def route(*args: Any) -> Any:
        is_compiling = torch.compiler.is_compiling()
        needs_grad, is_plain = False, private.ENABLED and not is_compiling
        for arg in _unlisted(args):
            if isinstance(arg, torch.Tensor):
                needs_grad = needs_grad or arg.requires_grad
                is_plain = is_plain and type(arg) in PLAIN_TENSORS and not private.is_lazy(arg)
        needs_grad = needs_grad and torch.is_grad_enabled()
        if needs_grad and mutates:
            raise UnsupportedError(f"{name} writes in place and has no derivative; call it under torch.no_grad()")
        if is_compiling:
            return registered(*args)
        if not is_plain or is_traced():
            # torch would give a registered op zero tangents, and say nothing.
            if private.in_forward_ad():
                raise UnsupportedError(f"{name} has no forward-mode derivative on Triton; tw.reference has one")
            return registered(*args)
        if needs_grad:
            trace = current_trace.get()
            return eager.apply(*args) if trace is None else trace.call_whole(eager.apply, args, bare_apply)
        if mutated:
            every_time(
                private.increment_version, tuple(_unlisted([args[at] for at in mutated if args[at] is not None]))
            )
        return run(*args)

    site = Site(route)

    def call(*args: Any) -> Any:
        if is_dynamo_compiling():
            return route(*args)
        result = site.latest(args, _NO_OPTIONS)
        return cache.find(site, args, _NO_OPTIONS) if result is MISS else result

    return call


def _refusal(name: str) -> Callable[..., Any]:
    def backward(*_: Any) -> None:
        raise UnsupportedError(f"{name} has no derivative of its own; the ops of tw.reference have every derivative")

    return backward


def _unlisted(args: Sequence[Any]) -> list[Any]:
    return [each for arg in args for each in (arg if isinstance(arg, list) else [arg])]


def _eager_function(
    name: str, run: Callable[..., Any], save: Callable[..., None] | None, backward: Callable[..., Any]
) -> Any:
    """The same derivative as an `autograd.Function`, which takes a list of outputs only as a tuple."""
    returns_list = get_origin(run.__annotations__["return"]) is list
    site = Site(run)

    def forward(ctx: Any, *args: Any) -> Any:
        if (output := site.latest(args, _NO_OPTIONS)) is MISS:
            output = cache.find(site, args, _NO_OPTIONS)
        if save is not None:
            save(ctx, args, output)
        return tuple(output) if returns_list else output

    def of_list(ctx: Any, *grads: Any) -> Any:
        return backward(ctx, list(grads))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(of_list if returns_list else backward)}
    return type(f"tilewright_{name}", (torch.autograd.Function,), methods)


def is_plain_eager(x: torch.Tensor) -> bool:
    """Whether a kernel may take it with no registered op around it."""
    return not torch.compiler.is_compiling() and not is_traced() and type(x) in PLAIN_TENSORS and not private.is_lazy(x)


def suit_unbound_kernel(*operands: torch.Tensor | None) -> bool:
    """Whether a model's own fused kernel, which torch knows nothing of, may take them."""
    is_plain = all(x is None or (x.is_contiguous() and x.dtype != torch.float64) for x in operands)
    return is_plain and not torch.compiler.is_compiling() and not needs_gradient(*operands)


def needs_gradient(*operands: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)
