"""Checks of expert parallelism and ring attention that each rank runs, against what one process computes.

As a script, it forks groups of gloo ranks, and leaves what each check raised, or None, in a folder.
"""

import copy
import io
import json
import multiprocessing
import os
import sys
import time
import traceback
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tilewright as tw

WORLDS = (2, 3, 4)
TIMEOUT = 120
RECIPE = {
    "shared_inner": 16, "activation": "relu2", "gated": False, "score": "sigmoid",
    "groups": 3, "top_groups": 2, "balance_bias": True, "z_loss": True,
}  # fmt: skip
close = partial(assert_close, rtol=2e-4, atol=2e-5)


def own_run(lengths, group=None):
    return slice(sum(lengths[: dist.get_rank(group)]), sum(lengths[: dist.get_rank(group) + 1]))


def pair_of_layers(device, **options):
    torch.manual_seed(0)
    whole = tw.nn.MoE(16, 16, 12, 3, **options, device=device)
    torch.manual_seed(0)
    split = tw.nn.MoE(16, 16, 12, 3, **options, group=dist.group.WORLD, device=device)
    if device == "cpu":
        assert torch.equal(split.down, whole.down.chunk(dist.get_world_size())[dist.get_rank()])
    split.load_state_dict(whole.state_dict())
    return whole, split


def compare_layers(device, counts, *, crowded=False, masked=False, recompute=False, **options):
    ranks, own = dist.get_world_size(), own_run(counts[: dist.get_world_size()])
    whole, split = pair_of_layers(device, **options)
    for layer in (whole, split) if crowded else ():
        layer.expert_bias[:3] = 10
    x, dy = torch.randn(2, sum(counts[:ranks]), 16, device=device)
    mask = torch.arange(len(x), device=device) % 3 != 1 if masked else None
    # A rank with no tokens has no reason to ask for their gradient.
    part = x[own].clone().requires_grad_(len(x[own]) > 0)
    expected, expected_balance = whole(x.requires_grad_(), mask, return_balance=True)
    call = partial(checkpoint, split, use_reentrant=False) if recompute else split
    y, balance = call(part, None if mask is None else mask[own], return_balance=True)
    close(y, expected[own])
    close(tuple(balance), tuple(expected_balance))
    ((expected * dy).sum() + sum(expected_balance[::2])).backward()
    (ranks * y.mul_(dy[own]).sum() + sum(balance[::2])).backward()
    if part.requires_grad:
        close(part.grad / ranks, x.grad[own])
    for name, parameter in split.named_parameters():
        wanted = whole.get_parameter(name).grad
        if name in split.split_names:
            close(parameter.grad, wanted.chunk(ranks)[dist.get_rank()])
        else:
            dist.all_reduce(parameter.grad)
            close(parameter.grad / ranks, wanted)
    with torch.no_grad():
        close(copy.deepcopy(split)(part), whole(x)[own])


def experts(device, folder):
    compare_layers(device, [9, 4, 7, 5], masked=True, **RECIPE)
    compare_layers(device, [5, 0, 3, 1], recompute=True)


def idle_experts(device, folder):
    compare_layers(device, [0, 6, 2, 0], crowded=True, balance_bias=True, shared_inner=16, recompute=True)
    compare_layers(device, [0, 0, 0, 0])


def compare_attention(device, lengths, causal, dims=(16, 16), group=None, **options):
    torch.manual_seed(0)
    total, own = sum(lengths[: dist.get_world_size(group)]), own_run(lengths, group)
    shapes = (4, dims[0]), (2, dims[0]), (2, dims[1]), (4, dims[1])
    *inputs, dout = (torch.randn(2, total, *shape, device=device, requires_grad=True) for shape in shapes)
    expected = tw.reference.attention(*inputs, causal=causal, **options)
    parts = [x.detach()[:, own].requires_grad_() for x in inputs]
    out = tw.nn.ring_attention(*parts, group=group, causal=causal, **options)
    close(out, expected[:, own])
    wanted = torch.autograd.grad(expected, inputs, dout)
    close(torch.autograd.grad(out, parts, dout[:, own]), [each[:, own] for each in wanted])


def ring(device, folder):
    compare_attention(device, [12] * 4, True)
    compare_attention(device, [7, 0, 13, 2], False)


def uneven_ring(device, folder):
    compare_attention(device, [7, 0, 13, 2], True, (16, 8), softcap=2.0, scale=0.5)
    compare_attention(device, [1, 1, 0, 1], True)
    group = dist.new_group(list(range(1, dist.get_world_size())))
    if dist.get_rank():
        compare_attention(device, [5, 6, 7], True, group=group)


class Model(torch.nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group, self.table = group, tw.nn.SparseEmbedding(50, 16)
        if group is not None:
            self.table = tw.nn.ShardedEmbedding(50, 16, group=group)
        self.qkv, self.moe = torch.nn.Linear(16, 48, bias=False), tw.nn.MoE(16, 16, 12, 3, **RECIPE, group=group)

    def forward(self, ids):
        x = self.table(ids).to(self.qkv.weight.dtype)
        attend = tw.attention if self.group is None else tw.nn.ring_attention
        x = x + attend(*self.qkv(x).unflatten(-1, (3, 1, 16)).unbind(2), causal=True).flatten(2)
        y, balance = self.moe(x, return_balance=True)
        return (y - x.flip(-1)).square().mean() + 0.1 * balance.loss + 0.01 * balance.z_loss, balance.load


class Run:
    """Training under a `wrapper`, or with none, as one process would."""

    def __init__(self, device, wrapper=None, **options):
        torch.manual_seed(0)
        self.device, start = device, Model(None).state_dict()
        self.model = self.call = model = Model(dist.group.WORLD if wrapper else None).to(device)
        model.load_state_dict(start)
        if wrapper == "ddp":
            self.call = DistributedDataParallel(model)
        for module in (model.moe, model) if wrapper == "fsdp" else ():
            fully_shard(module, mesh=dist.init_device_mesh(device, (dist.get_world_size(),)), **options)
        stacks = [model.moe.gate_up, model.moe.down]
        dense = [each for each in model.parameters() if each not in {model.table.weight, *stacks}]
        adam = torch.optim.AdamW([{"params": dense}, {"params": stacks}], lr=0.01, eps=1e-4)
        self.optimizers = [adam, tw.optim.RowwiseAdagrad([model.table], lr=0.05)]

    def train(self, steps):
        norms = []
        for step in steps:
            ids = torch.randint(50, (2, 24), generator=torch.Generator().manual_seed(step)).to(self.device)
            loss, load = self.call(ids.chunk(dist.get_world_size(), 1)[dist.get_rank()] if self.model.group else ids)
            loss.backward()
            norms.append(tw.optim.clip_grad_norm_(self.model.parameters(), 0.1))
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()
            self.model.moe.update_bias(load, 0.01)
        return norms

    def state(self):
        return {key: x.full_tensor() if hasattr(x, "full_tensor") else x for key, x in self.model.state_dict().items()}


def training(device, folder):
    alone = Run(device)
    norms = alone.train(range(10))
    assert min(norms) > 0.1 and alone.model.moe.expert_bias.any()
    for wrapper in ("ddp", "fsdp"):
        run = Run(device, wrapper)
        close(run.train(range(5)), norms[:5])
        tw.nn.save_checkpoint(folder / f"{wrapper}-{dist.get_world_size()}", run.model, run.optimizers)
        close(run.train(range(5, 10)), norms[5:])
        close(run.state(), alone.state())


def resuming(device, folder):
    """From what one rank fewer saved, if any did, under the other wrapper."""
    alone, saver = Run(device), dist.get_world_size() - (dist.get_world_size() > WORLDS[0])
    alone.train(range(10))
    for saved, wrapper in (("ddp", "fsdp"), ("fsdp", "ddp"), ("fsdp", None)):
        run = Run(device, wrapper)
        tw.nn.load_checkpoint(folder / f"{saved}-{saver}", run.model, run.optimizers)
        run.train(range(5, 10))
        close(run.state(), alone.state())


def mixed_precision(device, folder):
    run = Run(device, "fsdp", mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    assert_close(run.train([0])[0], Run(device).train([0])[0], rtol=0.05, atol=0)
    assert run.model.moe.down.dtype == run.model.moe.expert_bias.dtype == torch.float32


def built_on_meta(device, folder):
    expected = pair_of_layers(device, **RECIPE)[0]
    layer = tw.nn.MoE(16, 16, 12, 3, **RECIPE, group=dist.group.WORLD, device="meta")
    fully_shard(layer, mesh=dist.init_device_mesh(device, (dist.get_world_size(),))).to_empty(device=device)
    layer.reset_parameters()
    assert not layer.expert_bias.any() and 0 < layer.down.abs().max() <= 0.25
    options = StateDictOptions(full_state_dict=True)
    set_model_state_dict(layer, expected.state_dict(), options=options)
    assert_close(get_model_state_dict(layer, options=options), expected.state_dict())
    x = torch.randn(4, 16)
    close(layer(x), expected(x))


def compiled_under_autocast(device, folder):
    whole, split = pair_of_layers(device, shared_inner=16)
    x = torch.randn(dist.get_world_size(), 5, 16)
    with torch.autocast(device, torch.bfloat16):
        y, expected = torch.compile(split, backend="eager")(x[dist.get_rank()]), whole(x)
    (dist.get_world_size() * y.sum() + expected.sum()).backward()
    assert_close(y, expected[dist.get_rank()], rtol=0.02, atol=0.005)
    assert_close(split.down.grad, whole.down.grad.chunk(len(x))[dist.get_rank()], rtol=0.02, atol=0.005)


def mistakes(device, folder):
    is_last, (_, layer) = dist.get_rank() == dist.get_world_size() - 1, pair_of_layers(device)
    other = f"rank {dist.get_world_size() - 1} refused"
    with pytest.raises(ValueError, match="shape" if is_last else other):
        layer(torch.ones(2, 16 + is_last))
    with pytest.raises(ValueError, match="the ranks differ"):
        layer(torch.ones(2, 16), return_balance=is_last)
    with pytest.raises(ValueError, match="the ranks differ"), torch.set_grad_enabled(is_last):
        layer(torch.ones(2, 16))
    q = torch.ones(1, 4, 1, 8)
    with pytest.raises(ValueError, match="a key for each query" if is_last else other):
        tw.nn.ring_attention(q[:, is_last:], q, q, causal=True)
    with pytest.raises(ValueError, match="the ranks differ"):
        tw.nn.ring_attention(q, q, q, causal=is_last)
    with pytest.raises(IndexError, match="out of range"):
        Run(device, "fsdp").call(torch.full((1, 4), 49 + is_last))
    with pytest.raises(ValueError, match="13 experts cannot be split"):
        tw.nn.MoE(16, 16, 13, 2, group=dist.group.WORLD)
    compare_layers(device, [2] * 4)


def experts_taken_for_replicas(device, folder):
    layer, x = DistributedDataParallel(pair_of_layers(device)[1]), torch.randn(8, 16)
    layer(x).sum().backward()
    before = layer.module.down.clone()
    with pytest.raises(tw.UnsupportedError, match="an optimizer of their own"):
        ZeroRedundancyOptimizer(layer.parameters(), torch.optim.SGD, lr=0.1).step()
    assert torch.equal(layer.module.down, before)
    torch.nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
    torch.optim.SGD(layer.parameters(), lr=0.1).step()
    with pytest.raises(RuntimeError, match="the router differs"):
        layer(x)


def copies_of_a_whole_table(device, folder):
    rank, ranks, ids = dist.get_rank(), dist.get_world_size(), torch.tensor([[dist.get_rank()]])
    model = torch.nn.Sequential(tw.nn.SparseEmbedding(4, 2), torch.nn.Linear(2, 2))
    wrapped, file = DistributedDataParallel(model), io.BytesIO()
    with pytest.raises(TypeError, match="ProcessGroup"):
        torch.save(wrapped, io.BytesIO())
    torch.save(model, file)
    twin = copy.deepcopy(model)
    if rank == 0:
        # Neither needs the other ranks.
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        assert torch.equal(loaded(ids), twin(ids))
        loaded(ids).sum().backward()
    twin[0](ids).sum().backward()
    close(twin[0].weight.grad.to_dense()[:ranks], torch.full((ranks, 2), 1 / ranks))

    model[0] = tw.nn.NGramEmbedding(4, 2, signs=2)
    model[0].weight.detach().fill_(rank)
    fully_shard(model, mesh=dist.init_device_mesh(device, (ranks,)), ignored_params={model[0].weight})
    assert (model[0].weight == rank).all()


def accumulating(device, folder):
    """With a rank that has no tokens, and no averaging of the replicas before the last batch."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for wrapper in ("ddp", "fsdp"):
        whole, split = pair_of_layers(device, **RECIPE)
        mesh = dist.init_device_mesh(device, (ranks,))
        call = DistributedDataParallel(split) if wrapper == "ddp" else fully_shard(split, mesh=mesh)
        for is_last, x in enumerate(torch.randn(2, 3 * (ranks - 1), 16)):
            whole(x).square().sum().div(ranks).backward()
            if wrapper == "fsdp":
                split.set_requires_gradient_sync(bool(is_last))
            with call.no_sync() if wrapper == "ddp" and not is_last else nullcontext():
                call(x[3 * ((rank + is_last) % ranks) :][:3]).square().sum().backward()
        for layer in (whole, split):
            torch.optim.SGD(layer.parameters(), lr=1.0).step()
        close(get_model_state_dict(split, options=StateDictOptions(full_state_dict=True)), whole.state_dict())


def death(device, folder):
    """The last rank dies in a different place for each number of ranks."""
    run, ranks, began = Run(device, "fsdp"), dist.get_world_size(), time.monotonic()
    run.train(range(2))
    tw.nn.save_checkpoint(folder / f"last-{ranks}", run.model, run.optimizers)
    saved = copy.deepcopy(run.state())
    dist.barrier()
    if dist.get_rank() == ranks - 1:
        place = {2: (tw.nn.moe, "moe_of_few_routes"), 3: (tw.nn.ring, "part_gradients"), 4: (os, "fsync")}[ranks]
        setattr(*place, lambda *_: os._exit(0))
    with pytest.raises((RuntimeError, dist.checkpoint.CheckpointException)):
        run.train([2])
        tw.nn.save_checkpoint(folder / f"last-{ranks}", run.model, run.optimizers)
    assert time.monotonic() - began < TIMEOUT
    dist.destroy_process_group()
    alone = Run(device)
    tw.nn.load_checkpoint(folder / f"last-{ranks}", alone.model, alone.optimizers)
    assert_close(alone.state(), saved, rtol=0, atol=0)


CHECKS = [
    experts,
    idle_experts,
    ring,
    uneven_ring,
    training,
    resuming,
    mixed_precision,
    built_on_meta,
    compiled_under_autocast,
    mistakes,
    experts_taken_for_replicas,
    copies_of_a_whole_table,
    accumulating,
    death,
]
# Triton's interpreter is slow, so it runs these alone, on two ranks.
KERNEL_CHECKS = [experts, idle_experts, ring]


def run_rank(rank, ranks, folder, checks):
    torch.set_num_threads(1)
    store = f"file://{folder}/store-{ranks}"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=TIMEOUT))
    results = {}
    for check in checks:
        try:
            check("cpu", folder)
            results[check.__name__] = None
        except BaseException:
            results[check.__name__] = traceback.format_exc()
        (folder / f"{ranks}-{rank}.json").write_text(json.dumps(results))
        if results[check.__name__]:
            break


if __name__ == "__main__":
    # Imported once, before the forks.
    import torch._dynamo

    on_kernels = "TRITON_INTERPRET" in os.environ
    if on_kernels:
        __import__("interpreter").speed_up()
    for ranks in WORLDS[:1] if on_kernels else WORLDS:
        arguments = ranks, Path(sys.argv[1]), KERNEL_CHECKS if on_kernels else CHECKS
        fork = multiprocessing.get_context("fork").Process
        processes = [fork(target=run_rank, args=(rank, *arguments)) for rank in range(ranks)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
