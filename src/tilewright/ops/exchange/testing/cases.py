"""The cases of the exchange's plan and sums. tests/nn holds whole layers on several ranks to one process's."""

from typing import Any

from tilewright.ops._common.case import Case, integers, normal

_BACKENDS = ("cpu", "triton")
_FEW_RUNS = {"triton.exchange_plan.runs": 2, "triton.exchange_plan.block_tokens": 4}


def _plan(name: str, count: int, top_k: int, ranks: int, share: int, **case: Any) -> Case:
    arguments = {
        "experts": integers((count, top_k), -1, ranks * share), "weights": normal((count, top_k)),
        "words": integers((9001,), -(2**31), 2**31), "ranks": ranks, "share": share, "digest": 2**31 - 1, "flag": 1,
    }  # fmt: skip
    return Case("exchange_plan", name, arguments, backends=_BACKENDS, **case)


CASES = [
    _plan("three ranks", 21, 4, 3, 2, force=_FEW_RUNS, compiled=True),
    _plan("more ranks than routes", 7, 2, 5, 3, force=_FEW_RUNS),
    _plan("one rank", 9, 1, 1, 2, force=_FEW_RUNS),
    _plan("no tokens", 0, 2, 2, 2, force=_FEW_RUNS),
    *(_plan(f"many tokens on {ranks} ranks", 20_011, 8, ranks, 4, slow=("triton",)) for ranks in (8, 64)),
    Case(
        "exchange_sums",
        "a third",
        {"rows": normal((9, 40), "bfloat16"), "slots": integers((5, 3), -1, 9), "scale": 1 / 3},
        backends=_BACKENDS,
    ),
]
