"""The gated delta rule's cases and workloads."""

import math
from typing import Any

import numpy as np

from tilewright.ops._common.case import KERNEL_FLOATS, Case, Data, Layout, Workload, given, normal
from tilewright.ops.scan.testing import baselines
from tilewright.spec import Shape

Arguments = dict[str, Any]
# Heads of q and k, value heads, key_dim and value_dim.
Heads = tuple[int, int, int, int]


def _uniform(shape: Shape, low: float, high: float, dtype: str = "float32", layout: Layout = "contiguous") -> Data:
    return Data(shape, dtype, lambda rng: rng.uniform(low, high, shape), layout)


def operands(
    tokens: Shape, heads: Heads = (1, 2, 32, 16), dtype: str = "float32", layout: Layout = "contiguous"
) -> Arguments:
    """Keys of about unit length, and decays so weak that a state outlives several chunks."""
    key_heads, value_heads, key_dim, value_dim = heads
    return {
        "q": normal((*tokens, key_heads, key_dim), dtype, layout=layout),
        "k": normal((*tokens, key_heads, key_dim), dtype, key_dim**-0.5, layout),
        "v": normal((*tokens, value_heads, value_dim), dtype, layout=layout),
        "log_decay": _uniform((*tokens, value_heads), -0.04, 0.0, layout=layout),
        "beta": _uniform((*tokens, value_heads), 0.0, 1.0, dtype, layout),
    }


def dense(
    batch: int,
    length: int,
    heads: Heads = (1, 2, 32, 16),
    dtype: str = "float32",
    layout: Layout = "contiguous",
    **changes: Any,
) -> Arguments:
    state = {"initial_state": normal((batch, *heads[1:]), layout=layout), "return_state": True, "normalize_qk": True}
    return operands((batch, length), heads, dtype, layout) | state | changes


def packed(
    offsets: list[int], tokens: int, heads: Heads = (1, 2, 32, 16), dtype: str = "float32", **changes: Any
) -> Arguments:
    state = {"initial_state": normal((len(offsets) - 1, *heads[1:])), "return_state": True, "normalize_qk": True}
    return operands((tokens,), heads, dtype) | state | {"offsets": given(offsets)} | changes


def _case(name: str, arguments: Arguments, *, gradients: bool = True, **settings: Any) -> Case:
    return Case("gated_delta_rule", name, arguments, gradients=gradients, precision=arguments["v"].dtype, **settings)


def _slow(name: str, arguments: Arguments, **settings: Any) -> Case:
    """Triton's interpreter takes nearly a second for each chunk of each head."""
    return _case(name, arguments, slow=("triton",), **settings)


def _edited(arguments: Arguments, where: Any, value: float, *names: str) -> Arguments:
    return arguments | {name: arguments[name].with_value(where, value) for name in names}


def _with_repeated_keys(arguments: Arguments) -> Arguments:
    return arguments | {"k": arguments["k"].edited(lambda k: np.copyto(k, k[:, :1].copy()))}


_TOKENWISE = "q", "k", "v", "log_decay", "beta"
_LAYOUTS: tuple[Layout, ...] = ("shifted", "padded", "strided", "transposed", "swapped", "expanded")
_ONE_HEAD, _TINY, _QWEN = (1, 1, 32, 16), (1, 1, 16, 16), (1, 2, 128, 128)
_RAGGED = [3, 3, 4, 74, 76, 76, 77, 141]
_GPU_ONLY = ("cpu", "triton", "webgpu")
_BAD_OFFSETS = {"that decrease": [0, 9, 5, 20], "past the end": [0, 5, 21], "below 0": [-1, 5, 20]}
_PLAIN: Arguments = {"initial_state": None, "return_state": False, "normalize_qk": False}


def _webgpu_chunks() -> list[Case]:
    """Tensor cores take 16-bit heads of 64 to 128. Each variant is slow to compile, so these share one."""

    def case(name: str, arguments: Arguments, **settings: Any) -> Case:
        return _case(f"tensor cores, {name}", arguments, gradients=False, backends=("webgpu",), **settings)

    def times(arguments: Arguments, factor: Any, *names: str) -> Arguments:
        return arguments | {
            name: arguments[name].edited(lambda x: np.copyto(x, x * factor, "unsafe")) for name in names
        }

    plain = packed(_RAGGED, 150, (2, 4, 72, 40), "bfloat16")
    repeated = plain["k"].edited(lambda k: np.copyto(k, k[:1].copy()))
    growth = 2.0 ** (np.arange(150) / 3 - 25)[:, None, None]
    return [
        case("NaN in no sequence", _edited(plain, np.r_[:3, 141:150], math.nan, *_TOKENWISE)),
        case("NaN in one sequence", _edited(plain, np.s_[4], math.nan, "log_decay")),
        case("values past float16", times(plain, 2.0**40, "v", "initial_state")),
        case("values below float16", times(plain, 2.0**-40, "v", "initial_state")),
        case("values that keep growing", times(plain, growth, "v")),
        case("keys and queries of every size", times(plain, growth * 2.0**15, "q", "k")),
        case("zero keys and queries", _edited(plain, np.s_[5:9], 0.0, "q", "k")),
        case("weak decays after strong ones", _edited(plain, np.s_[6:20], -90.0, "log_decay")),
        case("decays to zero", _edited(plain, np.s_[[9, 35, 36]], -math.inf, "log_decay")),
        case("one key repeated, beta up to 2", plain | {"k": repeated, "beta": _uniform((150, 4), 1, 2, "bfloat16")}),
        case("offsets that decrease", plain | {"offsets": given([3, 3, 4, 74, 9, 76, 77, 141])}, faults=True),
        case("odd, shifted heads", dense(2, 67, (1, 1, 77, 75), "float16", "shifted"), slow=("webgpu",)),
    ]


CASES = [
    *_webgpu_chunks(),
    _case("every option", dense(1, 9, _TINY, "bfloat16"), compiled=True),
    *(
        _slow(f"heads of 128, {dtype}", dense(1, 70, _QWEN, dtype), compiled=dtype != "float16")
        for dtype in KERNEL_FLOATS
    ),
    _case("no options", operands((1, 70), _ONE_HEAD, "bfloat16")),
    *(_slow(f"no options, {dtype}", operands((2, 130), _ONE_HEAD, dtype)) for dtype in KERNEL_FLOATS),
    _case("whole and part tiles of tokens", packed([0, 16, 33, 64], 64, (2, 4, 7, 33)), backends=("cpu",)),
    _case("length 0", dense(2, 0, _TINY, "bfloat16")),
    *(_slow(f"length {length}", dense(2, length, _TINY, "bfloat16")) for length in (2, 63, 64, 65)),
    *(_case(f"one token, {dtype}", dense(2, 1, (2, 4, 24, 40), dtype), gradients=False) for dtype in KERNEL_FLOATS),
    _case("one token, no options", operands((2, 1), _TINY)),
    _case("a scale, and no initial state", dense(1, 20, _TINY, scale=-0.7, initial_state=None)),
    _slow("the state not returned", dense(1, 40, dtype="float16", return_state=False)),
    _case("two value heads for each of two", dense(1, 5, (2, 4, 16, 8), "bfloat16")),
    _slow("three value heads for each of two", dense(2, 35, (2, 6, 16, 8), "bfloat16")),
    _case("odd heads", dense(1, 67, (1, 1, 21, 75), "float16")),
    _slow("keys of one channel", dense(1, 40, (1, 1, 1, 24), normalize_qk=False, k=_uniform((1, 40, 1, 1), -1, 1))),
    _slow("values of one channel", dense(1, 40, (1, 1, 24, 1), "bfloat16")),
    _slow("keys of 256", dense(1, 40, (1, 1, 256, 48), "bfloat16")),
    _slow("keys of 200, float32", dense(1, 20, (1, 1, 200, 16))),
    *(_slow(f"{layout} inputs", dense(2, 9, (2, 2, 16, 16), "float16", layout)) for layout in _LAYOUTS),
    _case("padded inputs of one head", dense(2, 9, _TINY, "float16", "padded")),
    _case("TMA", dense(1, 67, (1, 1, 24, 40), "bfloat16"), force={"triton.scan.use_tma": True}),
    _slow("gates of other dtypes", dense(1, 40, _TINY, log_decay=_uniform((1, 40, 1), -0.1, 0, "bfloat16"))),
    _slow("no decay", _edited(dense(1, 100, _ONE_HEAD), ..., 0.0, "log_decay")),
    _case("strong decays", dense(1, 70, _ONE_HEAD, log_decay=_uniform((1, 70, 1), -40.0, 0.0))),
    _case("weak decays after strong ones", _edited(dense(1, 70, _ONE_HEAD), np.s_[:, 3:20], -90.0, "log_decay")),
    _case("decays to zero", _edited(dense(1, 50, _ONE_HEAD), np.s_[:, [5, 31, 32]], -math.inf, "log_decay")),
    _slow(
        "decays to zero, bfloat16", _edited(dense(1, 90, dtype="bfloat16"), np.s_[:, 31::33], -math.inf, "log_decay")
    ),
    _slow("beta of 0", _edited(dense(1, 40, _ONE_HEAD), np.s_[:, ::3], 0.0, "beta")),
    *(
        _slow(f"beta up to 2, {dtype}", dense(1, 130, _ONE_HEAD, dtype, beta=_uniform((1, 130, 1), 0.0, 2.0)))
        for dtype in ("float32", "bfloat16")
    ),
    _slow("one key repeated, float32", _with_repeated_keys(dense(1, 70))),
    # Some gradients here cancel to less than a 16-bit state's rounding. test_scan.py bounds their error as a whole.
    _slow("one key repeated, float16", _with_repeated_keys(dense(1, 70, dtype="float16")), gradients=False),
    _case(
        "one key repeated, beta up to 2",
        _with_repeated_keys(dense(1, 70, dtype="bfloat16", beta=_uniform((1, 70, 2), 1.0, 2.0))),
        gradients=False,
    ),
    _case("keys far from unit length", dense(1, 40, _ONE_HEAD, "float16", k=normal((1, 40, 1, 32), "float16", 3000.0))),
    _case("zero keys and queries", _edited(dense(1, 40, _ONE_HEAD, "bfloat16"), np.s_[:, 5:9], 0.0, "q", "k")),
    _case("no sequences", dense(0, 5)),
    _case("no value channels", dense(1, 5, (1, 1, 16, 0)), all_zeros=True),
    _case("packed", packed([3, 3, 4, 74, 76], 80, _ONE_HEAD, "bfloat16")),
    *(_slow(f"packed, {dtype}", packed(_RAGGED, 150, _ONE_HEAD, dtype)) for dtype in ("float32", "float16")),
    _slow("packed heads of 128", packed([1, 2, 70], 72, _QWEN, "bfloat16"), compiled=True),
    _slow("packed, no options", packed([0, 30, 40], 40, dtype="bfloat16", **_PLAIN)),
    _slow("int64 offsets, strided", packed([2, 5, 9], 11, _TINY) | {"offsets": given([2, 5, 9], "int64", "strided")}),
    _case("more sequences than programs", packed([0, 2, 4, 7], 7, (1, 4, 16, 16)), gradients=False),
    _case("NaN in no sequence", _edited(packed([2, 7, 40], 45, _TINY), np.r_[:2, 40:45], math.nan, *_TOKENWISE)),
    _case("packed, no sequences", packed([3], 5), gradients=False, all_zeros=True),
    _case("packed, no tokens", packed([0, 0, 0], 0)),
    *(_case(f"offsets {name}", packed(bad, 20, _TINY), faults=True) for name, bad in _BAD_OFFSETS.items()),
    *(
        _case(f"many chunks, heads {heads}", dense(2, 333, heads, dtype, normalize_qk=normalize), slow=_GPU_ONLY)
        for heads, dtype, normalize in [
            ((2, 4, 128, 128), "bfloat16", True),
            ((2, 2, 128, 128), "bfloat16", False),
            ((1, 2, 64, 64), "float16", True),
            ((1, 1, 96, 192), "float16", True),
            ((1, 1, 256, 256), "float16", False),
        ]
    ),
    _case("600 sequences", packed([at * 3 // 2 for at in range(601)], 905, _TINY, "bfloat16"), slow=_GPU_ONLY),
]


def _workload(name: str, tokens: Shape, *, backward: bool = False, **options: Any) -> Workload:
    heads, value_heads, dim = 16, 32, 128
    forward_bytes = math.prod(tokens) * (heads + value_heads) * dim * 2 * 2
    return Workload(
        "gated_delta_rule",
        f"{name}, {heads}/{value_heads} heads of {dim}" + ", with backward" * backward,
        operands(tokens, (heads, value_heads, dim, dim), "bfloat16") | {"normalize_qk": True} | options,
        # The backward pass reads the inputs and dout, and writes the inputs' gradients.
        moved_bytes=forward_bytes * 8 // 3 if backward else forward_bytes,
        baselines={"FLA": baselines.fla},
        backward=backward,
    )


WORKLOADS = [
    _workload("8,192 tokens", (1, 8192)),
    _workload("8,192 tokens", (1, 8192), backward=True),
    _workload("8 packed sequences of 1,000", (8000,), offsets=given(list(range(0, 8001, 1000)))),
]
