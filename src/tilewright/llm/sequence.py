"""One sequence on a device: its growing cache, its prefill, and its recorded decode step.

The last token, its position and the random state live on the device, so a step needs nothing from the host. Steps are
queued ahead of the token that is being read back, which keeps the GPU busy meanwhile.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tilewright.llm.layers import Cursor, Decoder, LayerCache
from tilewright.ops.elementwise import add, copy
from tilewright.ops.quantized.weight import stored
from tilewright.ops.sampling import random_state, sample
from tilewright.runtime.arrays import asarray, record, to_numpy, zeros
from tilewright.runtime.registry import device_of
from tilewright.spec import Tensor, dtype_of, itemsize, next_power_of_two

_SMALLEST_CACHE = 256
_PREFILL_TOKENS = 2048
_LOGITS_AT_ONCE = 16 << 20
_STEPS_AHEAD = 2


class Sampling(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    min_p: float


class Sequence:
    def __init__(self, decoder: Decoder, context: int, weight_bytes: int) -> None:
        self._decoder, self._context = decoder, context
        self._device = device_of(stored(decoder.embedding))
        self._place = self._device.info.name
        self._dtype = dtype_of(decoder.embedding)
        token_bytes = 2 * len(decoder.layers) * decoder.kv_heads * decoder.head_dim * itemsize(self._dtype)
        self._weights_in_tokens = weight_bytes // token_bytes
        self._capacity = 0
        self._caches: list[LayerCache] = []
        self._token = zeros((1, 1), "int32", device=self._place)
        # The position of that token, and that plus one.
        self._counters = zeros(2, "int32", device=self._place)
        self._one = self._integers(1)
        self._random = random_state(0, device=self._place)
        self._recorded: tuple[Sampling, Callable[[], Tensor]] | None = None
        self._latest_logits: Tensor = None

    def logits(self, tokens: list[int]) -> np.ndarray:
        vocabulary = self._decoder.head.shape[0]
        result, done = np.empty((len(tokens), vocabulary), np.float32), 0
        rows = max(_LOGITS_AT_ONCE // vocabulary, 1)
        for hidden in self._prefill(tokens):
            for start in range(0, len(hidden), rows):
                with self._device.without_autocast():
                    piece = to_numpy(self._decoder.logits(hidden[start : start + rows]))
                result[done : done + len(piece)] = piece
                done += len(piece)
        return result

    def generate(self, prompt: list[int], count: int, sampling: Sampling, seed: int | None) -> Iterator[int]:
        """`count` new tokens, at least one."""
        copy(random_state(seed, device=self._place), self._random)
        (hidden,) = deque(self._prefill(prompt), maxlen=1)
        self._choose(hidden[-1:], sampling)
        copy(self._integers([len(prompt), len(prompt) + 1]), self._counters)
        # The first token is not kept waiting while the step is compiled and recorded.
        yield self._start_read()()

        reads: deque[Callable[[], int]] = deque()
        for position in range(len(prompt), len(prompt) + count - 1):
            self._reserve(position + 1, keep=position)
            self._step(sampling)
            reads.append(self._start_read())
            if len(reads) > (_STEPS_AHEAD if self._device.info.is_gpu else 0):
                yield reads.popleft()()
        while reads:
            yield reads.popleft()()

    def _prefill(self, tokens: list[int]) -> Iterator[Tensor]:
        """The last layer's output, (length, width), for one chunk after another."""
        self._reserve(len(tokens), keep=0)
        for start in range(0, len(tokens), _PREFILL_TOKENS):
            chunk = tokens[start : start + _PREFILL_TOKENS]
            stop = start + len(chunk)
            cursor = Cursor(self._integers(np.arange(start, stop)), self._integers([stop]))
            with self._device.without_autocast():
                hidden = self._decoder.hidden(self._integers([chunk]), cursor, self._caches)
            yield hidden[0]

    def _step(self, sampling: Sampling) -> None:
        with self._device.without_autocast():
            if self._recorded is not None and self._recorded[0] == sampling:
                self._latest_logits = self._recorded[1]()
            else:
                self._record_step(sampling)

    def _record_step(self, sampling: Sampling) -> None:
        # The step names no `self`: a cycle would keep the device's memory until the garbage collector ran.
        decoder, caches, random, one = self._decoder, self._caches, self._random, self._one
        first_logits: list[Tensor] = []

        def step(token: Tensor, counters: Tensor) -> Tensor:
            logits = decoder.logits(decoder.hidden(token, Cursor(counters[:1], counters[1:]), caches))
            copy(sample(logits, random, **sampling._asdict()), token)
            copy(add(counters, one), counters)
            if not first_logits:
                first_logits.append(logits)
            return logits

        self._recorded = None
        self._recorded = sampling, record(step, self._token, self._counters)
        (self._latest_logits,) = first_logits

    def _choose(self, hidden: Tensor, sampling: Sampling) -> None:
        with self._device.without_autocast():
            self._latest_logits = self._decoder.logits(hidden)
        copy(sample(self._latest_logits, self._random, **sampling._asdict()), self._token[0])

    def _start_read(self) -> Callable[[], int]:
        finish = self._device.start_read(self._token)

        def read() -> int:
            token = int(finish()[0, 0])
            # Logits that are all NaN give token 0, so only that token costs a look at them.
            if token == 0 and np.isnan(to_numpy(self._latest_logits)).all():
                advice = "its activations are past float16's range; use bfloat16"
                cause = advice if self._dtype == "float16" else "its weights may be damaged"
                raise FloatingPointError(f"the model's logits are NaN: {cause}")
            return token

        return read

    def _reserve(self, length: int, keep: int) -> None:
        """Make room for `length` tokens, a layer at a time, carrying over the first `keep`."""
        if length <= self._capacity:
            return
        self._recorded = None
        # Double, but leave no more than a tenth of the model's memory unused.
        roomy = min(next_power_of_two(length), length + 1 + (length + self._weights_in_tokens) // 10)
        capacity = min(max(roomy, _SMALLEST_CACHE), self._context)
        shape = 1, capacity, self._decoder.kv_heads, self._decoder.head_dim
        for index in range(len(self._decoder.layers)):
            grown = LayerCache(*(zeros(shape, self._dtype, device=self._place) for _ in "kv"))
            for old, new in zip(self._caches[index][:2], grown[:2], strict=True) if keep else ():
                copy(old[0][:keep], new[0][:keep])
            self._caches[index : index + 1] = [grown]
        self._capacity = capacity

    def _integers(self, values: object) -> Tensor:
        return asarray(values, "int32", device=self._place)
