"""Trains a small byte-level language model, with and without an n-gram table, and plots both held-out losses.

The text is Python's own reference manual, unless you give a file.

    python examples/train_ngram.py [--text FILE] [--steps 500] [--device cuda] [--out train_ngram.png]
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from matplotlib.figure import Figure

import tilewright as tw

HIDDEN, HEADS, LAYERS = 64, 4, 2
TABLE_ROWS, ORDERS = 1 << 18, (2, 3, 4)
BATCH, LENGTH = 32, 32
HELD_OUT_EVERY, MOST_HELD_OUT, EVALUATIONS = 10, 512, 12


class LanguageModel(torch.nn.Module):
    def __init__(self, with_table: bool) -> None:
        super().__init__()
        self.bytes = torch.nn.Embedding(256, HIDDEN)
        torch.nn.init.normal_(self.bytes.weight, std=0.1)
        self.positions = torch.nn.Parameter(0.1 * torch.randn(LENGTH, HIDDEN))
        self.layers = torch.nn.ModuleList(
            torch.nn.TransformerEncoderLayer(HIDDEN, HEADS, 4 * HIDDEN, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.norm = tw.nn.RMSNorm(HIDDEN)
        self.head = torch.nn.Linear(HIDDEN, 256)
        self.dense = list(self.parameters())
        self.table = None
        if with_table:
            self.table = tw.nn.NGramEmbedding(TABLE_ROWS, HIDDEN, orders=ORDERS)
            # An n-gram that training never saw then adds nothing, and the two models start out equal.
            torch.nn.init.zeros_(self.table.weight)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The mean loss of each byte of `windows` after the first, in bits."""
        tokens, targets = windows[:, :-1], windows[:, 1:]
        x = self.bytes(tokens) + self.positions
        if self.table is not None:
            x = x + self.table(tokens)
        future = torch.nn.Transformer.generate_square_subsequent_mask(LENGTH, device=x.device)
        for layer in self.layers:
            x = layer(x, future, is_causal=True)
        logits = self.head(self.norm(x))
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()) / math.log(2)


def split(text: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The training bytes, and windows of held-out ones. A repeated line is kept once, so that none is in both."""
    lines = dict.fromkeys(" ".join(line.split()) for line in text.splitlines())
    data = torch.tensor(list("\n".join(lines).encode()))
    blocks = data[: len(data) // (LENGTH + 1) * (LENGTH + 1)].view(-1, LENGTH + 1)
    if len(blocks) < 2 * HELD_OUT_EVERY:
        raise ValueError(f"the text needs at least {2 * HELD_OUT_EVERY * (LENGTH + 1)} bytes of distinct lines")
    is_held_out = torch.arange(len(blocks)) % HELD_OUT_EVERY == 0
    held_out = blocks[is_held_out]
    return blocks[~is_held_out].flatten(), held_out[:: math.ceil(len(held_out) / MOST_HELD_OUT)]


def train(training: torch.Tensor, held_out: torch.Tensor, steps: int, with_table: bool) -> dict[int, float]:
    """Returns the held-out loss after some of the steps."""
    torch.manual_seed(0)
    # Drawn first, so that both models see the same batches.
    starts = torch.randint(len(training) - LENGTH, (steps, BATCH, 1))
    model = LanguageModel(with_table)
    optimizers = [torch.optim.AdamW(model.dense, lr=8e-3)]
    if model.table is not None:
        optimizers.append(tw.optim.RowwiseAdagrad([model.table], lr=0.1))
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps) for optimizer in optimizers]
    losses = {}
    for step, start in enumerate(starts, 1):
        model.zero_grad()
        model(training[start + torch.arange(LENGTH + 1)]).backward()
        tw.optim.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        if step % math.ceil(steps / EVALUATIONS) == 0 or step == steps:
            with torch.no_grad():
                losses[step] = float(model(held_out))
    return losses


def plot(runs: dict[str, dict[int, float]], path: str) -> None:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for label, losses in runs.items():
        axes.plot(list(losses), list(losses.values()), marker="o", markersize=3, label=label)
    axes.set(title="Loss on held-out text", xlabel="step", ylabel="bits per byte")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, metavar="FILE", help="a UTF-8 text file")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", default="train_ngram.png")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if not Path(options.out).parent.is_dir():
        parser.error(f"--out: there is no folder {Path(options.out).parent}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device: torch finds no CUDA device")
    with torch.device(options.device):
        try:
            data = split(options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values()))
        except (OSError, ValueError) as error:
            parser.error(f"--text: {error}")
        runs = {}
        for label, with_table in (("without the table", False), ("with the n-gram table", True)):
            runs[label] = train(*data, options.steps, with_table)
            print(f"{label}: {runs[label][options.steps]:.3f} bits per held-out byte")
    plot(runs, options.out)
    print(f"wrote {options.out}")


if __name__ == "__main__":
    main()
