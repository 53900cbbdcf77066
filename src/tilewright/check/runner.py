"""Runs one case: twice on the device, then on the reference in the same dtypes and in float64."""

import zlib
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from tilewright.check.arena import GUARD, Arena
from tilewright.check.compare import CheckError, coarsest, require_close, require_same_bits
from tilewright.ops._common.case import Case, Data, Layout, map_data, normal
from tilewright.ops._common.catalog import find_op
from tilewright.runtime.arrays import to_numpy
from tilewright.runtime.device import Device
from tilewright.runtime.outputs import outputs_from
from tilewright.runtime.recording import arrays_in
from tilewright.runtime.registry import get_device
from tilewright.runtime.rules import forced
from tilewright.spec import FLOATS, Tensor, dtype_of

Results = dict[str, np.ndarray]


def run_case(case: Case, device_name: str | None = None) -> None:
    """Raises CheckError unless the device gives the reference's results, repeatably, and touches nothing else."""
    device = get_device(device_name)
    backend = device.info.backend
    with_gradients = case.gradients and backend == "triton"
    first, second = (run_once(case, device) for _ in range(2))
    if case.faults:
        return
    for label in first:
        if not label.startswith(case.unordered):
            require_same_bits(f"{label} differs between two runs", first[label], second[label])

    plain, exact, output_dtypes = reference_results(case, with_gradients)
    if first.keys() != plain.keys():
        raise CheckError(f"the results are {list(first)}, not {list(plain)}")
    # With no rows, a case has values only on the back ends that give its gradients.
    has_values, is_all_zeros = any(x.size for x in plain.values()), not any(x.any() for x in plain.values())
    if has_values and case.all_zeros != is_all_zeros and not case.drawn:
        raise CheckError("all_zeros must be set on a case whose right results are all zeros, and on no other")
    for label in plain:
        precision, is_gradient = case.precision, label.startswith("the gradient")
        if backend == "vulkan" and case.op in ("mlp", "mlp_backward", "linear"):
            precision = coarsest([precision or "float64", "float16"])
        if is_gradient:
            # A backward pass may start from anything that the forward pass rounded.
            precision = coarsest([precision or "float64", *output_dtypes])
        require_close(label, first[label], plain[label], exact[label], precision, cancels=is_gradient, drawn=case.drawn)


def reference_results(case: Case, with_gradients: bool) -> tuple[Results, Results, list[str]]:
    """In the case's dtypes, and in float64. With gradients, also the dtypes of the outputs."""
    host, reference = _torch_host() if with_gradients else get_device("cpu"), find_op(case.op, reference=True)
    call = Call(case, host, with_gradients)
    plain = call.results(reference, guards_outputs=False)
    exact = Call(case, host, with_gradients, like=call).results(reference, guards_outputs=False)
    return plain, exact, call.output_dtypes


def run_once(case: Case, device: Device, guard: int = GUARD) -> Results:
    """With no guard, each array ends where its allocation does, which is what a memory checker needs."""
    backend = device.info.backend
    with forced({key: value for key, value in case.force.items() if key.startswith(f"{backend}.")}):
        return Call(case, device, case.gradients and backend == "triton", guard=guard).results(find_op(case.op))


class Call:
    """One call of a case's op, on fresh arrays. With `like`, the floats are that call's, widened to float64."""

    def __init__(
        self, case: Case, device: Device, with_gradients: bool, like: "Call | None" = None, guard: int = GUARD
    ) -> None:
        self._case, self._device, self._with_gradients, self._like = case, device, with_gradients, like
        self._rng = np.random.default_rng(zlib.crc32(str(case).encode()))
        self._arena = Arena(device, guard, output_fill=0.5 if case.faults else np.nan)
        self._leaves: dict[str, Tensor] = {}
        self.output_dtypes: list[str] = []
        self.arguments = {name: self._argument(name, value) for name, value in case.arguments.items()}

    def results(self, op: Callable[..., Any], guards_outputs: bool = True) -> Results:
        with outputs_from(self._arena.output) if guards_outputs else nullcontext(), np.errstate(all="ignore"):
            results = self._expect_fault(op) if self._case.faults else self._run(op)
        self._arena.verify()
        return results

    def _run(self, op: Callable[..., Any]) -> Results:
        returned = op(**self.arguments)
        outputs = [] if returned is None else list(returned) if isinstance(returned, tuple) else [returned]
        nests = {f"output {index}": output for index, output in enumerate(outputs)}
        nests |= {name: x for name, x in self.arguments.items() if _is_written(name)}
        results = {name + "'" * at: x for name, nest in nests.items() for at, x in enumerate(arrays_in(nest))}
        if self._with_gradients:
            results |= self._gradients([output for output in arrays_in(outputs) if dtype_of(output) in FLOATS])
        return {label: to_numpy(x) for label, x in results.items()}

    def _expect_fault(self, op: Callable[..., Any]) -> Results:
        returned = None
        try:
            returned = op(**self.arguments)
            self._device.synchronize()
        except IndexError:
            floats = [to_numpy(x) for x in arrays_in(returned) if dtype_of(x) in FLOATS and 0 not in x.shape]
        else:
            raise CheckError("an index is out of range, and nothing raised IndexError")
        # A write in place skips its bad entry. Any other result may be read before the error is raised.
        if not any(map(_is_written, self.arguments)) and not all(np.isnan(x).any() for x in floats):
            raise CheckError("an index is out of range, and a result has no NaN to show it")
        return {}

    def _gradients(self, outputs: list[Tensor]) -> dict[str, Tensor]:
        import torch

        self.output_dtypes = self._like.output_dtypes if self._like else [dtype_of(output) for output in outputs]
        # Incoming gradients lie in memory as the first input does.
        layout: Layout = next(value.layout for value in self._case.arguments.values() if isinstance(value, Data))
        incoming = [
            self._place("an incoming gradient", normal(shape, dtype, layout=layout))
            for shape, dtype in zip((tuple(output.shape) for output in outputs), self.output_dtypes, strict=True)
        ]
        gradients = torch.autograd.grad(outputs, list(self._leaves.values()), incoming, materialize_grads=True)
        return {f"the gradient of {name}": gradient for name, gradient in zip(self._leaves, gradients, strict=True)}

    def _argument(self, name: str, value: Any) -> Any:
        def place(data: Data) -> Tensor:
            x = self._place(name, data)
            if self._with_gradients and data.dtype in FLOATS and data.differentiable:
                self._leaves[name + "'" * sum(leaf.startswith(name + "'") or leaf == name for leaf in self._leaves)] = x
                x.requires_grad_()
            return x

        if name == "out_dtype" and self._like and value is not None:
            return "float64"
        return map_data(place, value)

    def _place(self, name: str, data: Data) -> Tensor:
        values = data.values(self._rng)
        if data.layout == "expanded" and data.shape:
            values = np.broadcast_to(values[:1], data.shape)
        if self._like and data.dtype in FLOATS:
            values = values.astype(np.float64)
        return self._arena.place(name, values, data.layout, writable=_is_written(name))


def _is_written(name: str) -> bool:
    return name in ("dst", "state", "states") or name.endswith("_cache")


def _torch_host() -> Device:
    import torch

    from tilewright.runtime.torch import torch_device

    return torch_device(torch.device("cpu"))
