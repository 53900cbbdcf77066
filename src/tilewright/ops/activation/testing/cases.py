"""The gate's cases, which are also those of each activation."""

from tilewright.ops._common.case import KERNEL_FLOATS, Case, Data, Layout, given, normal
from tilewright.ops.activation.contract import ACTIVATIONS
from tilewright.spec import Shape


def _case(name: str, gate: Data, up: Data | None = None, activation: str | None = "silu") -> Case:
    arguments = {"gate": gate, "up": up or gate, "activation": activation}
    return Case("gated", name, arguments, gradients=True, compiled=name == "bfloat16")


def _operands(shape: Shape, dtype: str, layout: Layout = "contiguous") -> tuple[Data, Data]:
    """Most products of normal values are so far under the largest that 16 bits could not tell them from 0."""
    gate = Data(shape, dtype, lambda rng: rng.uniform(-2, 3, shape), layout)
    return gate, Data(shape, dtype, lambda rng: rng.uniform(1, 2, shape) * rng.choice([-1, 1], shape), layout)


_EXTREMES = given([-60000.0, -3000.5, -90.0, -45.0, -1e-4, 0.0, 1e-4, 45.0, 90.0, 3000.5, 60000.0], "float32")
_NANS = given([1.0, float("nan"), -float("nan"), -2.0], "float32")

CASES = [
    *(_case(str(name), normal((7, 131)), activation=name) for name in ACTIVATIONS),
    *(_case(f"{name}, far from 0", _EXTREMES, normal((11,)), name) for name in ACTIVATIONS if name != "exp"),
    *(Case("gated", f"{name}, NaN", {"gate": _NANS, "up": normal((4,)), "activation": name}) for name in ACTIVATIONS),
    *(_case(dtype, *_operands((2, 3, 1536), dtype)) for dtype in KERNEL_FLOATS),
    _case("halves of wider rows", *_operands((5, 48), "bfloat16", "padded")),
    _case("transposed", normal((5, 48), layout="transposed"), normal((5, 48), layout="expanded")),
    _case("two dtypes", normal((3, 5), "float16", layout="shifted"), normal((3, 5))),
    _case("no rows", normal((0, 8))),
]
