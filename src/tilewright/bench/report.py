"""Results as lines of text, and as a chart."""

from collections.abc import Sequence
from pathlib import Path

from tilewright.bench.results import OURS, Limits, Result, Timing
from tilewright.saving import replacing
from tilewright.spec import format_bytes

_OUR_COLOUR, _BASELINE_COLOUR = "#1f6fb4", "#a9b0b8"


def describe_limits(limits: Limits) -> str:
    matmul = f", bfloat16 matmul {limits.matmul_flops_per_s / 1e12:.0f} TFLOP/s" if limits.matmul_flops_per_s else ""
    return f"limits: copy {limits.copy_bytes_per_s / 1e9:,.0f} GB/s{matmul}"


def describe(result: Result) -> str:
    lines = [result.name]
    lines += [f"  {name:<24}{_describe_timing(result, name, timing)}" for name, timing in result.timings.items()]
    if result.memory:
        lines.append("  " + ", ".join(f"{name} {size / 1e6:,.0f} MB" for name, size in result.memory.items()))
    lines += [f"  {name}: {text}" for name, text in result.notes.items()]
    return "\n".join(lines)


def _describe_timing(result: Result, name: str, timing: Timing) -> str:
    if timing.seconds is None:
        return f"not timed: {timing.problem}"
    notes, ours = [], result.timings[OURS].seconds
    if name != OURS and ours:
        notes.append(f"we are {timing.seconds / ours:.2f}× as fast")
    if name == OURS and result.floor_seconds:
        notes.append(f"{result.floor_seconds / timing.seconds:.0%} of the limit")
    if name == OURS and result.flops:
        notes.append(f"{result.flops / timing.seconds / 1e12:.3g} TFLOP/s")
    if timing.host_seconds:
        notes.append(f"host {timing.host_seconds * 1e6:,.0f} µs")
    if timing.peak_bytes and timing.peak_bytes > 1e6:
        notes.append(f"allocates {format_bytes(timing.peak_bytes)}")
    return f"{_figure(result, timing.seconds):>16}   {', '.join(notes)}".rstrip()


def _figure(result: Result, seconds: float) -> str:
    if result.tokens:
        return f"{result.tokens / seconds:,.1f} tok/s"
    if seconds >= 0.5:
        return f"{seconds:,.2f} s"
    return f"{seconds * 1e3:,.1f} ms" if seconds >= 0.05 else f"{seconds * 1e6:,.1f} µs"


def plot(results: Sequence[Result], title: str, path: Path) -> None:
    """A panel for each workload, with a bar of speed for each contender, and the limit as a line."""
    from matplotlib.figure import Figure

    timed = [(each, {name: t.seconds for name, t in each.timings.items() if t.seconds}) for each in results]
    timed = [(result, seconds) for result, seconds in timed if seconds]
    if not timed:
        raise ValueError("no workload was timed, so there is nothing to plot")
    columns = 1 if len(timed) < 6 else 2
    rows = -(-len(timed) // columns)
    figure = Figure(figsize=(6.5 * columns, 1.15 * rows + 0.6), layout="constrained")
    figure.suptitle(f"{title}: longer is faster, and a dashed line is the limit", fontsize=10)
    for index, (result, seconds) in enumerate(timed):
        axes = figure.add_subplot(rows, columns, index + 1)
        colours = [_OUR_COLOUR if name == OURS else _BASELINE_COLOUR for name in seconds]
        bars = axes.barh(list(seconds), [1 / each for each in seconds.values()], color=colours)
        labels = [_figure(result, each) for each in seconds.values()]
        axes.bar_label(bars, labels, padding=3, fontsize=8, zorder=4, bbox={"color": "white", "pad": 0.5})
        if result.floor_seconds:
            axes.axvline(1 / result.floor_seconds, color="#c9503c", linestyle="--", linewidth=0.8)
        fastest = min(*seconds.values(), result.floor_seconds or float("inf"))
        axes.set(xlim=(0, 1.2 / fastest), ylim=(max(len(seconds), 2) - 0.5, -0.5), xticks=[])
        axes.set_title(result.name, loc="left", fontsize=9)
        axes.tick_params(labelsize=8, length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with replacing(path) as draft:
        figure.savefig(draft, format=path.suffix[1:].lower(), dpi=110)
