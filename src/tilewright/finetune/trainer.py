"""A step of training, and the loss of held-out examples. Both are means over scored tokens, of all ranks together."""

import math
from functools import partial

import torch

from tilewright.finetune.batches import Example, count_scored, packs_of
from tilewright.finetune.lora import Lora
from tilewright.finetune.network import Network
from tilewright.finetune.ranks import Ranks
from tilewright.llm.models.config import Config
from tilewright.llm.models.layers import Decoder
from tilewright.optim import clip_grad_norm_

_MAX_GRADIENT_NORM = 1.0
_WARM_UP_SHARE = 0.05
# Packs are padded to a multiple of this, since each new length costs the host a trace of each op and a choice of GEMMs.
_GPU_TOKENS = 128


def learning_rate(peak: float, step: int, steps: int) -> float:
    """Of the step after `step` others. It rises in a line, and falls in one."""
    warm_up = math.ceil(_WARM_UP_SHARE * steps)
    return peak * min((step + 1) / warm_up, (steps - step) / (steps - warm_up + 1))


class Trainer:
    def __init__(
        self, decoder: Decoder, config: Config, rank: int, alpha: float, seed: int, length: int, ranks: Ranks
    ) -> None:
        self._network, self._ranks = Network(decoder, config), ranks
        multiple = _GPU_TOKENS if decoder.device.info.is_gpu else 1
        self._packs_of = partial(packs_of, length=length, rank=ranks.own, ranks=ranks.total, multiple=multiple)
        self.lora = Lora(self._network.projections, rank, alpha, seed)
        parameters = self.lora.parameters
        self._optimizer = torch.optim.Adam([parameters], fused=True)
        self._adam = self._optimizer.state[parameters]
        self._adam["step"] = parameters.new_zeros(())
        self._adam["exp_avg"], self._adam["exp_avg_sq"] = torch.zeros_like(parameters), torch.zeros_like(parameters)

    @property
    def arrays(self) -> dict[str, torch.Tensor]:
        """All that changes from step to step, but for the count of steps."""
        moments = {"first_moments": self._adam["exp_avg"], "second_moments": self._adam["exp_avg_sq"]}
        return {"parameters": self.lora.parameters, **moments}

    def restore(self, arrays: dict[str, torch.Tensor], steps: int) -> None:
        """Only rank 0's `arrays` are read."""
        for name, own in self.arrays.items():
            if self._ranks.own == 0:
                own.copy_(arrays[name])
            self._ranks.copy_first(own)
        self._adam["step"].fill_(steps)
        self.lora.refresh()

    def backward(self, batch: list[Example]) -> torch.Tensor:
        """Gives the loss, and adds its gradient to `lora.gradient`."""
        weight, total = 1 / count_scored(batch), self.lora.parameters.new_zeros(())
        for pack in self._packs_of(batch):
            loss = self._network.loss(pack)
            self.lora.accumulate(loss, weight)
            total += loss.detach()
        self._ranks.add_up(total)
        self._ranks.add_up(self.lora.gradient)
        return weight * total

    def step(self, batch: list[Example], rate: float) -> float:
        mean = self.backward(batch)
        loss, norm = torch.stack([mean, clip_grad_norm_(self.lora.parameters, _MAX_GRADIENT_NORM)]).tolist()
        if not math.isfinite(loss + norm):
            raise FloatingPointError(f"the {'gradient' if math.isfinite(loss) else 'loss'} is no longer finite")
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.lora.refresh()
        return loss

    @torch.no_grad()
    def evaluate(self, examples: list[Example]) -> float:
        total = self.lora.parameters.new_zeros(())
        for pack in self._packs_of(examples):
            total += self._network.loss(pack)
        self._ranks.add_up(total)
        return total.item() / count_scored(examples)
