"""A whole network as one autograd function of its points and its flat parameters.

Products are in float16. A first derivative is scaled on its way through them, by a power of two chosen for each batch,
and is summed straight into one flat float32 gradient. One that is itself to be differentiated is computed again in
float32, where nothing needs a scale.
"""

from typing import Any

import torch

from tilewright.fields.network import Network
from tilewright.ops.plain import full_precision
from tilewright.ops.training import loss_scale_for


class NetworkFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, params: torch.Tensor, network: Network) -> torch.Tensor:
        parameters = network.split(params.detach())
        with full_precision(x):
            features = network.features(x.detach(), parameters, "float16")
            ctx.network = network
            ctx.save_for_backward(x, params, features)
            return network.outputs(features, parameters, "float16")

    @staticmethod
    def backward(ctx: Any, grad_out: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, params, features), network = ctx.saved_tensors, ctx.network
        wants_x, wants_params, _ = ctx.needs_input_grad
        with full_precision(x):
            if torch.is_grad_enabled():
                return *_differentiable(network, x, params, grad_out), None
            dparams = torch.zeros_like(params) if wants_params else None
            dst = None if dparams is None else network.split(dparams)
            parameters, scale = network.split(params.detach()), loss_scale_for(grad_out)
            dx = network.backward(x.detach(), features, parameters, grad_out, scale, dst=dst, input_gradient=wants_x)
        return dx, dparams, None


def _differentiable(
    network: Network, x: torch.Tensor, params: torch.Tensor, grad_out: torch.Tensor
) -> list[torch.Tensor | None]:
    # Through views, so that only this call counts where x itself was computed from the parameters.
    inputs = [x.view_as(x), params.view_as(params)]
    y = network.tracked_outputs(inputs[0], network.split(inputs[1]))
    wanted = [each for each in inputs if each.requires_grad]
    found = iter(torch.autograd.grad(y, wanted, grad_out.float(), create_graph=True, materialize_grads=True))
    return [next(found) if each.requires_grad else None for each in inputs]
