"""What a step costs, which decides whether drafting pays. The unit is the time to read one byte of weights.

It follows from the model's shape and the back end. A clock would make the choice, and so the rounding, vary by run.
"""

from typing import NamedTuple

from tilewright.llm.models.experts import Experts
from tilewright.llm.models.layers import Decoder
from tilewright.llm.models.rewrite import parts_of


class _Rates(NamedTuple):
    # A layer's launches, and the idle device while the host waits for a step's tokens and prepares the next.
    layer: float
    wait: float
    # As shares of a lone token's step: the change from GEMVs to GEMMs, and each further token.
    several: float
    token: float


# Fitted to `tilewright bench draft`, on an H200 and on two cores with AVX-512.
_RATES = {
    "triton": _Rates(80e6, 1200e6, 0.2, 0.01),
    "webgpu": _Rates(120e6, 2000e6, 0.4, 0.1),
    "cpu": _Rates(0.5e6, 10e6, 0.25, 0.06),
}


class Costs:
    def __init__(self, decoder: Decoder, weight_bytes: int) -> None:
        self._rates = _RATES.get(decoder.device.info.backend, _RATES["cpu"])
        self.wait = self._rates.wait
        experts = parts_of(decoder.layers, Experts)
        self._expert_bytes = sum(each.gate_up.nbytes + each.down.nbytes for each in experts)
        self._chosen = experts[0].router.top_k / experts[0].down.shape[0] if experts else 0.0
        self._dense = weight_bytes - self._expert_bytes + len(decoder.layers) * self._rates.layer

    def step(self, tokens: int) -> float:
        """Each token chooses its own experts, so several read more of them."""
        read = self._dense + self._expert_bytes * (1 - (1 - self._chosen) ** tokens)
        lone = self._dense + self._expert_bytes * self._chosen
        return read + lone * (self._rates.several * (tokens > 1) + self._rates.token * (tokens - 1))
