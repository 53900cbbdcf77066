"""What a torch user would run instead. Only `tilewright bench` calls these."""

from collections.abc import Callable
from typing import Any

from tilewright.spec import Tensor


def log_softmax(logits: Tensor, tokens: Tensor, count: int) -> Callable[[], Any]:
    columns = tokens.long()[:, None]

    def run() -> tuple[Tensor, Any]:
        values = logits.log_softmax(-1)
        return values.gather(-1, columns), values.topk(count) if count else None

    return run
