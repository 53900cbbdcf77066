"""The log-probability of each token of a prompt, worked out on the device."""

import numpy as np

from tilewright.llm.engine.sampler import as_logprobs
from tilewright.llm.text.completion import TokenLogprob
from tilewright.ops.decoding import top_logprobs
from tilewright.runtime.device import Device
from tilewright.spec import Tensor


class PromptScores:
    """A request's `score`. `entries` is whole once the prefill has ended."""

    def __init__(self, device: Device, prompt: list[int], alternatives: int) -> None:
        self._device, self._alternatives = device, alternatives
        # The last position predicts no token of the prompt.
        self._targets = np.array([*prompt[1:], -1], np.int32)
        self.entries = [TokenLogprob(token, None, []) for token in prompt]

    def __call__(self, start: int, logits: Tensor) -> None:
        rows, vocab = logits.shape
        targets = self._device.upload(self._targets[start : start + rows])
        reads = [self._device.start_read(x) for x in top_logprobs(logits, targets, min(self._alternatives, vocab))]
        for at, entry in zip(
            range(start + 1, len(self.entries)), as_logprobs(*(read() for read in reads)), strict=False
        ):
            self.entries[at] = TokenLogprob(*entry)
