"""The cases and workloads of latent attention and its cache write."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tilewright.ops._common.case import Case, Data, Workload, given, normal
from tilewright.ops.latent.contract import Rotation
from tilewright.ops.norm.contract import Norm

NAN = float("nan")
_SLOW: dict[str, Any] = {"slow": ("triton", "webgpu")}
_GPU_ONLY = _SLOW | {"backends": ("triton", "webgpu")}
_NEW_SHADER: dict[str, Any] = {"slow": ("webgpu",)}


class Sizes(NamedTuple):
    heads: int
    nope: int
    rope: int
    value: int
    latent: int


SMALL, ODD = Sizes(4, 16, 8, 24, 64), Sizes(3, 67, 6, 9, 37)
REAL = {
    "GLM-4.7-Flash": Sizes(20, 192, 64, 256, 512),
    "Moonlight": Sizes(16, 128, 64, 128, 512),
    "DeepSeek-V3": Sizes(128, 128, 64, 128, 512),
}


def _rotation(sizes: Sizes, interleaved: bool) -> Rotation:
    return Rotation(given(1e4 ** -np.linspace(0, 1, sizes.rope // 2, endpoint=False), "float32"), interleaved, 1.1)


def _cache(lengths: list[int], sizes: Sizes, dtype: str, page: int) -> dict[str, Data]:
    """Shuffled pages, with NaN in every slot past a length, and -1 for pages out of use."""
    keys = np.arange((max(lengths) // page + 1) * page).reshape(-1, page)
    is_filled = keys < np.reshape(lengths, (-1, 1, 1))
    table, is_used = np.full(is_filled.shape[:2], -1), is_filled[..., 0]
    table[is_used] = np.random.default_rng(0).permutation(is_used.sum() + 1)[1:]
    is_stale = np.ones((is_used.sum() + 1, page), bool)
    is_stale[table[is_used]] = ~is_filled[is_used]
    k, v = (normal((*is_stale.shape, 1, dim), dtype).with_value(is_stale, NAN) for dim in (sizes.rope, sizes.latent))
    return {"k_cache": k, "v_cache": v, "block_table": given(table)}


def _arguments(positions: Any, lengths: list[int], sizes: Sizes, dtype: str, page: int, interleaved: bool) -> Any:
    return _cache(lengths, sizes, dtype, page) | {
        "q": normal((*np.shape(positions), sizes.heads, sizes.nope + sizes.rope), dtype),
        "positions": given(positions),
        "rotation": _rotation(sizes, interleaved),
        "up": normal((sizes.heads, sizes.nope + sizes.value, sizes.latent), dtype, sizes.latent**-0.5),
        "scale": (sizes.nope + sizes.rope) ** -0.5,
    }


def dense(
    q_len: int, lengths: list[int], sizes: Sizes, dtype: str = "bfloat16", page: int = 64, interleaved: bool = True
) -> dict[str, Any]:
    """With more queries than keys, the first are padding."""
    positions = np.maximum(np.reshape(lengths, (-1, 1)) + np.arange(-q_len, 0), -1)
    return _arguments(positions, lengths, sizes, dtype, page, interleaved) | {"kv_len": given(lengths)}


def packed(queries: list[int], lengths: list[int], sizes: Sizes, dtype: str = "bfloat16") -> dict[str, Any]:
    """With three rows of padding."""
    positions = [
        *(at for n, length in zip(queries, lengths, strict=True) for at in range(length - n, length)),
        -1,
        -1,
        -1,
    ]
    offsets = given(np.cumsum([0, *queries])), given(np.cumsum([0, *lengths]))
    return _arguments([positions], lengths, sizes, dtype, 64, True) | {"offsets": offsets}


def _forced(**fields: object) -> dict[str, object]:
    backends = "cpu", "triton", "webgpu"
    return {f"{backend}.latent.{name}": value for backend in backends for name, value in fields.items()}


def _attention_cases() -> Iterator[Case]:
    def case(name: str, arguments: dict[str, Any], **settings: Any) -> Case:
        return Case("latent_attention", name, arguments, **settings)

    decode, chunk = dense(1, [150, 0, 64], SMALL), dense(70, [150], SMALL._replace(heads=2))
    yield case("decode", decode, compiled=True)
    yield case("a lone decode", dense(1, [70], SMALL._replace(nope=40, value=27)), backends=("cpu",))
    wide = packed([1, 50], [3, 60], SMALL._replace(heads=1))
    wide["block_table"] = given(np.pad([[1], [2]], ((0, 0), (0, 16)), constant_values=-1))
    wide |= {name: normal(wide[name].shape, "bfloat16") for name in ("k_cache", "v_cache")}
    yield case("a packed step with a wide table", wide, compiled=True, **_NEW_SHADER)
    yield case("an expanded chunk", chunk)
    yield case("padding first", dense(70, [50], SMALL._replace(heads=2)))
    yield case("heads in two passes", chunk, force=_forced(heads_per_pass=1), **_NEW_SHADER)
    yield case("an absorbed chunk, padding first", dense(70, [50], SMALL), force=_forced(expands=False), **_NEW_SHADER)
    yield case("decodes beside chunks", packed([1, 20, 0, 1, 3], [150, 70, 9, 1, 3], SMALL), **_SLOW)
    step, apart = packed([1, 70, 0, 60], [150, 130, 9, 64], SMALL), {"force": _forced(expands=True)} | _SLOW
    yield case("a chunk set apart", step, **apart)
    yield case("no chunk to set apart", packed([1, 20, 0, 1, 3], [150, 70, 9, 1, 3], SMALL), **apart)
    for name, changes in {
        "a bad page in a chunk set apart": {"block_table": step["block_table"].with_value((1, 1), 99)},
        "a chunk past its table": {"offsets": (step["offsets"][0], given([0, 150, 400, 409, 473]))},
    }.items():
        yield case(name, step | changes, faults=True, **apart)
    for q_len, expands in (1, False), (9, False), (9, True):
        arguments = dense(q_len, [30, 11], ODD, "float32", page=7, interleaved=False)
        settings = {"force": _forced(expands=expands, heads_per_pass=1)} | (_SLOW if q_len > 1 else {})
        yield case(f"odd sizes, {q_len} queries{', expanded' * expands}", arguments, **settings)
    for name, arguments in ("decode", decode), ("a chunk", chunk):
        table = arguments["block_table"]
        yield case(f"{name}, a skipped page", arguments | {"block_table": table.with_value((0, 1), -1)})
        yield case(f"{name}, a bad page", arguments | {"block_table": table.with_value((0, 1), 99)}, faults=True)
        too_long = arguments["kv_len"].with_value(0, 193)
        yield case(f"{name}, kv_len past the table", arguments | {"kv_len": too_long}, faults=True)
    yield case("no queries", dense(0, [5], SMALL))
    for model, sizes in REAL.items():
        yield case(f"{model}, decode", dense(1, [700, 3], sizes), compiled=sizes.heads == 20, **_SLOW)
        yield case(f"{model}, a chunk", dense(450, [600], sizes), **_GPU_ONLY)
        yield case(f"{model}, a packed step", packed([1, 70, 1, 5], [300, 200, 1, 5], sizes), **_GPU_ONLY)
    arguments = packed([1, 500, 2], [300, 1100, 2], REAL["Moonlight"])
    yield case("Moonlight, a long chunk in a packed step", arguments, **_GPU_ONLY)
    for q_len in 1, 5:
        arguments = dense(q_len, [100], REAL["GLM-4.7-Flash"], "float32")
        yield case(f"a latent of 512 in float32, {q_len} queries", arguments, **_SLOW)


def _write_cases() -> Iterator[Case]:
    def arguments(rest: int, sizes: Sizes, dtype: str, interleaved: bool) -> dict[str, Any]:
        return {
            "projected": normal((2, 3, rest + sizes.latent + sizes.rope), dtype),
            "positions": given([[-1, 4, 5], [0, 9, 11]]),
            "rotation": _rotation(sizes, interleaved),
            "norm": Norm(normal((sizes.latent,), dtype), 1e-5, 0.5),
            "k_cache": normal((5, 4, 1, sizes.rope), dtype),
            "v_cache": normal((5, 4, 1, sizes.latent), dtype),
            "block_table": given([[7, 2, 7], [4, 7, -1]]),
        }

    real, small = arguments(768, REAL["GLM-4.7-Flash"], "bfloat16", True), arguments(5, ODD, "float16", False)
    by_slot = small | {"block_table": None, "slots": given([[19, -1, 0], [7, 8, 2]])}
    yield Case("cache_latent", "a latent of 512", real, compiled=True)
    yield Case("cache_latent", "odd sizes", small)
    yield Case("cache_latent", "slots, far positions", by_slot | {"positions": given([[10**6, 3, -7]] * 2)})
    yield Case("cache_latent", "a page past the pool", small | {"positions": given([[0, 4, 5]] * 2)}, faults=True)
    yield Case(
        "cache_latent", "a position past the table", small | {"positions": given([[4, 5, 12], [0, 1, 2]])}, faults=True
    )
    yield Case(
        "cache_latent", "a slot past the pool", by_slot | {"slots": given([[20, 1, 2], [3, 4, -2]])}, faults=True
    )


def _workload(model: str, batch: int, q_len: int, kv: int) -> Workload:
    heads, nope, rope, value, latent = sizes = REAL[model]
    up_size, pairs = heads * (nope + value) * latent, batch * heads * q_len * (2 * kv - q_len + 1) // 2
    absorbed = batch * q_len * up_size + pairs * (rope + 2 * latent)
    expanded = batch * kv * up_size + pairs * (nope + rope + value)
    return Workload(
        "latent_attention",
        f"{model}, {batch}×{q_len} queries, {kv} keys",
        dense(q_len, [kv] * batch, sizes),
        moved_bytes=2 * (batch * kv * (rope + latent) + up_size + batch * q_len * heads * (nope + rope + value)),
        flops=2 * min(absorbed, expanded),
    )


CASES = [*_attention_cases(), *_write_cases()]
WORKLOADS = [
    _workload(model, *shape)
    for model in ("GLM-4.7-Flash", "DeepSeek-V3")
    for shape in ((1, 1, 8000), (32, 1, 4000), (1, 2048, 8000))
]
