"""Splits a network that is too large for one launch into runs of layers, each as long as the back end can fuse."""

from collections.abc import Callable

from tilewright.ops.mlp.contract import GradBuffers, Layers
from tilewright.spec import Tensor, dtype_of

# Whether one launch can take these layers. One layer is always a run, so the two below must take any.
Fits = Callable[[Layers], bool]
Forward = Callable[[Tensor, Layers, str], Tensor]
# (x, layers, grad_out, grads, input_gradient, loss_scale) -> dx, after accumulating into grads.
Backward = Callable[[Tensor, Layers, Tensor, GradBuffers, bool, Tensor | None], Tensor | None]


def forward(x: Tensor, layers: Layers, out_dtype: str, fits: Fits, run: Forward) -> Tensor:
    for start, stop in _runs(layers, fits):
        x = run(x, layers.part(start, stop), out_dtype if stop == len(layers.weights) else dtype_of(x))
    return x


def backward(
    x: Tensor,
    layers: Layers,
    grad_out: Tensor,
    grads: GradBuffers,
    input_gradient: bool,
    loss_scale: Tensor | None,
    fits: Fits,
    run_forward: Forward,
    run_backward: Backward,
) -> Tensor | None:
    """Recomputes each run's input, and holds it only until that run is done."""
    runs, inputs = _runs(layers, fits), [x]
    for start, stop in runs[:-1]:
        inputs.append(run_forward(inputs[-1], layers.part(start, stop), dtype_of(x)))
    for start, stop in reversed(runs):
        part, buffers = layers.part(start, stop), (grads[0][start:stop], grads[1][start:stop])
        grad_out = run_backward(inputs.pop(), part, grad_out, buffers, input_gradient or start > 0, loss_scale)
    return grad_out


def _runs(layers: Layers, fits: Fits) -> list[tuple[int, int]]:
    runs, start, count = [], 0, len(layers.weights)
    while start < count:
        stop = next((stop for stop in range(count, start + 1, -1) if fits(layers.part(start, stop))), start + 1)
        runs.append((start, stop))
        start = stop
    return runs
