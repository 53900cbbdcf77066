"""The cases and workloads of the mixture-of-experts layer, and of its steps."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.ops._common.case import KERNEL_FLOATS, Case, Data, Layout, Workload, given, integers, normal
from tilewright.ops._common.quantized_data import mixed_stack, random_weight
from tilewright.ops.moe.contract import SCORES, ClampedSwiGLU, SharedExpert
from tilewright.ops.moe.testing import baselines
from tilewright.ops.norm.contract import Norm
from tilewright.quant.weight import Quantized
from tilewright.spec import Shape

_LAYOUTS: tuple[Layout, ...] = ("shifted", "padded", "strided", "transposed", "expanded")
_SIZES = {"block_m": 16, "block_n": 32, "block_k": 16}
_SMALL_GRADIENT_TILES = {f"triton.moe_weight_gradient.{field}": size for field, size in _SIZES.items()} | {
    "triton.moe_weight_gradient.programs": 3
}
_ONLY_ON_CUDA: dict[str, Any] = {"backends": ("triton",), "slow": ("triton",)}
_NO_SUBGROUPS = {"webgpu.device.subgroups": False}
_FOLDED = {"webgpu.device.grid_limit": 5}
_SMALL_BINDINGS = {"webgpu.device.binding_bytes": 4096}


def _small_tiles(*rules: str) -> dict[str, int]:
    sizes = {"block_m": 32, "tail_m": 16, "block_n": 16, "block_k": 16, "group_m": 2}
    return {f"triton.moe_{rule}.{field}": size for rule in rules for field, size in sizes.items()}


def _permutation(shape: Shape, dtype: str = "int32", layout: Layout = "contiguous") -> Data:
    return Data(shape, dtype, lambda rng: rng.permutation(math.prod(shape)), layout)


def _layer_arguments(
    experts: Data, sizes: Shape, dtype: str = "float32", layout: Layout = "contiguous"
) -> dict[str, Any]:
    num_experts, hidden, inner = sizes
    return {
        "x": normal((*experts.shape[:-1], hidden), dtype, layout=layout),
        "gate_up": normal((num_experts, 2 * inner, hidden), dtype, max(hidden, 1) ** -0.5, layout),
        "down": normal((num_experts, hidden, inner), dtype, max(inner, 1) ** -0.5, layout),
        "experts": experts,
        "weights": normal(experts.shape, scale=0.5, layout=layout),
    }


def _route(name: str, logits: Data, top_k: int, *, compiled: bool = False, force: Any = (), **options: Any) -> Case:
    arguments = {"logits": logits, "top_k": top_k} | options
    return Case("moe_route", name, arguments, dict(force), gradients=True, compiled=compiled)


def _bias(num_experts: int) -> Data:
    return replace(normal((num_experts,), scale=0.2), differentiable=False)


_FAR = given([[-200.0, -201.0, -300.0, -199.5], [30.0, 40.0, 20.0, 50.0], [900.0, 0.0, -900.0, 1.0]], "float32")
_SPECIAL = given(
    [[np.nan] * 4, [1.0, np.nan, 3.0, 2.0], [-np.inf, 0.5, -np.inf, -np.inf], [-0.0, 0.0, -1.0, 0.0]], "float32"
)

_GROUPED: dict[str, Any] = {"score": "sigmoid", "groups": 8, "top_groups": 4}

_ROUTE_CASES = [
    _route("128 experts", normal((2, 11, 128), "bfloat16", 2.0), 8, compiled=True),
    _route("one token", normal((32,), "float16"), 8, score="sigmoid", bias=_bias(32), compiled=True),
    *(
        _route(
            f"{score}{', renormalised' * renormalize}{', biased' * biased}",
            normal((19, 13), scale=2.0),
            3,
            score=score,
            renormalize=renormalize,
            bias=_bias(13) if biased else None,
        )
        for score in SCORES
        for renormalize in (False, True)
        for biased in (False, True)
    ),
    *(_route(f"{score}, far from 0", _FAR, 2, score=score) for score in SCORES),
    *(
        Case("moe_route", f"{score}, NaN, infinities and zeros", {"logits": _SPECIAL, "top_k": 3, "score": score})
        for score in SCORES
    ),
    _route("DeepSeek-V3's groups", normal((2, 256)), 8, **_GROUPED, bias=_bias(256), compiled=True),
    _route("padded groups", normal((21, 30)), 4, groups=5, top_groups=2, renormalize=False, compiled=True),
    _route("groups that tie", integers((9, 24), -1, 2, "float32"), 5, **_GROUPED),
    Case("moe_route", "groups, NaN and infinities", {"logits": _SPECIAL, "top_k": 2, "score": "sigmoid", "groups": 2}),
    _route("eps", normal((19, 13), scale=3.0), 3, score="sigmoid", eps=0.3, bias=_bias(13)),
    _route("scales", normal((19, 70)), 3, scales=normal((70,), "bfloat16")),
    Case("moe_route", "scales, no gradients", {"logits": normal((3, 70)), "top_k": 40, "scales": normal((70,))}),
    _route("ties", integers((18, 40), 0, 3, "float32"), 6, renormalize=False),
    _route("512 experts", normal((3, 512)), 10, renormalize=False),
    _route("every expert", normal((3, 5)), 5),
    _route("one expert", normal((3, 1)), 1),
    *(_route(f"{layout} logits", normal((3, 2, 6), "float16", layout=layout), 2) for layout in _LAYOUTS),
    _route("no tokens", normal((0, 8)), 2),
    _route("no subgroups, a folded grid", normal((23, 70)), 4, renormalize=False, force=_NO_SUBGROUPS | _FOLDED),
]


def _dispatch(name: str, experts: Data, num_experts: int, **settings: Any) -> Case:
    return Case("moe_dispatch", name, {"experts": experts, "num_experts": num_experts}, **settings)


_DISPATCH_CASES = [
    _dispatch("many routes, some dropped", integers((1100, 8), -1, 6), 6, compiled=True),
    _dispatch("int64, leading axes", integers((3, 7, 3), -1, 5, "int64"), 5, compiled=True),
    _dispatch("more experts than routes", integers((20, 2), 0, 70).with_value((0, 0), 69), 70),
    _dispatch("all on one expert", integers((70, 2), 2, 3), 4, force={"triton.moe_dispatch.block": 32}),
    _dispatch("all dropped", integers((5, 2), -1, 0), 3),
    *(_dispatch(f"{layout} experts", integers((9, 4), -1, 3, layout=layout), 3) for layout in _LAYOUTS),
    _dispatch("no tokens", integers((0, 2), 0, 1), 3, all_zeros=True),
    _dispatch("no subgroups, a folded grid", integers((99, 3), -1, 11), 11, force=_NO_SUBGROUPS | _FOLDED),
    *(_dispatch(f"expert {bad}", given([[0, 1], [bad, 2]]), 3, faults=True) for bad in (-2, 3, 2**31 - 1)),
]


def _grouped(
    name: str,
    offsets: Data | list[int],
    sizes: Shape,
    dtype: str = "float32",
    layout: Layout = "contiguous",
    *,
    x: Data | None = None,
    gradients: bool = True,
    **settings: Any,
) -> Case:
    rows, outs, ins = sizes
    offsets = offsets if isinstance(offsets, Data) else given(offsets, layout="strided")
    weight = normal((offsets.shape[0] - 1, outs, ins), dtype, max(ins, 1) ** -0.5, layout)
    arguments = {"x": x or normal((rows, ins), dtype, layout=layout), "weight": weight, "offsets": offsets}
    return Case("grouped_linear", name, arguments, gradients=gradients, **settings)


_UNOWNED_NAN = normal((20, 12)).with_value(np.r_[:3, 15:20], np.nan)

_GROUPED_CASES = [
    *(_grouped(dtype, [0, 140, 140, 215], (215, 256, 128), dtype, compiled=True) for dtype in KERNEL_FLOATS[1:]),
    _grouped("several of the largest tiles", [0, 0, 150], (150, 640, 256), "bfloat16", compiled=True),
    _grouped("float32 weights", [0, 150], (150, 128, 256), x=normal((150, 256), "bfloat16"), compiled=True),
    _grouped("float32, odd sizes", [0, 5, 5, 75], (75, 67, 35), compiled=True),
    _grouped(
        "small tiles",
        [0, 33, 33, 90],
        (93, 24, 20),
        force=_small_tiles("gemm", "input_gradient") | _SMALL_GRADIENT_TILES,
    ),
    _grouped(
        "wide tiles, NaN in rows that no expert owns",
        [3, 200, 200, 227],
        (300, 264, 136),
        "float16",
        x=normal((300, 136), "float16").with_value(np.r_[:3, 227:300], np.nan),
        **_ONLY_ON_CUDA,
    ),
    _grouped(
        "wide tiles, offsets that decrease", [0, 90, 80], (150, 256, 256), "float16", faults=True, **_ONLY_ON_CUDA
    ),
    _grouped("NaN in rows that no expert owns", [3, 9, 15], (20, 10, 12), x=_UNOWNED_NAN),
    _grouped(
        "few rows, NaN in those that no expert owns",
        [1, 1, 3, 3, 4, 4],
        (5, 7, 21),
        "bfloat16",
        x=normal((5, 21), "bfloat16").with_value([0, 4], np.nan),
        gradients=False,
        force={"triton.moe_grouped_gemv.block_k": 16, "triton.moe_grouped_gemv.block_n": 4},
        backends=("triton",),
        compiled=True,
    ),
    _grouped("no expert has rows", [0, 0, 0], (4, 8, 8), all_zeros=True),
    _grouped("512 experts", [0] * 200 + [3] * 312 + [7], (7, 8, 8), layout="transposed", gradients=False),
    _grouped("int64 offsets", given([0, 2, 9], "int64"), (9, 8, 8)),
    _grouped("float32 rows, bfloat16 weights", [0, 4, 9], (9, 16, 24), "bfloat16", x=normal((9, 24))),
    *(_grouped(f"{layout} inputs", [0, 4, 9], (9, 16, 24), "float16", layout) for layout in _LAYOUTS),
    _grouped("no rows", [0, 0, 0], (0, 8, 8), all_zeros=True),
    _grouped("no outputs", [0, 1, 3], (3, 0, 8), all_zeros=True),
    _grouped("no inputs", [0, 1, 3], (3, 8, 0), all_zeros=True),
    _grouped("small bindings, a folded grid", [0, 9, 20, 40], (40, 24, 32), force=_SMALL_BINDINGS | _FOLDED),
    *(
        _grouped(f"offsets {offsets}", offsets, (6, 8, 8), faults=True)
        for offsets in ([0, 4, 7], [0, 5, 3], [-1, 2, 6], [0, 2**31 - 1, 6])
    ),
    *(
        _grouped(f"few rows, offsets {offsets}", offsets, (2, 8, 8), gradients=False, faults=True, backends=("triton",))
        for offsets in ([0, 1, 3], [0, 2, 1], [-1, 1, 2])
    ),
]


def _combine(name: str, rows: Data, slots: Data, weights: Data | None = None, **settings: Any) -> Case:
    arguments = {"rows": rows, "slots": slots, "weights": weights or normal(slots.shape, layout=slots.layout)}
    return Case("moe_combine", name, arguments, gradients=True, **settings)


_COMBINE_CASES = [
    *(
        _combine(dtype, normal((24, 2048), dtype), _permutation((3, 8)), compiled=dtype == "bfloat16")
        for dtype in KERNEL_FLOATS
    ),
    *(
        _combine(f"width {width}", normal((6, width), "float16"), _permutation((3, 2)), all_zeros=width == 0)
        for width in (0, 1, 7, 4100)
    ),
    _combine(
        "NaN in dropped rows and weights",
        normal((5, 24)).with_value([0, 4], np.nan),
        given([[1, -1], [-1, -1], [3, 2]]),
        normal((3, 2)).with_value(([0, 1, 1], [1, 0, 1]), np.nan),
    ),
    _combine("rows used many times", normal((4, 16)), integers((2, 3, 11), -1, 4, "int64"), compiled=True),
    _combine("bfloat16 weights", normal((6, 16), "bfloat16"), _permutation((3, 2)), normal((3, 2), "bfloat16")),
    *(
        _combine(f"{layout} inputs", normal((6, 16), "float16", layout=layout), _permutation((3, 2), layout=layout))
        for layout in _LAYOUTS
    ),
    _combine("no tokens", normal((2, 8)), _permutation((0, 2)), all_zeros=True),
    _combine("no rows", normal((0, 8)), given([[-1, -1]]), all_zeros=True),
    _combine("no routes", normal((2, 8)), _permutation((3, 0)), all_zeros=True),
    _combine(
        "small bindings, a folded grid",
        normal((12, 200)),
        integers((70, 2), -1, 12),
        # Both the rows and the result span bindings, within the 16 that Dawn allows.
        force={"webgpu.device.binding_bytes": 8192} | _FOLDED,
    ),
    *(_combine(f"slot {bad}", normal((4, 8)), given([[0, bad]]), faults=True) for bad in (-2, 4, 2**31 - 1)),
]


_SORTED = {"triton.moe.few_tokens": 0, "webgpu.moe.few_tokens": 0}
_UNSORTED = {"triton.moe.few_tokens": 99, "webgpu.moe.few_tokens": 99}


def _trained(name: str, arguments: dict[str, Any], force: Any = (), **settings: Any) -> Case:
    """Gradients take the sorted path on Triton, however few the tokens."""
    return Case("moe", name, arguments, {"webgpu.moe.few_tokens": 0, **dict(force)}, gradients=True, **settings)


def _both_paths(name: str, arguments: dict[str, Any], force: Any = (), **settings: Any) -> list[Case]:
    unsorted = Case("moe", f"{name}, unsorted", arguments, _UNSORTED | dict(force), **settings)
    return [_trained(name, arguments, force, **settings), unsorted]


def _with_residual(arguments: dict[str, Any], dtype: str | None = None) -> dict[str, Any]:
    x = arguments["x"]
    return arguments | {"residual": normal(x.shape, dtype or x.dtype, layout=x.layout), "scale": 0.22}


_SMALL = (3, 24, 16)
_THREE_TOKENS = integers((3, 2), 0, 3)


def _dropped_with_nan() -> dict[str, Any]:
    arguments = _layer_arguments(given([[2, -1], [-1, -1], [1, 2]]), _SMALL)
    unread = {"x": 1, "gate_up": 0, "down": 0, "weights": ([0, 1, 1], [1, 0, 1])}
    return arguments | {name: arguments[name].with_value(where, np.nan) for name, where in unread.items()}


def _shared(hidden: int, inner: int, dtype: str = "float32", sides: int = 2, has_gate: bool = True) -> SharedExpert:
    shapes = (sides * inner, hidden), (hidden, inner), (1, hidden)
    return SharedExpert(*(normal(shape, dtype, max(shape[1], 1) ** -0.5) for shape in shapes[: 2 + has_gate]))


def _biases(num_experts: int, hidden: int, stacked: int, layout: Layout = "contiguous") -> dict[str, Any]:
    widths = {"gate_up_bias": stacked, "down_bias": hidden}
    return {name: normal((num_experts, width), layout=layout) for name, width in widths.items()}


def _norm(hidden: int, dtype: str = "float32") -> dict[str, Any]:
    return {"norm": Norm(normal((hidden,), dtype, 0.3), 0.1, 1.0)}


def _options_cases() -> list[Case]:
    """Each with gradients, sorted without them, and unsorted."""
    experts, clamped = integers((9, 2), -1, 3).with_value(1, -1), {"activation": ClampedSwiGLU(0.8, 1.3)}
    ungated = {"gate_up": normal((3, 11, 37), scale=0.2), "gated": False, "activation": "relu2"}
    variants = {
        "biases, clamped": _layer_arguments(experts, _SMALL) | _biases(3, 24, 32, "strided") | clamped,
        "a norm, a shared expert with a gate": _with_residual(_layer_arguments(experts, _SMALL))
        | {"shared": _shared(24, 21), **_norm(24)},
        "ungated, with biases and a shared expert": _with_residual(_layer_arguments(experts, (3, 37, 11)))
        | {"shared": _shared(37, 40, sides=1, has_gate=False), **_biases(3, 37, 11), **ungated},
    }
    return [
        case
        for name, arguments in variants.items()
        for case in (*_both_paths(name, arguments), Case("moe", f"{name}, no gradients", arguments, _SORTED))
    ]


_EVERY_OPTION = {"shared": _shared(128, 64, "float16"), **_biases(2, 128, 128), **_norm(128, "float16")}
_MANY_ROUTES = integers((500, 2), -1, 3)
_WIDE = {
    "biases": _layer_arguments(_MANY_ROUTES, (4, 200, 136), "bfloat16") | _biases(4, 200, 272),
    "ungated": _layer_arguments(_MANY_ROUTES, (3, 48, 264), "bfloat16")
    | {"gate_up": normal((3, 264, 48), "bfloat16", 0.15), "gated": False, "activation": "relu2"},
}
_LAYER_CASES = [
    *_options_cases(),
    Case(
        "moe",
        "slabs of tokens",
        _with_residual(_layer_arguments(integers((11, 2), -1, 3), _SMALL)) | {"shared": _shared(24, 8)},
        {"cpu.moe.slabs": 3},
        backends=("cpu",),
    ),
    *_both_paths(
        "every option",
        _layer_arguments(integers((5, 2), 0, 2), (2, 128, 64), "float16") | _EVERY_OPTION,
        compiled=True,
        slow=("triton", "webgpu"),
    ),
    *_both_paths("only a shared expert", _layer_arguments(integers((3, 0), 0, 3), _SMALL) | {"shared": _shared(24, 8)}),
    *_both_paths("an empty shared expert", _layer_arguments(_THREE_TOKENS, _SMALL) | {"shared": _shared(24, 0)}),
    *_both_paths("biases, expert 3", _layer_arguments(given([[0, 3]]), _SMALL) | _biases(3, 24, 32), faults=True),
    _trained("full tiles", _layer_arguments(integers((150, 2), 0, 2), (2, 256, 256), "bfloat16"), compiled=True),
    Case("moe", "one token", _layer_arguments(integers((1, 8), 0, 2), (2, 1024, 32), "bfloat16"), compiled=True),
    _trained("low tiles", _layer_arguments(integers((20, 2), 0, 2), (2, 128, 128), "float16"), compiled=True),
    Case("moe", "sorted, no gradients", _layer_arguments(integers((2, 9, 2), -1, 3), _SMALL, "float16"), _SORTED),
    _trained(
        "small tiles",
        _layer_arguments(integers((35, 2), -1, 2), (2, 20, 18)),
        _small_tiles("gate_up", "gemm", "gated_gradient", "input_gradient")
        | _SMALL_GRADIENT_TILES
        | {"triton.moe_gate_backward.block": 8},
    ),
    # A clamp's derivative jumps, so with gate and up in 16 bits it has no one right value.
    Case("moe", "wide tiles, clamped", _WIDE["biases"] | {"activation": ClampedSwiGLU(0.8, 1.3)}, **_ONLY_ON_CUDA),
    *(
        case
        for name, arguments in _WIDE.items()
        for case in (
            _trained(f"wide tiles, {name}", arguments, **_ONLY_ON_CUDA),
            Case("moe", f"wide tiles, {name}, no gradients", arguments, **_ONLY_ON_CUDA),
        )
    ),
    Case(
        "moe",
        "rows in pieces",
        _layer_arguments(integers((2, 3), 0, 3), (3, 72, 40)),
        _UNSORTED
        | {"triton.moe_gate_up_gemv.block_k": 32, "triton.moe_down_gemv.block_k": 16}
        | {"webgpu.moe_gate_up_gemv.team": 4, "webgpu.moe_down_gemv.team": 4},
    ),
    *_both_paths("odd sizes", _with_residual(_layer_arguments(integers((2, 2, 3), -1, 4), (4, 37, 11), "float16"))),
    *_both_paths(
        "float32 residual",
        _with_residual(_layer_arguments(_THREE_TOKENS, _SMALL, "bfloat16"), "float32"),
        precision="bfloat16",
    ),
    *_both_paths(
        "float32 tokens, bfloat16 experts", _layer_arguments(_THREE_TOKENS, _SMALL, "bfloat16") | {"x": normal((3, 24))}
    ),
    *_both_paths("gelu_tanh", _layer_arguments(_THREE_TOKENS, _SMALL) | {"activation": "gelu_tanh"}),
    *_both_paths("NaN wherever nothing is routed", _dropped_with_nan()),
    *_both_paths("an expert named twice, int64", _layer_arguments(given([[1, 1], [0, 1]], "int64"), _SMALL)),
    *_both_paths("a single vector", _layer_arguments(given([2, 0]), _SMALL)),
    _trained("all on one expert", _layer_arguments(integers((140, 1), 1, 2), _SMALL, "bfloat16")),
    Case("moe", "512 experts", _layer_arguments(given([[511, 0], [300, 511]]), (512, 8, 8)), _SORTED),
    Case("moe", "512 experts, unsorted", _layer_arguments(given([[511, 0], [300, 511]]), (512, 8, 8))),
    *(
        case
        for layout in _LAYOUTS
        for case in _both_paths(
            f"{layout} inputs",
            _with_residual(_layer_arguments(integers((3, 2), 0, 2, layout=layout), (2, 24, 16), "float16", layout)),
        )
    ),
    *_both_paths("no tokens", _layer_arguments(integers((0, 2), 0, 3), _SMALL), all_zeros=True),
    *_both_paths("no routes", _with_residual(_layer_arguments(integers((3, 0), 0, 3), _SMALL))),
    *_both_paths("no inner width", _with_residual(_layer_arguments(_THREE_TOKENS, (3, 24, 0)))),
    *_both_paths(
        "small bindings, no subgroups, a folded grid",
        _layer_arguments(_THREE_TOKENS, _SMALL),
        _SMALL_BINDINGS | _NO_SUBGROUPS | _FOLDED,
    ),
    *(
        case
        for bad in (-2, 3)
        for case in _both_paths(f"expert {bad}", _layer_arguments(given([[0, bad]]), _SMALL), faults=True)
    ),
]


_ON_A_GPU = ("triton", "webgpu")


def _quantized_grouped(
    name: str, weight: Quantized, offsets: list[int], dtype: str = "bfloat16", **settings: Any
) -> Case:
    arguments = {"x": normal((45, weight.shape[-1]), dtype), "weight": weight, "offsets": given(offsets)}
    return Case("grouped_linear", f"quantised, {name}", arguments, precision=dtype, **settings)


def _in_slabs(slab_bytes: int) -> dict[str, Any]:
    return {
        "force": {"triton.moe_slabs.enabled": True, "triton.moe_slabs.max_bytes": slab_bytes},
        "backends": ("triton",),
    }


_STACK = random_weight("q4_k", (3, 20, 256))
_QUANTIZED_GROUPED_CASES = [
    _quantized_grouped("q4_k", _STACK, [2, 39, 39, 42], compiled=True),
    _quantized_grouped("q5_1", random_weight("q5_1", (2, 70, 96)), [0, 1, 45], "float32", slow=_ON_A_GPU),
    _quantized_grouped("float16", _STACK, [0, 9, 9, 45], "float16", slow=_ON_A_GPU),
    _quantized_grouped("a gradient", _STACK, [0, 9, 9, 45], gradients=True, **_ONLY_ON_CUDA),
    _quantized_grouped("offsets that decrease", _STACK, [0, 9, 8, 45], faults=True),
    _quantized_grouped("in slabs", random_weight("q8_0", (3, 8, 32)), [2, 9, 30, 42], **_in_slabs(1024)),
    _quantized_grouped(
        "in slabs, offsets that decrease", _STACK, [0, 9, 8, 45], faults=True, slow=_ON_A_GPU, **_in_slabs(1)
    ),
]


def _quantized_layer(
    name: str,
    tokens: int,
    formats: tuple[str | None, str | None],
    hidden: int = 256,
    inner: int = 96,
    changes: dict[str, Any] | None = None,
    dtype: str = "bfloat16",
    **settings: Any,
) -> Case:
    """A format of None is a dense stack."""
    gate_up, down = (
        random_weight(format, shape) if format else normal(shape, "bfloat16", shape[-1] ** -0.5)
        for format, shape in zip(formats, ((4, 2 * inner, hidden), (4, hidden, inner)), strict=True)
    )
    arguments = {
        "x": normal((tokens, hidden), dtype),
        "gate_up": gate_up,
        "down": down,
        "experts": integers((tokens, 3), 0, 4).with_value(np.s_[:1, 1], -1),
        "weights": normal((tokens, 3)),
        "residual": normal((tokens, hidden), dtype),
        "scale": 0.7,
    }
    return Case("moe", f"quantised, {name}, {tokens} tokens", arguments | (changes or {}), precision=dtype, **settings)


def _quantized_shared(formats: tuple[str, str], inner: int) -> dict[str, Any]:
    gate_up, down = random_weight(formats[0], (2 * inner, 256)), random_weight(formats[1], (256, inner))
    return {"shared": SharedExpert(gate_up, down, normal((1, 256), "bfloat16", 0.1)), **_norm(256, "bfloat16")}


_CLAMPED = {"activation": ClampedSwiGLU(0.8, 1.3), **_biases(4, 256, 192)}
_UNGATED = {"gate_up": random_weight("q4_k", (4, 96, 256)), "gated": False, "activation": "relu2"}
_QUANTIZED_OPTIONS = {
    "a shared expert in other formats": _quantized_shared(("q8_0", "q6_k"), 256),
    "a dense shared expert": {"shared": _shared(256, 20, "bfloat16")},
    "biases, clamped": _CLAMPED,
    "ungated": _UNGATED,
}
_MIXED = {"gate_up": mixed_stack("iq2_xxs", "mxfp4", (4, 64, 256)), **_biases(4, 256, 64)}
_MIXED_SHARED = {"shared": SharedExpert(mixed_stack("q4_0", "q8_0", (64, 256)), random_weight("q4_0", (256, 32)))}
_GEMVS = ("triton.moe_quantized_gate_up_gemv", "triton.moe_quantized_down_gemv")
_INTEGERS: dict[str, Any] = {"force": {f"{rule}.takes_integers": True for rule in _GEMVS}, "backends": ("triton",)}
_INTEGER_FORMATS = ("q4_k", "q6_k"), ("q2_k", "q8_0"), ("iq4_xs", "iq2_xxs")
_NARROW = {f"{rule}.block_groups": 32 for rule in _GEMVS}
_QUANTIZED_LAYER_CASES = [
    *(
        _quantized_layer(f"gate and up differ{name}", tokens, (None, "q4_0"), 256, 32, changes, **settings)
        for name, tokens, changes, settings in (
            ("", 2, _MIXED | _quantized_shared(("q4_0", "q4_0"), 32), {"compiled": True}),
            ("", 11, _MIXED, {}),
            (" in the shared expert", 2, _MIXED_SHARED, {"slow": _ON_A_GPU}),
            (" in both", 2, _MIXED | _MIXED_SHARED, {"slow": _ON_A_GPU}),
        )
    ),
    *(
        _quantized_layer(
            name, tokens, ("q4_k", "q5_0"), changes=changes, compiled=tokens == 2, slow=_ON_A_GPU * (tokens > 2)
        )
        for name, changes in _QUANTIZED_OPTIONS.items()
        for tokens in (2, 11)
    ),
    _quantized_layer(
        "only the shared expert", 1, (None, None), 256, 8, _quantized_shared(("q4_0", "q4_0"), 32), slow=_ON_A_GPU
    ),
    _quantized_layer("in slabs, with biases", 5, ("q4_0", "q5_1"), 32, 32, _biases(4, 32, 64), **_in_slabs(8192)),
    *(_quantized_layer("two formats", tokens, ("q4_k", "q5_0"), compiled=True) for tokens in (1, 11)),
    *(_quantized_layer("q8_0 and q6_k", tokens, ("q8_0", "q6_k"), 160, 512, slow=_ON_A_GPU) for tokens in (2, 90)),
    *(
        _quantized_layer("no residual", tokens, ("q4_0", "q5_1"), 64, 32, {"residual": None}, slow=_ON_A_GPU)
        for tokens in (2, 11)
    ),
    *(
        _quantized_layer(
            f"x as integers, {'/'.join(formats)}",
            2,
            formats,
            256,
            256,
            _norm(256, "bfloat16"),
            **_INTEGERS,
            slow=("triton",) * (formats[0] != "q4_k"),
        )
        for formats in _INTEGER_FORMATS
    ),
    _quantized_layer("several blocks of K", 1, ("q4_0", "q5_1"), 1056, 352, force=_NARROW, **_ONLY_ON_CUDA),
    _quantized_layer("a dense down", 1, ("q5_k", None), inner=20),
    _quantized_layer("a dense down", 11, ("q5_k", None), inner=20, slow=_ON_A_GPU),
    _quantized_layer("a dense gate_up", 1, (None, "q8_0"), 40, 32, slow=("webgpu",)),
    _quantized_layer("a dense gate_up", 11, (None, "q8_0"), 40, 32, slow=("webgpu",)),
    _quantized_layer("float16", 1, ("q4_k", "q5_0"), dtype="float16", slow=_ON_A_GPU),
    _quantized_layer("float32", 11, ("q4_k", "q5_0"), dtype="float32", slow=_ON_A_GPU),
    _quantized_layer("in slabs", 5, ("q4_0", "q5_1"), 32, 32, **_in_slabs(8192)),
    _quantized_layer("in slabs, float32", 90, ("q4_k", "q5_0"), dtype="float32", slow=_ON_A_GPU, **_in_slabs(1)),
    _quantized_layer("a gradient", 11, ("q4_k", "q5_0"), gradients=True, **_ONLY_ON_CUDA),
    _quantized_layer("no tokens", 0, ("q4_k", "q5_0")),
    _quantized_layer("expert 4", 1, ("q4_k", "q5_0"), changes={"experts": given([[0, 4, 1]])}, faults=True),
]

CASES = [
    *_ROUTE_CASES, *_DISPATCH_CASES, *_GROUPED_CASES, *_COMBINE_CASES, *_LAYER_CASES,
    *_QUANTIZED_GROUPED_CASES, *_QUANTIZED_LAYER_CASES,
]  # fmt: skip


def _chosen(tokens: int, top_k: int, num_experts: int) -> Data:
    """Distinct experts for each token, uniformly."""
    return Data((tokens, top_k), "int32", lambda rng: rng.random((tokens, num_experts)).argsort()[:, :top_k])


def _combine_workload(tokens: int, top_k: int, width: int) -> Workload:
    routes = tokens * top_k
    return Workload(
        "moe_combine",
        f"MoE combine, {tokens} tokens, top {top_k}, width {width}",
        {
            "rows": normal((routes, width), "bfloat16"),
            "slots": _permutation((tokens, top_k)),
            "weights": normal((tokens, top_k)),
        },
        moved_bytes=(routes + tokens) * width * 2 + routes * 8,
        baselines={"eager": baselines.eager_combine, "compiled": baselines.compiled_combine},
    )


def _layer_workload(tokens: int, top_k: int, sizes: Shape, *, backward: bool = False) -> Workload:
    num_experts, hidden, inner = sizes
    routed_weights = tokens * top_k * 3 * hidden * inner
    name = f"MoE layer, {num_experts} experts, {hidden} → {inner}, top {top_k}, {tokens} token{'s' * (tokens > 1)}"
    return Workload(
        "moe",
        name + ", with backward" * backward,
        _layer_arguments(_chosen(tokens, top_k, num_experts), sizes, "bfloat16"),
        moved_bytes=2 * routed_weights if tokens == 1 else 0,
        flops=0 if tokens == 1 else routed_weights * (6 if backward else 2),
        baselines={
            "_grouped_mm": baselines.grouped_mm,
            "compiled": baselines.compiled_grouped_mm,
            "Liger": baselines.liger,
        },
        backward=backward,
    )


WORKLOADS = [
    _combine_workload(8192, 8, 2048),
    _layer_workload(8192, 8, (128, 2048, 768)),
    _layer_workload(8192, 8, (128, 2048, 768), backward=True),
    _layer_workload(1, 8, (128, 2048, 768)),
    _layer_workload(1, 8, (32, 1024, 512)),
]
