"""Trains a small byte-level MoE language model with an n-gram table, on any number of ranks.

Each rank holds a run of every sequence, a share of the experts and of the table's rows, and under fully_shard, a share
of all the rest. A run resumes from its checkpoint, on whatever number of ranks divides the 24 experts.

    torchrun --standalone --nproc-per-node 2 examples/train_distributed.py [--steps 200] [--ddp] [--checkpoint FOLDER]
"""

import argparse
import math
import os
import sys
from datetime import timedelta
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import tilewright as tw

HIDDEN, HEADS, LAYERS, EXPERTS = 64, 4, 2, 24
TABLE_ROWS, ORDERS = 1 << 16, (2, 3, 4)
BATCH, LENGTH = 4, 192
SAVE_EVERY = 50


class Block(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.moe_norm = tw.nn.RMSNorm(HIDDEN), tw.nn.RMSNorm(HIDDEN)
        self.qkv, self.out = torch.nn.Linear(HIDDEN, 3 * HIDDEN), torch.nn.Linear(HIDDEN, HIDDEN)
        self.moe = tw.nn.MoE(
            HIDDEN, 32, EXPERTS, top_k=2, shared_inner=64, activation="relu2", gated=False, score="sigmoid",
            groups=4, top_groups=2, balance_bias=True, z_loss=True, group=dist.group.WORLD,
        )  # fmt: skip

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, tw.nn.moe.BalanceWithZLoss]:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).unbind(2)
        x = x + self.out(tw.nn.ring_attention(q, k, v, causal=True).flatten(2))
        y, balance = self.moe(self.moe_norm(x), return_balance=True)
        return x + y, balance


class LanguageModel(torch.nn.Module):
    def __init__(self, offload: bool) -> None:
        super().__init__()
        self.bytes = torch.nn.Embedding(256, HIDDEN)
        torch.nn.init.normal_(self.bytes.weight, std=0.1)
        self.positions = torch.nn.Parameter(0.1 * torch.randn(LENGTH, HIDDEN))
        self.table = tw.nn.NGramEmbedding(TABLE_ROWS, HIDDEN, orders=ORDERS, group=dist.group.WORLD, offload=offload)
        torch.nn.init.zeros_(self.table.weight)
        self.blocks = torch.nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm, self.head = tw.nn.RMSNorm(HIDDEN), torch.nn.Linear(HIDDEN, 256)

    def forward(self, windows: torch.Tensor) -> tuple[torch.Tensor, list[tw.nn.moe.BalanceWithZLoss]]:
        """The mean loss, in bits, over this rank's run of `windows`, which is the same on all ranks."""
        start, end = (LENGTH * (dist.get_rank() + side) // dist.get_world_size() for side in (0, 1))
        # The first n-grams of a run reach back into the one before.
        context = min(start, max(ORDERS) - 1)
        x = self.table(windows[:, start - context : end])[:, context:]
        x = x + self.bytes(windows[:, start:end]) + self.positions[start:end]
        balances = []
        for block in self.blocks:
            x, balance = block(x)
            balances.append(balance)
        logits, targets = self.head(self.norm(x)), windows[:, start + 1 : end + 1]
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()) / math.log(2), balances


def train(options: argparse.Namespace, device: torch.device) -> None:
    data = torch.tensor(list(" ".join("\n".join(topics.values()).split()).encode()), device=device)
    torch.manual_seed(0)
    with device:
        model = LanguageModel(options.offload)
    if options.ddp:
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
    else:
        mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
        for module in (*model.blocks, model):
            wrapped = fully_shard(module, mesh=mesh)
    experts = [each for block in model.blocks for each in (block.moe.gate_up, block.moe.down)]
    apart = {model.table.weight, *experts}
    # torch's optimizers take DTensors and plain tensors only in separate groups.
    groups = [{"params": [each for each in model.parameters() if each not in apart]}, {"params": experts}]
    optimizers = [torch.optim.AdamW(groups, lr=5e-3), tw.optim.RowwiseAdagrad([model.table], lr=0.1)]
    done = 0
    if options.checkpoint and options.checkpoint.exists():
        done = tw.nn.load_checkpoint(options.checkpoint, model, optimizers)["step"]

    for step in range(done + 1, options.steps + 1):
        starts = torch.randint(len(data) - LENGTH, (BATCH, 1), generator=torch.Generator().manual_seed(step))
        loss, balances = wrapped(data[(starts + torch.arange(LENGTH + 1)).to(device)])
        (loss + 1e-3 * sum(each.loss + each.z_loss for each in balances)).backward()
        tw.optim.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for block, balance in zip(model.blocks, balances, strict=True):
            block.moe.update_bias(balance.load, rate=3e-3)
        if step in (done + 1, options.steps) or step % 10 == 0:
            dist.all_reduce(loss := loss.detach() / dist.get_world_size())
            busiest = max(float(each.load.max() / each.load.float().mean()) for each in balances)
            if dist.get_rank() == 0:
                print(f"step {step}: {float(loss):.4f} bits per byte; the busiest expert has {busiest:.1f}× its share")
        if options.checkpoint and (step % SAVE_EVERY == 0 or step == options.steps):
            tw.nn.save_checkpoint(options.checkpoint, model, optimizers, extra={"step": step})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--ddp", action="store_true", help="use DistributedDataParallel in place of fully_shard")
    parser.add_argument("--offload", action="store_true", help="keep the table in host memory")
    parser.add_argument("--checkpoint", type=Path, metavar="FOLDER", help="where to save, and resume from")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    device = torch.device("cpu")
    if options.device == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo", timeout=timedelta(minutes=5))
    train(options, device)
    dist.destroy_process_group()
    # torch keeps a device mesh's gloo threads, and one that wants the GIL while Python shuts down aborts the process.
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
