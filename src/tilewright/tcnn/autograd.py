"""A whole network as one autograd function of its points and its flat parameters.

Matmuls are in float16. A first derivative is scaled on its way through them, by a power of two chosen for each batch,
and is summed straight into one flat float32 gradient. One that is itself to be differentiated is computed again in
float32, where nothing needs a scale.
"""

from typing import Any

import torch

from tilewright.fields.network import Network
from tilewright.ops._common.array_api import full_precision
from tilewright.ops._common.fast_path import fast_path
from tilewright.ops.field_training import loss_scale_for


class NetworkFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, params: torch.Tensor, network: Network) -> torch.Tensor:
        with full_precision(x):
            features, y = _forward(x, params, network)
        ctx.network = network
        ctx.save_for_backward(x, params, features)
        return y

    @staticmethod
    def backward(ctx: Any, grad_out: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, params, features = ctx.saved_tensors
        with full_precision(x):
            if torch.is_grad_enabled():
                return *_differentiable(ctx.network, x, params, grad_out), None
            return *_backward(x, params, features, grad_out, ctx.network, *ctx.needs_input_grad[:2]), None


@fast_path
def _forward(x: torch.Tensor, params: torch.Tensor, network: Network) -> tuple[torch.Tensor, torch.Tensor]:
    parameters = network.split(params.detach())
    features = network.features(x.detach(), parameters, "float16")
    return features, network.outputs(features, parameters, "float16")


@fast_path
def _backward(
    x: torch.Tensor,
    params: torch.Tensor,
    features: torch.Tensor,
    grad_out: torch.Tensor,
    network: Network,
    wants_x: bool,
    wants_params: bool,
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    dparams = torch.zeros_like(params) if wants_params else None
    dst = None if dparams is None else network.split(dparams)
    parameters, scale = network.split(params.detach()), loss_scale_for(grad_out)
    return network.backward(x.detach(), features, parameters, grad_out, scale, dst=dst, input_gradient=wants_x), dparams


def _differentiable(
    network: Network, x: torch.Tensor, params: torch.Tensor, grad_out: torch.Tensor
) -> list[torch.Tensor | None]:
    # Through views, so that only this call counts where x itself was computed from the parameters.
    inputs = [x.view_as(x), params.view_as(params)]
    y = network.tracked_outputs(inputs[0], network.split(inputs[1]))
    wanted = [each for each in inputs if each.requires_grad]
    found = iter(torch.autograd.grad(y, wanted, grad_out.float(), create_graph=True, materialize_grads=True))
    return [next(found) if each.requires_grad else None for each in inputs]
