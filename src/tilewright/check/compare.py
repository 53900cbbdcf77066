"""The tolerance: twice the error of the plain computation in the same dtypes, plus 2 ULP of the largest value."""

import ml_dtypes
import numpy as np

from tilewright.spec import INTEGERS, NUMPY_DTYPES


class CheckError(AssertionError):
    """A back end did something other than what the reference specifies."""


def require_close(label: str, actual: np.ndarray, plain: np.ndarray, exact: np.ndarray, precision: str | None) -> None:
    """`plain` is the reference on the same inputs, and `exact` the reference on them in float64."""
    is_integer = plain.dtype.name in INTEGERS
    if actual.shape != plain.shape or (actual.dtype != plain.dtype and not (is_integer and actual.dtype.kind == "i")):
        raise CheckError(f"{label} is {actual.dtype} {actual.shape}, not {plain.dtype} {plain.shape}")
    if is_integer:
        _report(label, actual != exact, actual, exact, "")
        return
    dtype = coarsest([plain.dtype.name, precision or "float64"])
    actual, plain = actual.astype(np.float64), plain.astype(np.float64)
    finite = np.isfinite(plain) & np.isfinite(exact)
    _report(label, ~finite & (actual != plain) & ~(np.isnan(actual) & np.isnan(plain)), actual, plain, "")
    if finite.any():
        limits = ml_dtypes.finfo(NUMPY_DTYPES[dtype])
        ulp = float(limits.eps) * max(np.abs(exact[finite]).max(), float(limits.tiny))
        tolerance = 2 * np.abs(plain[finite] - exact[finite]).max() + 2 * ulp
        with np.errstate(invalid="ignore"):
            wrong = finite & ~(np.abs(actual - exact) <= tolerance)
        _report(label, wrong, actual, exact, f" within {tolerance:.3g}")


def require_same_bits(problem: str, a: np.ndarray, b: np.ndarray) -> None:
    if a.tobytes() != b.tobytes():
        raise CheckError(problem)


def coarsest(dtypes: list[str]) -> str:
    return max(dtypes, key=lambda dtype: float(ml_dtypes.finfo(NUMPY_DTYPES[dtype]).eps))


def _report(label: str, wrong: np.ndarray, actual: np.ndarray, expected: np.ndarray, allowance: str) -> None:
    if wrong.any():
        first = tuple(int(index) for index in np.argwhere(wrong)[0])
        raise CheckError(
            f"{label}: {wrong.sum()} of {wrong.size} values are wrong; "
            f"at {first}, {actual[first]} should be {expected[first]}{allowance}"
        )
