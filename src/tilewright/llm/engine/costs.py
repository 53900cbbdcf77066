"""What a step costs, which decides whether drafting pays. The unit is the time to read one byte of weights.

It follows from the model's shape and the back end. A clock would make the choice, and so the rounding, vary by run.
"""

import math
from collections import Counter
from typing import NamedTuple

from tilewright.llm.cache.specs import KVSpec, RecurrentSpec, SharedKV
from tilewright.llm.models.experts import RoutedExperts
from tilewright.llm.models.layers import Decoder, Projection
from tilewright.llm.models.rewrite import parts_of
from tilewright.quant.weight import Quantized


class _Rates(NamedTuple):
    # A layer's launches, and the idle device while the host waits for a step's tokens and prepares the next.
    layer: float
    wait: float
    # As shares of a lone token's step: the change from GEMVs to GEMMs, and each further token, by the weights.
    several: float
    token: float
    packed_token: float
    # As a share of reading the KV cache: each further query.
    query: float


# Fitted to steps of 1 to 16 tokens, on an H200 and on two cores with AVX-512.
_RATES = {
    "triton": _Rates(60e6, 900e6, 0.2, 0.015, 0.015, 0.1),
    "webgpu": _Rates(120e6, 3500e6, 0.1, 0.08, 0.3, 0.5),
    "cpu": _Rates(0.5e6, 10e6, 0.25, 0.07, 0.06, 0.5),
}


class Costs:
    def __init__(self, decoder: Decoder, weight_bytes: int) -> None:
        self._rates = _RATES.get(decoder.device.info.backend, _RATES["cpu"])
        experts = parts_of(decoder.layers, RoutedExperts)
        self._expert_bytes = sum(each.gate_up.nbytes + each.down.nbytes for each in experts)
        self._chosen = experts[0].router.routing.top_k / experts[0].down.shape[0] if experts else 0.0
        self._dense = weight_bytes - self._expert_bytes + len(decoder.layers) * self._rates.layer
        states = [decoder.states[spec.layer] if isinstance(spec, SharedKV) else spec for spec in decoder.states]
        recurrent = [spec.slot_bytes(decoder.dtype) for spec in states if isinstance(spec, RecurrentSpec)]
        # A recurrent layer takes each token in launches of its own, which read and write its state.
        self._turn, self._state = len(recurrent) * self._rates.layer / 3, 2 * sum(recurrent)
        specs = Counter(spec for spec in states if isinstance(spec, KVSpec))
        self._cached = [(spec.window or math.inf, n * spec.token_bytes(decoder.dtype)) for spec, n in specs.items()]
        # A lone token's step with nothing cached, each token more, and a wait for the result.
        self.lone = self._dense + self._expert_bytes * self._chosen
        is_packed = any(isinstance(each.weight, Quantized) for each in parts_of(decoder.layers, Projection))
        self.token = self.lone * (self._rates.packed_token if is_packed else self._rates.token)
        self.wait = self._rates.wait

    def step(self, rows: int, length: int, context: int) -> float:
        """Each token chooses its own experts, so several read more of them."""
        tokens, rates = rows * length, self._rates
        weights = self._dense + self._expert_bytes * (1 - (1 - self._chosen) ** tokens)
        cache = rows * sum(min(window, context) * size for window, size in self._cached)
        further = self.lone * rates.several + self.token * (tokens - 1) if tokens > 1 else 0
        turns = length * (self._turn + rows * self._state)
        return weights + further + turns + cache * (1 + rates.query * (length - 1))
