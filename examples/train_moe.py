"""Trains a small mixture of experts, with and without the balancing loss, and plots the loss and each expert's load.

Tokens come from clusters of unequal size, and each cluster has a function of its own to learn.

    python examples/train_moe.py [--steps 600] [--device cuda] [--out train_moe.png]
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure

import tilewright as tw

HIDDEN, INNER, EXPERTS, TOP_K = 32, 32, 8, 2
CLUSTERS, BATCH = 12, 512
BALANCE_WEIGHTS = (0.0, 0.05)


class Clusters:
    def __init__(self) -> None:
        self.centres = torch.randn(CLUSTERS, HIDDEN)
        self.maps = torch.randn(CLUSTERS, HIDDEN, HIDDEN) / HIDDEN**0.5
        self.frequencies = 1 / torch.arange(1, CLUSTERS + 1)

    def draw(self) -> tuple[torch.Tensor, torch.Tensor]:
        cluster = torch.multinomial(self.frequencies, BATCH, replacement=True)
        spread = 0.5 * torch.randn(BATCH, HIDDEN)
        return self.centres[cluster] + spread, torch.tanh(torch.einsum("toi,ti->to", self.maps[cluster], 2 * spread))


def train(steps: int, balance_weight: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each step's mean squared error, and the share of its routes that went to each expert."""
    torch.manual_seed(0)
    data = Clusters()
    layer = tw.nn.MoE(HIDDEN, INNER, EXPERTS, TOP_K, shared_inner=16)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    errors, loads = [], []
    for _ in range(steps):
        x, target = data.draw()
        y, balance = layer(x, return_balance=True)
        error = torch.nn.functional.mse_loss(y, target)
        optimizer.zero_grad()
        (error + balance_weight * balance.loss).backward()
        optimizer.step()
        schedule.step()
        errors.append(error.detach())
        loads.append(balance.load)
    return torch.stack(errors).cpu(), torch.stack(loads).cpu() / (BATCH * TOP_K)


def plot(runs: dict[float, tuple[torch.Tensor, torch.Tensor]], path: str) -> None:
    figure = Figure(figsize=(13, 4), layout="constrained")
    loss_axes, *load_axes = figure.subplots(1, 1 + len(runs))
    for axes, (weight, (errors, shares)) in zip(load_axes, runs.items(), strict=True):
        label = f"balancing loss × {weight}" if weight else "no balancing loss"
        loss_axes.semilogy(errors.numpy(), label=label, linewidth=1)
        axes.stackplot(range(len(shares)), 100 * shares.T.numpy(), labels=[f"expert {e}" for e in range(EXPERTS)])
        axes.set(title=f"Load, {label}", xlabel="step", ylabel="% of routes")
        axes.margins(0)
    loss_axes.set(title="Loss", xlabel="step", ylabel="mean squared error")
    loss_axes.legend()
    load_axes[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), reverse=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", default="train_moe.png")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if not Path(options.out).parent.is_dir():
        parser.error(f"--out: there is no folder {Path(options.out).parent}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device: torch finds no CUDA device")
    with torch.device(options.device):
        runs = {weight: train(options.steps, weight) for weight in BALANCE_WEIGHTS}
    for weight, (errors, shares) in runs.items():
        recent = shares[-20:].mean(0)
        print(
            f"balancing weight {weight}: loss {errors[0]:.3f} -> {errors[-20:].mean():.3f}, "
            f"experts take {recent.min():.1%} to {recent.max():.1%} of the routes"
        )
    plot(runs, options.out)
    print(f"wrote {options.out}")


if __name__ == "__main__":
    main()
