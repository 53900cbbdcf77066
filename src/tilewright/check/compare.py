"""The tolerance: twice the error of the plain computation in the same dtypes, plus 2 ULP of the largest value.

Both are taken by row, over the rows that are not much larger than it, so a few large values excuse no error elsewhere.
"""

import ml_dtypes
import numpy as np

from tilewright.spec import INTEGERS, NUMPY_DTYPES

_MUCH_LARGER = 8
# A shorter row can be small because its sums cancelled, and then it has the error of a typical row.
_WIDE_ROW = 16


class CheckError(AssertionError):
    """A back end did something other than what the reference specifies."""


def require_close(
    label: str,
    actual: np.ndarray,
    plain: np.ndarray,
    exact: np.ndarray,
    precision: str | None,
    *,
    cancels: bool = False,
    drawn: bool = False,
) -> None:
    """`plain` is the reference on the same inputs, and `exact` the reference on them in float64.

    With `cancels`, even a wide row may be the difference of much larger terms, as a gradient's often is.
    Unless the inputs were `drawn`, most of the values must lie outside the tolerance around zero.
    """
    is_integer = plain.dtype.name in INTEGERS
    if actual.shape != plain.shape or (actual.dtype != plain.dtype and not (is_integer and actual.dtype.kind == "i")):
        raise CheckError(f"{label} is {actual.dtype} {actual.shape}, not {plain.dtype} {plain.shape}")
    if is_integer:
        _report(label, actual != exact, actual, exact)
        return
    dtype = coarsest([plain.dtype.name, precision or "float64"])
    actual, plain = actual.astype(np.float64), plain.astype(np.float64)
    finite = np.isfinite(plain) & np.isfinite(exact)
    _report(label, ~finite & (actual != plain) & ~(np.isnan(actual) & np.isnan(plain)), actual, plain)
    if not finite.any():
        return
    plain, exact = np.where(finite, plain, 0.0), np.where(finite, exact, 0.0)
    tolerance = _tolerance(plain, exact, dtype, cancels)
    # Values that the dtype itself rounds to zero cannot be told from it.
    hidden, nonzero = ((plain != 0) & (np.abs(exact) <= tolerance)).sum(), np.count_nonzero(plain)
    if 2 * hidden > nonzero and not drawn:
        raise CheckError(f"{label}: the case is too weak, since zeros would pass for {hidden} of {nonzero} values")
    with np.errstate(invalid="ignore"):
        _report(label, finite & ~(np.abs(actual - exact) <= tolerance), actual, exact, tolerance)


def _tolerance(plain: np.ndarray, exact: np.ndarray, dtype: str, cancels: bool) -> np.ndarray:
    """For each value. A row runs along the last axis, and each value of a vector is a row."""
    width = exact.shape[-1] if exact.ndim > 1 else 1
    sizes, errors = (np.abs(x).reshape(-1, width).max(axis=1) for x in (exact, plain - exact))
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 0.0
    scales = np.where((sizes == 0) | cancels | (width < _WIDE_ROW), np.maximum(sizes, typical), sizes)
    order = np.argsort(sizes)
    largest_alike = np.searchsorted(sizes[order], _MUCH_LARGER * scales, side="right") - 1
    limits = ml_dtypes.finfo(NUMPY_DTYPES[dtype])
    ulps = float(limits.eps) * np.maximum(sizes[order], float(limits.tiny))
    by_size = 2 * np.maximum.accumulate(errors[order]) + 2 * ulps
    return np.repeat(by_size[largest_alike], width).reshape(exact.shape)


def require_same_bits(problem: str, a: np.ndarray, b: np.ndarray) -> None:
    if a.tobytes() != b.tobytes():
        raise CheckError(problem)


def coarsest(dtypes: list[str]) -> str:
    return max(dtypes, key=lambda dtype: float(ml_dtypes.finfo(NUMPY_DTYPES[dtype]).eps))


def _report(
    label: str, wrong: np.ndarray, actual: np.ndarray, expected: np.ndarray, tolerance: np.ndarray | None = None
) -> None:
    if wrong.any():
        first = tuple(int(index) for index in np.argwhere(wrong)[0])
        allowance = "" if tolerance is None else f" within {tolerance[first]:.3g}"
        raise CheckError(
            f"{label}: {wrong.sum()} of {wrong.size} values are wrong; "
            f"at {first}, {actual[first]} should be {expected[first]}{allowance}"
        )
