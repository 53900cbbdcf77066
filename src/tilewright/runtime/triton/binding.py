"""Binds a function that launches kernels to torch: autograd, torch.compile and autocast."""

from collections.abc import Callable, Sequence
from typing import Any, get_origin

import torch
from torch.autograd import forward_ad

from tilewright.errors import UnsupportedError
from tilewright.runtime.triton import shortcut
from tilewright.runtime.triton.shortcut import is_traced
from tilewright.runtime.triton.signature import PLAIN_TENSORS
from tilewright.runtime.triton.watching import current_trace, every_time

__all__ = ["bind", "is_traced", "needs_gradient"]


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
    without them, backward raises. An eager call skips the dispatcher, which costs more than a small kernel, and a
    repeated one takes a shortcut. So `run` may have no effect but by torch ops, `launch` and `every_time`.
    """
    definition = torch.library.custom_op(f"tilewright::{name}", run, mutates_args=mutates)
    if fake is not None:
        definition.register_fake(fake)
    if backward is not None:
        definition.register_autograd(backward, setup_context=save)
    eager = _eager_function(name, run, save, backward)
    # Past a layer of Python that serves torch's transforms, under which no shortcut is taken.
    bare_apply = super(torch.autograd.Function, eager).apply
    registered = getattr(torch.ops.tilewright, name).default
    mutated = [index for index, argument in enumerate(registered._schema.arguments) if argument.name in mutates]

    def route(*args: Any) -> Any:
        needs_grad, is_plain, is_compiling = False, True, torch.compiler.is_compiling()
        for arg in _unlisted(args):
            if isinstance(arg, torch.Tensor):
                needs_grad = needs_grad or arg.requires_grad
                is_plain = is_plain and type(arg) in PLAIN_TENSORS and (is_compiling or not _is_lazy(arg))
        needs_grad = needs_grad and torch.is_grad_enabled()
        if needs_grad and mutates:
            raise UnsupportedError(f"{name} writes in place and has no derivative; call it under torch.no_grad()")
        if is_compiling:
            return registered(*args)
        # torch would give a registered op zero tangents, and say nothing.
        if forward_ad._current_level >= 0:
            raise UnsupportedError(f"{name} has no forward-mode derivative on Triton; tw.reference has one")
        if not is_plain or is_traced():
            return registered(*args)
        if needs_grad:
            trace = current_trace.get()
            return eager.apply(*args) if trace is None else trace.call_whole(eager.apply, args, bare_apply)
        if mutated:
            every_time(torch._C._increment_version, _unlisted([args[index] for index in mutated]))
        return run(*args)

    def call(*args: Any) -> Any:
        return route(*args) if torch.compiler.is_compiling() else shortcut.call(route, args, {})

    return call


def _is_lazy(x: torch.Tensor) -> bool:
    """Whether its values are not in its memory, until the dispatcher puts them there. `sgn` gives such a gradient."""
    return x.is_neg() or x._is_zerotensor()


def _unlisted(args: Sequence[Any]) -> list[Any]:
    return [each for arg in args for each in (arg if isinstance(arg, list) else [arg])]


def _eager_function(
    name: str, run: Callable[..., Any], save: Callable[..., None] | None, backward: Callable[..., Any] | None
) -> Any:
    """The same derivative as an `autograd.Function`, which takes a list of outputs only as a tuple."""
    returns_list = get_origin(run.__annotations__["return"]) is list

    def forward(ctx: Any, *args: Any) -> Any:
        output = shortcut.call(run, args, {})
        if save is not None:
            save(ctx, args, output)
        return tuple(output) if returns_list else output

    def gradients(ctx: Any, *grads: Any) -> Any:
        if backward is None:
            raise UnsupportedError(
                f"{name} has no derivative of its own; the ops of tw.reference have every derivative"
            )
        return backward(ctx, list(grads)) if returns_list else backward(ctx, *grads)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
    return type(f"tilewright_{name}", (torch.autograd.Function,), methods)


def needs_gradient(*operands: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)
