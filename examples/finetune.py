"""Fine-tunes SmolLM2 twice on the same batches, with stock transformers and with `tw.hf.patch`, and plots both losses.

The text is the documentation of Python's keywords, which comes with Python, unless you give a file.

    python examples/finetune.py [--steps 100] [--batch 8] [--length 1024] [--text FILE] [--out finetune.png]
"""

import argparse
import gc
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewright as tw

HAS_CUDA = torch.cuda.is_available()
DEVICE = "cuda" if HAS_CUDA else "cpu"


class Run(NamedTuple):
    label: str
    losses: list[float]


def draw_batches(settings: argparse.Namespace) -> torch.Tensor:
    text = settings.text.read_text("utf-8") if settings.text else "\n".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(settings.model)(text, verbose=False).input_ids)
    if len(tokens) < settings.length:
        raise SystemExit(f"the text has {len(tokens)} tokens, fewer than --length {settings.length}")
    windows = tokens.unfold(0, settings.length, 1)
    torch.manual_seed(0)
    return windows[torch.randint(len(windows), (settings.steps, settings.batch))].to(DEVICE)


def finetune(source: str, batches: torch.Tensor, *, patched: bool) -> Run:
    gc.collect()
    if HAS_CUDA:
        torch.cuda.reset_peak_memory_stats()
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).to(DEVICE).train()
    if patched:
        print(tw.hf.patch(model))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    losses, seconds = [], []
    for batch in batches:
        start = time.perf_counter()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_CUDA):
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    label = f"{'patched' if patched else 'stock'}: {1e3 * statistics.median(seconds):,.0f} ms a step"
    label += f", {torch.cuda.max_memory_allocated() / 1e9:.1f} GB at the peak" if HAS_CUDA else ""
    print(f"{label}; loss {losses[0]:.4f} -> {losses[-1]:.4f}")
    return Run(label, losses)


def plot(stock: Run, patched: Run, title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 5), layout="constrained")
    losses, differences = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    losses.plot(stock.losses, label=stock.label, color="#a9b0b8", linewidth=4)
    losses.plot(patched.losses, label=patched.label, color="#1f6fb4", linewidth=1.2)
    losses.set(title=title, ylabel="loss")
    losses.legend()
    differences.plot(
        [ours - theirs for ours, theirs in zip(patched.losses, stock.losses, strict=True)], color="#1f6fb4"
    )
    differences.set(xlabel="step", ylabel="patched − stock")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=100 if HAS_CUDA else 20)
    parser.add_argument("--batch", type=int, default=8 if HAS_CUDA else 1)
    parser.add_argument("--length", type=int, default=1024 if HAS_CUDA else 64)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--out", type=Path, default=Path("finetune.png"))
    settings = parser.parse_args()
    if min(settings.steps, settings.batch, settings.length - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --length at least 2")
    if not settings.out.parent.is_dir():
        parser.error(f"--out: there is no folder {settings.out.parent}")
    if settings.text and not settings.text.is_file():
        parser.error(f"--text: there is no file {settings.text}")

    batches = draw_batches(settings)
    stock, patched = (finetune(settings.model, batches, patched=each) for each in (False, True))
    plot(stock, patched, f"{settings.model} on {DEVICE}", settings.out)
    print(f"wrote {settings.out}")


if __name__ == "__main__":
    main()
