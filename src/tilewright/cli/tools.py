"""`devices`, `check` and `bench`. Each imports what it needs, so that the others start quickly."""

import json
import os
import platform
from collections import Counter
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.cli.console import DeviceOption, JsonOption, note, progress_bar
from tilewright.errors import UnsupportedError
from tilewright.runtime import registry
from tilewright.runtime.device import Device

_Ops = Annotated[list[str] | None, typer.Argument(metavar="[OP]...", help="[default: all]")]
_CHART_SUFFIXES = (".png", ".svg", ".pdf")
_PACKAGES = ("wgpu", "wgpudawn", "slangpy", "torch", "triton", "numba", "numpy")
_SETTINGS = ("TILEWRIGHT_DEVICE", "TILEWRIGHT_WEBGPU", "TRITON_INTERPRET")


def devices(as_json: JsonOption = False) -> None:
    """List the devices, best first."""
    found = registry.devices()
    if as_json:
        print(json.dumps({"devices": [asdict(info) for info in found]}))
        return
    for info in found:
        print(f"{info.name:<13}{info.backend:<11}{info.description}")


def check(ops: _Ops = None, device: DeviceOption = None, as_json: JsonOption = False) -> None:
    """Compare this device's kernels with the reference in float64."""
    from tilewright.check import run_case
    from tilewright.ops._common import catalog

    cases = catalog.cases()
    catalog.require_known(ops or (), [case.op for case in cases])
    opened = registry.get_device(device)
    info = opened.info
    cases = [case for case in cases if (not ops or case.op in ops) and info.backend in case.backends]
    if lacking := sorted(set(ops or ()) - {case.op for case in cases}):
        raise UnsupportedError(f"{info.name} has no {lacking[0]}")
    note(f"Checking {info.name} ({info.description})")
    totals, passed = Counter(case.op for case in cases), Counter[str]()
    # Taken first, while the driver is sure to answer.
    report, failures = _environment(opened) if as_json else {}, []
    show = note if as_json else print
    with progress_bar() as bar:
        for case in bar.track(cases, description="Cases"):
            try:
                run_case(case, info.name)
                passed[case.op] += 1
            # A driver can fail in any way, and the other cases are still worth knowing.
            except Exception as error:
                failures.append({"case": str(case), "error": type(error).__name__, "message": str(error)})
                show(f"FAILED {case}: {type(error).__name__}: {error}")
    for op, total in totals.items():
        show(f"{op:<18}{passed[op]} of {total} passed")
    if as_json:
        counts = {op: {"passed": passed[op], "total": total} for op, total in totals.items()}
        print(json.dumps(report | {"ops": counts, "failures": failures}))
    raise typer.Exit(int(passed != totals))


def _environment(device: Device) -> dict[str, Any]:
    """What a bug report needs. WebGPU describes each GPU and its driver, whichever back end is checked."""
    from importlib.metadata import distributions

    from tilewright import __version__
    from tilewright.runtime.webgpu.adapters import adapters, describe, details

    versions = {name: next((each.version for each in distributions(name=name)), None) for name in _PACKAGES}
    return {
        "versions": {"tilewright": __version__, "python": platform.python_version(), **versions},
        "platform": platform.platform(),
        "settings": {name: os.environ[name] for name in _SETTINGS if name in os.environ},
        "device": asdict(device.info),
        "traits": device.traits()._asdict() if hasattr(device, "traits") else None,
        "adapters": {describe(index).name: details(index) for index in range(len(adapters()))},
    }


def bench(
    ops: _Ops = None,
    device: DeviceOption = None,
    match: Annotated[str, typer.Option(help="Only workloads with this in their name.")] = "",
    peers: Annotated[bool, typer.Option(help="Also time each baseline that is installed.")] = True,
    as_json: JsonOption = False,
    plot: Annotated[Path | None, typer.Option(metavar="PNG", help="Also draw a chart.")] = None,
) -> None:
    """Time ops beside their baselines and the device's limits.

    OP may also be decode, prefill, batch, adapters, draft, load, startup, training, finetune, table, field, sweep,
    soak, serve, gguf or ranks.
    """
    from tilewright.bench import Bench, report

    if plot is not None:
        _require_chart(plot)
    workloads = Bench(ops or (), device, match=match, baselines=peers)
    info = workloads.device.info
    if not info.is_gpu and not (ops and set(ops) <= {"gguf", "startup"}):
        note(f"{info.name} is not a GPU, and the workloads are sized for one: some will take minutes.")
    show = note if as_json else print
    show(f"{info.name} ({info.description}); {report.describe_limits(workloads.limits)}")
    results = []
    with progress_bar() as bar:
        for result in bar.track(workloads, description="Workloads"):
            results.append(result)
            show(report.describe(result))
    if as_json:
        limits = workloads.limits._asdict()
        print(json.dumps({"device": asdict(info), "limits": limits, "results": [asdict(each) for each in results]}))
    if plot is not None:
        report.plot(results, f"{info.description}, {info.backend}", plot)


def _require_chart(path: Path) -> None:
    """Checked first, so that a long run is not lost at its end."""
    if find_spec("matplotlib") is None:
        raise UnsupportedError("--plot needs matplotlib: pip install 'tilewright[plot]'")
    if path.suffix.lower() not in _CHART_SUFFIXES or path.is_dir():
        raise ValueError(f"--plot takes a file that ends in {', '.join(_CHART_SUFFIXES)}, got {path}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"--plot: there is no folder {path.parent}")
