"""All that a recurrent layer does between its two projections, on a pool of states. None of it is public.

`projected` is (batch, length, channels), or with `offsets`, (tokens, channels), where tokens of no sequence give 0.
The result has its dtype. Each sequence's state moves between slots of the pool as `States` says.
There is no derivative. A back end's `mix_scan` is Mamba-2 if it is given a `skip`, and otherwise Gated DeltaNet.
"""

from tilewright.ops._common.dispatch import kernels
from tilewright.ops._common.fast_path import fast_path
from tilewright.ops._common.operands import common_backend
from tilewright.ops.mixers import contract
from tilewright.ops.mixers.contract import NO_LIMITS, Conv, Decay, States
from tilewright.ops.norm.contract import Norm
from tilewright.spec import Tensor

__all__ = ["conv_mixer", "delta_mixer", "mamba_mixer"]


@fast_path
def delta_mixer(
    projected: Tensor,
    conv: Conv,
    decay: Decay,
    norm: Norm,
    states: States,
    *,
    tiled_heads: bool = False,
    offsets: Tensor | None = None,
) -> Tensor:
    """Gated DeltaNet. The channels are q, k and v, which pass through `conv` and SiLU, then z, b and a.

    The delta rule runs on unit q and k, with `beta = sigmoid(b)`. Each head is then normalised, and multiplied by
    `silu(z)`. With `tiled_heads`, value head h reads head `h % heads`, which is how a GGUF orders them.
    """
    backend = common_backend("delta_mixer", projected, optional=(*conv, *decay, norm.weight, *states, offsets))
    contract.check_delta(projected, conv, decay, norm, states, offsets)
    module = kernels("mixers", backend)
    return module.mix_scan(projected, conv, decay, None, norm, states, offsets, bool(tiled_heads), NO_LIMITS)


@fast_path
def mamba_mixer(
    projected: Tensor,
    conv: Conv,
    decay: Decay,
    skip: Tensor,
    norm: Norm,
    states: States,
    *,
    step_limits: tuple[float, float] = NO_LIMITS,
    offsets: Tensor | None = None,
) -> Tensor:
    """Mamba-2. The channels are z, then x, B and C, which pass through `conv` and SiLU, then a.

    With the step clamped to `step_limits`: `S = exp(rate * step) * S + outer(B, step * x)`, and `y = C @ S + skip * x`.
    `y * silu(z)` is then normalised, over all the heads that share a B and C.
    """
    backend = common_backend("mamba_mixer", projected, skip, optional=(*conv, *decay, norm.weight, *states, offsets))
    contract.check_mamba(projected, conv, decay, skip, norm, states, offsets)
    limits = float(step_limits[0]), float(step_limits[1])
    return kernels("mixers", backend).mix_scan(projected, conv, decay, skip, norm, states, offsets, False, limits)


@fast_path
def conv_mixer(projected: Tensor, conv: Conv, states: States, *, offsets: Tensor | None = None) -> Tensor:
    """LFM2's gated convolution. The channels are b, c and x, and the result is `c * conv(b * x)`."""
    backend = common_backend("conv_mixer", projected, optional=(*conv, *states, offsets))
    contract.check_conv(projected, conv, states, offsets)
    return kernels("mixers", backend).mix_conv(projected, conv, states, offsets)
