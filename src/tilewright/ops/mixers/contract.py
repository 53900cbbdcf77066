"""What the mixers accept. Their sizes follow from the shapes of the convolution and of the states."""

from typing import NamedTuple

from tilewright.ops._common.operands import require_axes, require_dtype, require_floats, require_indices, require_shape
from tilewright.ops._common.overlap import require_separate
from tilewright.ops._common.sequences import count_sequences
from tilewright.ops.convolution.contract import check_taps
from tilewright.ops.norm.contract import Norm, check_fused
from tilewright.ops.scan.contract import check_heads
from tilewright.spec import Tensor

NO_LIMITS = 0.0, float("inf")


class Conv(NamedTuple):
    """As `causal_conv` takes them."""

    weight: Tensor
    bias: Tensor | None = None


class Decay(NamedTuple):
    """For each value head, `step = softplus(a + step_bias)` and `log_decay = rate * step`."""

    rate: Tensor
    step_bias: Tensor


class States(NamedTuple):
    """Sequence i starts from slot `slots[0, i]`, or for -1 from zeros. It leaves its state in `slots[1, i]`.

    The two may be the same, and many may start from one slot. None may write where another reads or writes.
    A sequence that writes to -1 is padding, and gives 0.
    """

    conv: Tensor  # (pool, taps - 1, channels)
    scan: Tensor | None  # float32, (pool, value_heads, key_dim, value_dim)
    slots: Tensor


class Sizes(NamedTuple):
    heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @property
    def keys(self) -> int:
        return self.heads * self.key_dim

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim


def sizes(conv: Conv, scan: Tensor) -> Sizes:
    value_heads, key_dim, value_dim = scan.shape[1:]
    heads = (conv.weight.shape[0] - value_heads * value_dim) // max(2 * key_dim, 1)
    return Sizes(max(heads, 0), value_heads, key_dim, value_dim)


class Layout(NamedTuple):
    """For kernels: the sizes, and the channel at which each part starts. Mamba-2's C, B and x are q, k and v here."""

    is_delta: bool
    tiled_heads: bool
    heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    # In a row of the projection.
    convolved: int
    z: int
    b: int
    a: int
    # Among the convolved channels.
    q: int
    k: int
    v: int
    # The norm's groups.
    groups: int
    width: int


def layout_of(size: Sizes, skip: Tensor | None, tiled_heads: bool) -> Layout:
    if skip is None:
        z = 2 * size.keys + size.values
        b, norm = z + size.values, (size.value_heads, size.value_dim)
        return Layout(True, tiled_heads, *size, 0, z, b, b + size.value_heads, 0, size.keys, 2 * size.keys, *norm)
    a, norm = 2 * (size.keys + size.values), (size.heads, size.values // size.heads)
    return Layout(False, False, *size, size.values, 0, a, a, size.values + size.keys, size.values, 0, *norm)


def scan_op(skip: Tensor | None) -> str:
    return "delta_mixer" if skip is None else "mamba_mixer"


def require_own_memory(op: str, states: States, projected: Tensor) -> None:
    pools = {"states.conv": states.conv} | ({} if states.scan is None else {"states.scan": states.scan})
    require_separate(op, pools, {"projected": projected})


def check_delta(
    projected: Tensor, conv: Conv, decay: Decay, norm: Norm, states: States, offsets: Tensor | None
) -> None:
    op = "delta_mixer"
    size = _check_scan(op, conv, decay, states)
    _check(op, projected, 2 * (size.keys + size.values + size.value_heads), conv, states, offsets)
    check_fused(op, "norm", norm, size.value_dim)


def check_mamba(
    projected: Tensor, conv: Conv, decay: Decay, skip: Tensor, norm: Norm, states: States, offsets: Tensor | None
) -> None:
    op = "mamba_mixer"
    size = _check_scan(op, conv, decay, states)
    _check(op, projected, 2 * (size.keys + size.values) + size.value_heads, conv, states, offsets)
    require_floats(op, skip=skip)
    require_shape(op, (size.value_heads,), skip=skip)
    check_fused(op, "norm", norm, size.values)


def check_conv(projected: Tensor, conv: Conv, states: States, offsets: Tensor | None) -> None:
    check_taps("conv_mixer", *conv, conv.weight.shape[0])
    _check("conv_mixer", projected, 3 * conv.weight.shape[0], conv, states, offsets)


def _check_scan(op: str, conv: Conv, decay: Decay, states: States) -> Sizes:
    if states.scan is None:
        raise TypeError(f"{op}: needs states.scan")
    require_dtype(op, "float32", **{"states.scan": states.scan})
    require_axes(op, "pool, value_heads, key_dim, value_dim", scan=states.scan)
    require_shape(op, (states.conv.shape[0], *states.scan.shape[1:]), scan=states.scan)
    size = sizes(conv, states.scan)
    check_heads(op, size.heads, size.value_heads, size.key_dim)
    check_taps(op, *conv, 2 * size.keys + size.values)
    require_floats(op, rate=decay.rate, step_bias=decay.step_bias)
    require_shape(op, (size.value_heads,), rate=decay.rate, step_bias=decay.step_bias)
    if size.values == 0:
        raise ValueError(f"{op}: states.scan has no values, with shape {tuple(states.scan.shape)}")
    return size


def _check(op: str, projected: Tensor, channels: int, conv: Conv, states: States, offsets: Tensor | None) -> None:
    require_floats(op, projected=projected, conv_states=states.conv)
    sequences = count_sequences(op, "channels", offsets, projected=projected)
    require_shape(op, (*projected.shape[:-1], channels), projected=projected)
    require_shape(op, (states.conv.shape[0], conv.weight.shape[1] - 1, conv.weight.shape[0]), conv_states=states.conv)
    require_indices(op, slots=states.slots)
    require_shape(op, (2, sequences), slots=states.slots)
