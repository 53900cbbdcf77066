"""The decoding ops' cases and workloads."""

from typing import Any

import numpy as np

from tilewright.ops._common.case import Case, Data, given, integers, normal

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

CASES = [*_INPUT_CASES, *_COMMIT_CASES]
