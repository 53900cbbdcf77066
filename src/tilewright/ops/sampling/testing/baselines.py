"""What a torch user would run instead. Only `tilewright bench` calls these."""

import math
from collections.abc import Callable
from typing import Any

from tilewright.spec import Tensor


def argmax(logits: Tensor, **_: Any) -> Callable[[], Any]:
    return lambda: logits.argmax(-1)


def nucleus(logits: Tensor, temperature: float, top_p: float, top_k: int = 0, **_: Any) -> Callable[[], Any]:
    import torch

    def run() -> Tensor:
        ordered, tokens = logits.topk(top_k) if top_k else logits.sort(descending=True)
        probabilities = (ordered / temperature).softmax(-1)
        # A race of exponentials, because torch.multinomial's checks cost more launches.
        scores = probabilities / torch.empty_like(probabilities).exponential_()
        scores = scores.masked_fill(probabilities.cumsum(-1) - probabilities >= top_p, -math.inf)
        return tokens.gather(-1, scores.argmax(-1, keepdim=True))

    return run
