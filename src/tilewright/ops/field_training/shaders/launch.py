"""Launches the shaders of the loss and of Adam, on WebGPU and on Vulkan."""

from pathlib import Path

import numpy as np

from tilewright.ops.field_training import contract
from tilewright.runtime.outputs import new_output
from tilewright.runtime.shader.array import Array
from tilewright.runtime.shader.launch import Operand, launch_on
from tilewright.spec import ceil_div

_FOLDER = Path(__file__).parent
_THREADS = 256
_MAX_PARTIALS = 1024
_GRADIENT_LIMIT_BITS = int(np.float32(contract.GRADIENT_LIMIT).view(np.uint32))


def loss(prediction: Array, target: Array, kind: str) -> tuple[Array, Array, Array]:
    mean, grad = new_output(prediction, (), "float32"), new_output(prediction, prediction.shape, "float32")
    return mean, grad, _reduce(prediction, target, contract.LOSSES[kind], mean, grad)


def scale_for(grad: Array) -> Array:
    return _reduce(grad, None, contract.LOSSES["l1"], None, None)


def adam(state: contract.AdamState, matrix_count: int, settings: contract.Adam, rate_factor: Array | None) -> None:
    contract.require_own_memory(state, rate_factor)
    count = state.parameters.size
    launch_on(
        state.parameters,
        _FOLDER / "adam",
        ceil_div(count, 4 * _THREADS),
        reads={"rate_factor": rate_factor},
        writes={name: Operand(array, 4, count) for name, array in state._asdict().items()},
        constants={"THREADS": _THREADS, "GRADIENT_LIMIT_BITS": _GRADIENT_LIMIT_BITS, "LAST_STEP": contract.LAST_STEP},
        params={"count": count}
        | contract.ranges(count, matrix_count, settings)._asdict()
        | contract.coefficients(settings)._asdict(),
    )


def _reduce(values: Array, target: Array | None, form: contract.Loss, mean: Array | None, grad: Array | None) -> Array:
    count = values.size
    groups = min(ceil_div(count, 4 * _THREADS), _MAX_PARTIALS)
    partials = Operand(new_output(values, (max(groups, 1), 2), "int32"), raw=True)
    scale = new_output(values, (1,), "float32")
    launch_on(
        values,
        _FOLDER / "loss",
        groups,
        reads={"values": Operand(values, 4, count), "targets": Operand(target, 4, count)},
        writes={"grad": Operand(grad, 4, count), "partials": partials},
        constants={"THREADS": _THREADS},
        params={"count": count, "inverse_count": 1.0 / max(count, 1), **form._asdict(), "squared": int(form.squared)},
    )
    launch_on(
        values,
        _FOLDER / "reduce_partials",
        1,
        reads={"partials": partials},
        writes={"mean": mean, "scale": scale},
        constants={
            "THREADS": _THREADS,
            "SCALED_BITS": contract.SCALED_BITS,
            "LARGEST_SCALE_BITS": contract.LARGEST_SCALE_BITS,
        },
        params={"count": groups},
    )
    return scale
