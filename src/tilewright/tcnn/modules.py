"""The three modules of tinycudann, with its arguments, attributes and `params`."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tilewright.fields import network as field_network
from tilewright.fields.encodings import build_reduced_encoding
from tilewright.fields.network import TABLE_BOUND, build_network, check_dims, symmetric_uniform
from tilewright.ops._common.array_api import full_precision
from tilewright.ops._common.fast_path import fast_path
from tilewright.ops._common.operands import require_count
from tilewright.ops.encoding import encode
from tilewright.ops.encoding.levels import table_size
from tilewright.ops.encoding.parts import width_of
from tilewright.ops.field_training import loss_scale_for


class Module(torch.nn.Module):
    """Maps (..., n_input_dims) to (..., n_output_dims) of `dtype`. It starts on CUDA if there is one."""

    def __init__(self, n_input_dims: int, n_output_dims: int, seed: int, dtype: torch.dtype) -> None:
        super().__init__()
        require_count(type(self).__name__, "seed", seed, least=0)
        self.n_input_dims, self.n_output_dims, self.seed, self.dtype = n_input_dims, n_output_dims, seed, dtype
        # Programs read and set these. The scale in use is chosen for each batch, and there is one set of kernels.
        self.loss_scale = 128.0 if dtype == torch.float16 else 1.0
        self.jit_fusion = False

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        name, place = type(self).__name__, self.params.device
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name}: x must be a torch tensor, got {type(x).__name__}")
        if x.ndim == 0 or x.shape[-1] != self.n_input_dims:
            raise ValueError(f"{name}: x must have shape (..., {self.n_input_dims}), got {tuple(x.shape)}")
        if x.device != place:
            warnings.warn(f"{name}: x is on {x.device}, and is copied to {place} on every call", stacklevel=4)
        points = x.to(place, torch.float32).reshape(math.prod(x.shape[:-1]), self.n_input_dims)
        return self._values(points, self.params.float()).reshape(*x.shape[:-1], self.n_output_dims)

    def extra_repr(self) -> str:
        names = ("n_input_dims", "n_output_dims", "seed", "dtype", "encoding_config", "network_config")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names if hasattr(self, name))

    def _warn_of(self, ignored: list[str], stacklevel: int) -> None:
        if ignored:
            warnings.warn(f"{type(self).__name__}, as in tiny-cuda-nn: {'; '.join(ignored)}", stacklevel=stacklevel)

    def _start_from(self, values: np.ndarray) -> None:
        self.params = torch.nn.Parameter(torch.from_numpy(values).to("cuda" if torch.cuda.is_available() else "cpu"))

    def _values(self, points: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


class _MLP(Module):
    def __init__(self, in_dims: int, out_dims: int, encoding: object, network: Mapping[str, Any], seed: int) -> None:
        check_dims(type(self).__name__, n_input_dims=in_dims, n_output_dims=out_dims)
        super().__init__(int(in_dims), int(out_dims), seed, torch.float16)
        self.network_config = network
        ignored: list[str] = []
        self._network = build_network(self.n_input_dims, self.n_output_dims, encoding, network, ignored)
        self._warn_of(ignored, stacklevel=4)
        self._start_from(self._network.initial_parameters(seed))

    def _values(self, points: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        return _NetworkFunction.apply(points, params, self._network)


class NetworkWithInputEncoding(_MLP):
    """An encoding, then an MLP. `params` holds the matrices, then the tables."""

    def __init__(
        self,
        n_input_dims: int,
        n_output_dims: int,
        encoding_config: Mapping[str, Any],
        network_config: Mapping[str, Any],
        seed: int = 1337,
    ) -> None:
        super().__init__(n_input_dims, n_output_dims, encoding_config, network_config, seed)
        self.encoding_config = encoding_config


class Network(_MLP):
    """An MLP with no biases. Its input is padded with ones to a multiple of 16 columns."""

    def __init__(
        self, n_input_dims: int, n_output_dims: int, network_config: Mapping[str, Any], seed: int = 1337
    ) -> None:
        super().__init__(n_input_dims, n_output_dims, {"otype": "Identity"}, network_config, seed)


class Encoding(Module):
    """An encoding alone, whose configuration decides `n_output_dims`. `dtype` is float16 unless it is float32."""

    _reduction: str | None = None

    def __init__(
        self, n_input_dims: int, encoding_config: Mapping[str, Any], seed: int = 1337, dtype: torch.dtype | None = None
    ) -> None:
        check_dims("Encoding", n_input_dims=n_input_dims)
        if dtype not in (None, torch.float16, torch.float32):
            raise ValueError(f"Encoding: dtype must be torch.float16, torch.float32 or None, got {dtype!r}")
        ignored: list[str] = []
        parts, reduction, operands = build_reduced_encoding(int(n_input_dims), encoding_config, ignored)
        super().__init__(int(n_input_dims), width_of(parts) // operands, seed, dtype or torch.float16)
        self._warn_of(ignored, stacklevel=3)
        self._reduction = reduction
        self.encoding_config, self._parts = encoding_config, parts
        self._start_from(symmetric_uniform(table_size(parts), seed) * np.float32(TABLE_BOUND))

    def _values(self, points: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        table = params if params.numel() else None
        features = encode(points, table, self._parts, out_dtype=torch.float32 if self._reduction else self.dtype)
        if self._reduction:
            operands = features.unflatten(1, (-1, self.n_output_dims))
            features = getattr(operands, self._reduction)(dim=1).to(self.dtype)
        # Empty parameters get a gradient too, as in tinycudann. DistributedDataParallel waits for it.
        is_unreached = table is None and params.requires_grad and torch.is_grad_enabled()
        return features + params.sum() if is_unreached else features


class _NetworkFunction(torch.autograd.Function):
    """A whole network as one function of its points and its flat parameters, with matmuls in float16.

    A first derivative gets a loss scale, chosen for each batch, and is summed straight into one flat float32
    gradient. One that is itself to be differentiated is computed again in float32, where nothing needs a scale.
    """

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, params: torch.Tensor, network: field_network.Network) -> torch.Tensor:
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
def _forward(
    x: torch.Tensor, params: torch.Tensor, network: field_network.Network
) -> tuple[torch.Tensor, torch.Tensor]:
    parameters = network.split(params.detach())
    features = network.features(x.detach(), parameters, "float16")
    return features, network.outputs(features, parameters, "float16")


@fast_path
def _backward(
    x: torch.Tensor,
    params: torch.Tensor,
    features: torch.Tensor,
    grad_out: torch.Tensor,
    network: field_network.Network,
    wants_x: bool,
    wants_params: bool,
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    dparams = torch.zeros_like(params) if wants_params else None
    dst = None if dparams is None else network.split(dparams)
    parameters, scale = network.split(params.detach()), loss_scale_for(grad_out)
    return network.backward(x.detach(), features, parameters, grad_out, scale, dst=dst, input_gradient=wants_x), dparams


def _differentiable(
    network: field_network.Network, x: torch.Tensor, params: torch.Tensor, grad_out: torch.Tensor
) -> list[torch.Tensor | None]:
    # Through views, so that only this call counts where x itself was computed from the parameters.
    inputs = [x.view_as(x), params.view_as(params)]
    y = network.tracked_outputs(inputs[0], network.split(inputs[1]))
    wanted = [each for each in inputs if each.requires_grad]
    found = iter(torch.autograd.grad(y, wanted, grad_out.float(), create_graph=True, materialize_grads=True))
    return [next(found) if each.requires_grad else None for each in inputs]
