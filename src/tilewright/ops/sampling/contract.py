"""What sampling accepts, and the constants that make every back end draw the same tokens."""

import math
from numbers import Integral
from typing import NamedTuple

from tilewright.ops._common.operands import (
    require_axes,
    require_count,
    require_dtype,
    require_floats,
    require_number,
    require_shape,
)
from tilewright.spec import Tensor, dtype_of

# Two words of key, then two of counter, the low word first.
STATE_SHAPE = (4,)

# The hash's constants. All are below 2^31, so the reference's products fit in int64.
FIRST_MULTIPLIER = 0x21F0AAAD
SECOND_MULTIPLIER = 0x735A2D97
INCREMENT = 0x61C88647

# A token's gap is (logit - largest logit) / temperature. At this gap it has no float32 mass, and no noise lifts it.
LOWEST_GAP = -200.0

# Temperatures are kept between these, so that the inverse is a normal float32 too, and no product with it is NaN.
LEAST_NORMAL = 2.0**-126
MOST_TEMPERATURE = 1e37

# How many leading bits of a float32 can differ between values of each dtype.
SIGNIFICANT_BITS = {"bfloat16": 16, "float16": 19, "float32": 32}


class Options(NamedTuple):
    temperature: float
    top_k: int  # 0 if it would keep every token
    top_p: float
    min_p: float


def check_seed(op: str, seed: int) -> None:
    if isinstance(seed, bool) or not isinstance(seed, Integral):
        raise TypeError(f"{op}: seed must be an integer or None, got {type(seed).__name__}")
    if not -(2**63) <= int(seed) < 2**64:
        raise ValueError(f"{op}: seed must fit in 64 bits, got {seed}")


def check(logits: Tensor, state: Tensor | None, temperature: float, top_k: int, top_p: float, min_p: float) -> Options:
    require_floats("sample", logits=logits)
    require_axes("sample", "..., vocab", logits=logits)
    vocab = logits.shape[-1]
    if not 0 < vocab < 2**31:
        raise ValueError(f"sample: vocab must be from 1 to 2^31 - 1, got {vocab}")
    require_number("sample", "temperature", temperature, least=0)
    require_count("sample", "top_k", top_k, least=0)
    require_number("sample", "top_p", top_p, least=0, most=1)
    require_number("sample", "min_p", min_p, least=0, most=1)
    if state is not None:
        _check_state(state, logits)
    elif temperature > 0:
        raise ValueError("sample: a temperature above 0 needs a state; make one with tw.random_state")
    # Rounded as `sample_rows` gets them, so that the two draw alike.
    temperature = _float32(_bounded(float(temperature))) if temperature > 0 else 0.0
    return Options(temperature, int(top_k) if top_k < vocab else 0, _float32(float(top_p)), _float32(float(min_p)))


def check_rows(logits: Tensor, state: Tensor, settings: Tensor) -> None:
    require_axes("sample_rows", "rows, vocab", logits=logits)
    require_shape("sample_rows", (logits.shape[0], len(Options._fields)), state=state, settings=settings)
    require_dtype("sample_rows", "float32", settings=settings)
    check(logits, state, 0.0, 0, 1.0, 0.0)


def _check_state(state: Tensor, logits: Tensor) -> None:
    if dtype_of(state) != "int32":
        raise TypeError(f"sample: state must be the int32 array of tw.random_state, got {dtype_of(state)}")
    rows = logits.shape[:1] if state.ndim == logits.ndim == 2 else ()
    require_shape("sample", (*rows, *STATE_SHAPE), state=state)
    strides = state.stride() if hasattr(state, "is_cuda") else getattr(state, "strides", ())
    if 0 not in state.shape and any(step == 0 and size > 1 for step, size in zip(strides, state.shape, strict=False)):
        raise ValueError("sample: state is written, so it cannot be an expanded view")


def inverse_temperature(temperature: float) -> float:
    return 1 / _bounded(temperature)


def min_gap(min_p: float) -> float:
    return math.log(min_p) if min_p > 0 else LOWEST_GAP


def _bounded(temperature: float) -> float:
    return min(max(temperature, LEAST_NORMAL), MOST_TEMPERATURE)


def _float32(x: float) -> float:
    """`x` rounded to 24 bits by Veltkamp's splitting, which torch.compile can trace, unlike a cast."""
    scaled = x * (2**29 + 1)
    return scaled - (scaled - x)
