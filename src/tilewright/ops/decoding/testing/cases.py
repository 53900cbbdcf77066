"""The decoding ops' cases and workloads."""

from typing import Any

import numpy as np

from tilewright.ops._common.case import Case, Data, Layout, Workload, given, integers, normal
from tilewright.ops.decoding.testing import baselines
from tilewright.spec import ceil_div

_LOWEST = -(2**31)
_PREVIOUS = integers((9,), 100, 200)


def _input(name: str, tokens: Data, previous: Data = _PREVIOUS, **settings: Any) -> Case:
    return Case("input_tokens", name, {"given": tokens, "previous": previous}, **settings)


_INPUT_CASES = [
    _input("given, skipped and pending", given([5, -1, -3, -2, 0, -10, 2**31 - 1])),
    _input("several blocks", integers((3, 50), -10, 10), compiled=True),
    _input("strided", integers((5, 4), -10, 3, layout="transposed"), integers((9,), 100, 200, layout="strided")),
    _input("no previous", given([[4], [-1]]), integers((0,), 0, 1)),
    _input("no tokens", integers((0, 1), 0, 1)),
    *(_input(f"token {bad}", given([1, bad]), faults=True) for bad in (-11, _LOWEST)),
]


def _commit(name: str, changes: dict[str, Data | None], **settings: Any) -> Case:
    arguments = {
        "logits": normal((4, 37)).with_value((1, 36), np.nan).with_value((2, 0), -np.inf).with_value((3, 4), np.nan),
        "tokens": given([7, 36, 0, 5]),
        "dst": integers((6,), 100, 200),
        "slots": given([2, 0, -1, 3]),
        "state": integers((4, 37), 0, 9),
    }
    return Case("commit_tokens", name, arguments | changes, **settings)


_NO_HISTORY: dict[str, Data | None] = {"slots": None, "state": None}
_COMMIT_CASES = [
    _commit("counts and a NaN", {}, compiled=True),
    _commit("no counts", _NO_HISTORY, compiled=True),
    _commit(
        "several blocks",
        {
            "logits": normal((70, 5)),
            "tokens": integers((70,), 0, 5),
            "dst": integers((70,), 100, 200),
            "slots": given(np.arange(70)[::-1]),
            "state": integers((70, 5), 0, 9),
        },
    ),
    _commit(
        "strided",
        {
            "logits": normal((4, 37), layout="transposed").with_value((1, 36), np.nan),
            "tokens": given([7, 36, 0, 5], layout="strided"),
            "dst": integers((6,), 100, 200, layout="strided"),
            "slots": given([2, 0, -1, 3], layout="strided"),
            "state": integers((4, 37), 0, 9, layout="transposed"),
        },
    ),
    _commit("no rows", {"logits": normal((0, 37)), "tokens": integers((0,), 0, 1), **_NO_HISTORY}),
    *(_commit(f"token {bad}", {"tokens": given([7, 1, 0, bad])}, faults=True) for bad in (-1, 37)),
    *(_commit(f"slot {bad}", {"slots": given([2, 0, -1, bad])}, faults=True) for bad in (-2, 4)),
]


def _adjusting(vocab: int, layout: Layout = "contiguous") -> dict[str, Data | None]:
    """The row with no slot has NaN for its penalties, and the line that no slot names for its bias."""
    return {
        "logits": normal((4, vocab), scale=3.0, layout=layout),
        "slots": given([2, -1, 0, 2], layout=layout),
        "counts": integers((3, vocab), 0, 7, layout=layout),
        "bias": normal((3, vocab), layout=layout).with_value(1, np.nan),
        "penalties": given([[1.3, 0.5, 0.25], [np.nan] * 3, [0.7, -1, 0], [1, 0, -0.5]], "float32", layout),
        "mask": integers((4, ceil_div(vocab, 32)), _LOWEST, 2**31, layout=layout),
    }


def _adjust(name: str, arguments: dict[str, Data | None], **settings: Any) -> Case:
    return Case("adjust_logits", name, arguments, **settings)


_ADJUSTING = _adjusting(75)
_NO_LINES: dict[str, Data | None] = dict.fromkeys(("slots", "counts", "bias", "penalties"))
_SPECIAL = np.array([np.nan, np.inf, -np.inf, -2.0, 3.0])
# Every pair of a logit and a bias, three times over, so that each is both masked and not.
_SPECIAL_PAIRS = {
    "logits": given(np.resize(_SPECIAL, (4, 75)), "float32"),
    "bias": given(np.resize(np.repeat(_SPECIAL, 5), (3, 75)), "float32"),
    "mask": given([[-1, 0, -1]] * 4),
}
_ADJUST_CASES = [
    _adjust("everything", _adjusting(1072), compiled=True),
    _adjust("an odd vocabulary", _ADJUSTING),
    _adjust("rows of several runs", _adjusting(8201), backends=("cpu",)),
    _adjust("no mask", _ADJUSTING | {"mask": None}, compiled=True),
    _adjust("a mask alone", _ADJUSTING | _NO_LINES, compiled=True),
    _adjust("NaN and infinities", _ADJUSTING | _SPECIAL_PAIRS),
    _adjust("shifted", _adjusting(76, "shifted")),
    _adjust("padded", _adjusting(75, "padded")),
    _adjust("transposed", _adjusting(75, "transposed")),
    _adjust("no rows", {"logits": normal((0, 75)), "mask": integers((0, 3), 0, 1)}),
    *(_adjust(f"slot {bad}", _ADJUSTING | {"slots": given([2, -1, bad, 0])}, faults=True) for bad in (-2, 3)),
]


def _logprobs(name: str, logits: Data, count: int, tokens: Data | None = None, **settings: Any) -> Case:
    tokens = tokens or integers(logits.shape[:1], 0, logits.shape[1])
    return Case("top_logprobs", name, {"logits": logits, "tokens": tokens, "count": count}, **settings)


def _no_softmax(rows: np.ndarray) -> None:
    rows[0] = np.nan
    rows[1] = -np.inf
    rows[2, 299] = np.nan
    rows[3, [5, 200]] = np.inf
    rows[4] = np.nan
    rows[4, [3, 140]] = -np.inf, 1


_SHORT_SPLITS = {"triton.top_logprobs.chunk": 32, "webgpu.top_logprobs.threads": 32, "webgpu.top_logprobs.steps": 1}
_SCORES = normal((3, 300), scale=3.0)
_FEW_LEFT = _SCORES.edited(lambda rows: rows.__isub__(200)).with_value((slice(None), slice(2, 298)), -np.inf)
_LOGPROBS_CASES = [
    _logprobs("the most alternatives", normal((2, 4400), scale=3.0), 20, compiled=True),
    _logprobs("no alternatives", _SCORES, 0),
    _logprobs("a skipped token", _SCORES, 2, given([299, -1, 0])),
    _logprobs("the whole vocabulary", normal((2, 7)), 7),
    _logprobs("ties", integers((2, 300), -20, 1, "float32").with_value((0, 1), -0.0), 20, force=_SHORT_SPLITS),
    _logprobs("the best in one split", _SCORES.edited(lambda rows: rows.sort()), 14, force=_SHORT_SPLITS),
    _logprobs("fewer tokens left than count", _FEW_LEFT, 6, given([0, 100, 299]), force=_SHORT_SPLITS),
    _logprobs("rows with no softmax", normal((6, 300)).edited(_no_softmax), 4, force=_SHORT_SPLITS),
    _logprobs("more splits than threads", normal((1, 4301), scale=3.0), 8, given([4300]), force=_SHORT_SPLITS),
    _logprobs("padded", normal((3, 300), layout="padded"), 2, given([1, 2, 3], layout="strided")),
    _logprobs("transposed", normal((3, 300), layout="transposed"), 2),
    _logprobs("no subgroups", _SCORES, 3, force={**_SHORT_SPLITS, "webgpu.device.subgroups": False}),
    _logprobs("no rows", normal((0, 300)), 2),
    *(_logprobs(f"token {bad}", _SCORES, 2, given([1, bad, 3]), faults=True) for bad in (-2, 300)),
]

CASES = [*_INPUT_CASES, *_ADJUST_CASES, *_COMMIT_CASES, *_LOGPROBS_CASES]

_VOCAB = 128256


def _penalised(rows: int) -> Workload:
    arguments = {
        "logits": normal((rows, _VOCAB), scale=3.0),
        "slots": given(np.arange(rows)),
        "counts": integers((rows, _VOCAB), 0, 4),
        "bias": normal((rows, _VOCAB)),
        "penalties": given([[1.1, 0.5, 0.25]] * rows, "float32"),
    }
    return Workload("adjust_logits", f"penalties, {rows}×{_VOCAB}", arguments, moved_bytes=16 * rows * _VOCAB)


def _scored(rows: int, count: int) -> Workload:
    arguments = {"logits": normal((rows, _VOCAB), scale=3.0), "tokens": integers((rows,), 0, _VOCAB), "count": count}
    name, others = f"{count} alternatives, {rows}×{_VOCAB}", {"eager": baselines.log_softmax}
    return Workload("top_logprobs", name, arguments, moved_bytes=4 * rows * _VOCAB, baselines=others)


WORKLOADS = [_penalised(1), _penalised(64), _scored(1, 20), _scored(1024, 0), _scored(1024, 20)]
