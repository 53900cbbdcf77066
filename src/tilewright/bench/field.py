"""Times one training step of a neural field, through `Field.step`: the encoding, the network, the loss and Adam."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilewright.bench.results import Limits, Result, Timing
from tilewright.bench.timing import device_seconds, host_seconds, wall_seconds
from tilewright.fields import Field
from tilewright.runtime.device import Device

__all__ = ["JOBS", "NAME", "measure"]

NAME = "field"


class Step(NamedTuple):
    """Uniform points, a hash grid of 16 levels, two hidden layers of 64, and the L2 loss."""

    subject: str
    in_dims: int
    out_dims: int
    log2_size: int
    batch: int = 1 << 18

    @property
    def name(self) -> str:
        return f"{self.subject} field step, {self.batch:,} points, {self.in_dims}-D grid of 2^{self.log2_size}"

    @property
    def config(self) -> dict[str, Any]:
        grid = {"n_levels": 16, "n_features_per_level": 2, "base_resolution": 16, "per_level_scale": 1.5}
        return {
            "encoding": {"otype": "HashGrid", "log2_hashmap_size": self.log2_size, **grid},
            "network": {"otype": "FullyFusedMLP", "n_neurons": 64, "n_hidden_layers": 2},
            "loss": {"otype": "L2"},
            "optimizer": {"otype": "Adam", "learning_rate": 1e-2, "beta2": 0.99, "epsilon": 1e-15, "l2_reg": 1e-6},
        }

    def samples(self) -> tuple[np.ndarray, np.ndarray]:
        """The targets are noise, so that gradients stay far from 0 and no part of the step can be skipped."""
        rng = np.random.default_rng(0)
        return rng.random((self.batch, self.in_dims), np.float32), rng.random((self.batch, self.out_dims), np.float32)


JOBS = [Step("image", 2, 3, 15), Step("SDF", 3, 1, 19)]


def measure(step: Step, device: Device, baseline_device: Device | None, limits: Limits) -> Result:
    """No baseline runs: tiny-cuda-nn needs a long C++ build. docs/performance.md has its figures, as fixed marks."""
    result = Result(NAME, step.name, None)
    result.time_ours(partial(_time, step, device, result.memory))
    return result


def _time(step: Step, device: Device, memory: dict[str, int]) -> Timing:
    field = Field(step.in_dims, step.out_dims, step.config, device=device.info.name)
    memory["parameters"] = field.parameters.nbytes
    call = partial(field.step, *(device.upload(array) for array in step.samples()))
    # The first step compiles, and the second records.
    call()
    call()
    # A step is a replay, and cannot be recorded again. Back to back, the host works while the device does.
    seconds = device_seconds([call], device) if device.info.backend == "triton" else wall_seconds(call, device)
    return Timing(seconds, host_seconds(call, device) if device.info.is_gpu else None)
