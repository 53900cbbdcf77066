"""A LoRA on a decoder's projections: y = x Wᵀ + (alpha / rank) x Aᵀ Bᵀ.

Every Aᵀ and B has `rank` columns, so all are rows of one float32 matrix, in transformers' order, which the optimizer
steps at once. One gather makes the working copy in the model's dtype, with each row where a projection wants it.
"""

import math
from typing import Any

import numpy as np
import torch

from tilewright.llm.loading.adapter import Module, modules_of
from tilewright.llm.models.config import Config
from tilewright.llm.models.layers import Projection, normed
from tilewright.ops import activation as activations
from tilewright.ops._common.dispatch import kernels
from tilewright.ops._common.packed_matmul import multiply_back_into, multiply_into
from tilewright.ops.elementwise import take_columns
from tilewright.ops.norm.contract import Norm
from tilewright.ops.rows import gather_rows, scatter_add_rows
from tilewright.quant.weight import stored
from tilewright.runtime.registry import backend_of
from tilewright.spec import Tensor, dtype_of

# A small change to a router changes which experts run. transformers' fused Mamba-2 kernel would skip the last two.
_FROZEN = (".router.", ".shared_expert_gate.", ".mamba.out_proj.", ".mixer.out_proj.")
# In these, PEFT 0.19 to 0.21 takes an MLP's adapter for the routed experts', however it is named, and drops it.
_WITH_FROZEN_MLPS = ("deepseek_v3", "glm4_moe_lite", "kimi_k2", "qwen3_moe", "qwen3_next")


class _Product(torch.autograd.Function):
    """`residual + x Wᵀ + x a bᵀ`, but for its value, which it leaves in `pending` to be filled in.

    A checkpoint's recomputation stops once the last tensor is saved, so it never reaches a layer's last matmul.
    """

    @staticmethod
    def forward(ctx: Any, *operands: Any) -> torch.Tensor:
        x, ctx.a, ctx.b, _residual, ctx.weight, pending = operands
        rows, y = x.flatten(0, -2), x.new_empty((*x.shape[:-1], ctx.b.shape[0]))
        h = torch.mm(rows, ctx.a)
        ctx.save_for_backward(x, h)
        pending += y.detach().flatten(0, -2), rows, h
        return y

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, h), dy, dx = ctx.saved_tensors, grads[0].flatten(0, -2), None
        dh = torch.mm(dy, ctx.b)
        if ctx.needs_input_grad[0]:
            dx = torch.mm(dh, ctx.a.T)
            multiply_back_into(dx, dy, ctx.weight, add=True)
            dx = dx.view(x.shape)
        da, db = torch.mm(x.flatten(0, -2).T, dh), torch.mm(dy.T, h)
        return dx, da, db, grads[0] if ctx.needs_input_grad[3] else None, None, None


class Adapted:
    """Stands in for a projection. `a` has its modules' Aᵀ side by side, and `b` their B, each in its own columns."""

    a: torch.Tensor
    b: torch.Tensor

    def __init__(self, base: Projection, modules: list[Module]) -> None:
        self.weight, self.bias, self.order, self.modules = base.weight, base.bias, base.order, modules

    def __call__(
        self,
        x: torch.Tensor,
        norm: Norm | None = None,
        *,
        activation: str | None = None,
        gated: bool = False,
        scale: float = 1.0,
        residual: torch.Tensor | None = None,
        out_dtype: str | None = None,
    ) -> torch.Tensor:
        dtype = getattr(torch, out_dtype) if out_dtype else (x if residual is None else residual).dtype
        x = (x if norm is None else normed(x, norm)).to(self.a.dtype)
        if self.order is not None:
            x = take_columns(x, self.order)
        is_plain = self.bias is None and activation is None and not gated and scale == 1
        if is_plain and residual is not None and residual.dtype == x.dtype == dtype:
            return self._product(x, residual)
        y = self._product(x, None)
        if gated:
            y = kernels("activation", backend_of(y)).apply_stacked_gate(y, activation)
        elif activation is not None:
            y = activations.gated(y, y.new_ones(y.shape[-1]).expand(y.shape), activation=activation)
        if residual is not None:
            return torch.add(residual, y, alpha=scale).to(dtype)
        return y.to(dtype) if scale == 1 else y.to(dtype) * scale

    def _product(self, x: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
        pending: list[torch.Tensor] = []
        y = _Product.apply(x, self.a, self.b, residual, self.weight, pending)
        with torch.no_grad():
            (out, rows, h), start = pending, self.bias if residual is None else residual.flatten(0, -2)
            # The small product goes first, so that the large one adds it in its epilogue, and no pass is spent on that.
            torch.mm(h, self.b.T, out=out) if start is None else torch.addmm(start, h, self.b.T, out=out)
            multiply_into(out, rows, self.weight, add=True)
        return y


def adapted(projection: Projection, config: Config) -> Adapted | Projection:
    frozen = (*_FROZEN, ".mlp.") if config.values["model_type"] in _WITH_FROZEN_MLPS else _FROZEN
    if not projection.parts or any(word in projection.parts[0][0] for word in frozen):
        return projection
    return Adapted(projection, modules_of(projection, config))


class Lora:
    """`parameters` has each module's Aᵀ, then its B, in the order of their names."""

    def __init__(self, projections: list[Adapted], rank: int, alpha: float, seed: int) -> None:
        self.rank, self.alpha = rank, alpha
        self.shapes = dict(sorted((module.name, module.shape) for each in projections for module in each.modules))
        sizes = [sum(shape) for shape in self.shapes.values()]
        self._starts = dict(zip(self.shapes, np.cumsum([0, *sizes]).tolist(), strict=False))
        place, dtype = stored(projections[0].weight).device, getattr(torch, dtype_of(projections[0].weight))

        # As PEFT starts: A like a linear layer's weight, and B at zero.
        first, generator = torch.zeros((sum(sizes), rank)), torch.Generator().manual_seed(seed)
        for a, _ in self.matrices(first).values():
            a.T.uniform_(-(a.shape[1] ** -0.5), a.shape[1] ** -0.5, generator=generator)
        self.parameters = first.to(place)

        tables = [table for each in projections for table in self._tables(each)]
        self._sources = torch.from_numpy(np.concatenate([table.ravel() for table in tables])).to(place)
        self._working = torch.empty((len(self._sources), rank), dtype=dtype, device=place)
        pieces = zip(self._working.split([table.size for table in tables]), tables, strict=True)
        self._leaves = [piece.view(len(table), -1).detach().requires_grad_() for piece, table in pieces]
        for each, a, b in zip(projections, self._leaves[::2], self._leaves[1::2], strict=True):
            each.a, each.b = a, b
        # In the working copy, each of the two factors carries half of the scale.
        self._root_scale = math.sqrt(alpha / rank)
        self.refresh()

    def matrices(self, flat: torch.Tensor) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """By module, views of A and B as PEFT shapes them, in a matrix that is laid out like `parameters`."""
        found = {}
        for name, (outputs, inputs) in self.shapes.items():
            middle = self._starts[name] + inputs
            found[name] = flat[middle - inputs : middle].T, flat[middle : middle + outputs]
        return found

    @property
    def gradient(self) -> torch.Tensor:
        """Made at its first use in a step, which is when a pack's activations have gone."""
        if self.parameters.grad is None:
            self.parameters.grad = torch.zeros_like(self.parameters)
        return self.parameters.grad

    def refresh(self) -> None:
        """After a change to `parameters`."""
        scaled = torch.mul(self.parameters, self._root_scale, out=self._working.new_empty(self.parameters.shape))
        self._working.copy_(gather_rows(scaled, self._sources))

    def accumulate(self, loss: torch.Tensor, weight: float) -> None:
        """Adds the gradient of `weight * loss` to `gradient`."""
        seed = torch.full_like(loss, weight * self._root_scale)
        pieces = torch.autograd.grad(loss, self._leaves, seed, materialize_grads=True)
        rows = torch.cat([piece.view(-1) for piece in pieces]).view(-1, self.rank)
        del pieces
        scatter_add_rows(rows, self._sources, self.gradient)

    def _tables(self, projection: Adapted) -> tuple[Tensor, Tensor]:
        """For each row of `a` and of `b`, and each module, the row of `parameters` that belongs there, or -1."""
        (outputs, inputs), count = projection.weight.shape, len(projection.modules)
        a, b = np.empty((inputs, count), np.int32), np.full((outputs, count), -1, np.int32)
        for at, module in enumerate(projection.modules):
            a[:, at] = self._starts[module.name] + module.columns
            b[module.places, at] = self._starts[module.name] + inputs + module.rows
        return a if projection.order is None else a[projection.order.cpu().numpy()], b
