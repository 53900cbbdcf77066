"""What each rank runs for tests/nn/test_sharded.py, and the one-process training that it is compared with.

`python sharded_jobs.py FOLDER` imports torch once, and forks 2, then 3, then 4 gloo ranks. A rank's results go
to FOLDER/<ranks>-<rank>.pt.
"""

import contextlib
import copy
import datetime
import gc
import io
import itertools
import multiprocessing
import os
import resource
import sys
import traceback
from pathlib import Path

import every_table
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._composable import replicate
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

import tilewright as tw

WORLDS = (2, 3, 4)
# Five rows leave the last of four ranks with none. Twelve sequences divide among any of the worlds.
ROWS, NGRAM_ROWS, DIM, SEQUENCES = 5, 23, 6, 12
SAMPLE = Path(__file__).parents[1] / "nn" / "samples" / "checkpoint_v1"


class Model(torch.nn.Module):
    def __init__(self, group=None, seed=0):
        super().__init__()
        # Filled from the top down, so that no parent has seen a table when it is adopted.
        self.body = torch.nn.ModuleDict({"inner": torch.nn.ModuleDict()})
        self.body.inner["ids"] = tw.nn.ShardedEmbedding(ROWS, DIM, group=group, padding_idx=3)
        self.body.inner["ngrams"] = tw.nn.NGramEmbedding(NGRAM_ROWS, DIM, signs=5, seed=seed, group=group)
        self.head = torch.nn.Linear(DIM, 2)

    def forward(self, tokens):
        return self.head(self.body.inner.ids(tokens) + self.body.inner.ngrams(tokens))


def build(group=None, torch_seed=0, **options):
    torch.manual_seed(torch_seed)
    model = Model(group, **options)
    return model, [
        tw.optim.SparseAdamW([model.body.inner.ids], lr=0.1, eps=1e-3, weight_decay=0.1),
        tw.optim.RowwiseAdam([model.body.inner.ngrams], lr=0.1, weight_decay=0.1),
        torch.optim.Adam(model.head.parameters(), lr=0.05),
    ]


def train(model, optimizers, steps, rank=0, ranks=1):
    """Two backward passes a step. On odd steps rank 0 has no ids. Returns the gradients' norms."""
    norms = []
    for step in steps:
        batch = torch.randint(-1, ROWS, (2, SEQUENCES, 4), generator=torch.Generator().manual_seed(step))
        batch = batch.to(next(model.parameters()).device)
        model.zero_grad()
        for index, tokens in enumerate(batch):
            shares = (tokens[:0], *tokens.chunk(ranks - 1)) if step % 2 and ranks > 1 else tokens.chunk(ranks)
            with model.no_sync() if ranks > 1 and index == 0 else contextlib.nullcontext():
                ((model(shares[rank]) - 1).square().sum() * ranks / SEQUENCES).backward()
        norms.append(tw.optim.clip_grad_norm_(model.parameters(), 1.0))
        for optimizer in optimizers:
            optimizer.step()
    return torch.stack(norms)


def whole(state):
    """`state`, with each DTensor gathered."""
    if isinstance(state, dict):
        return {key: whole(value) for key, value in state.items()}
    return state.full_tensor() if hasattr(state, "full_tensor") else state.clone()


def snapshot(model, optimizers):
    return whole({"model": model.state_dict()} | dict(enumerate(each.state_dict()["state"] for each in optimizers)))


def refusal(call):
    try:
        call()
    except BaseException as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def training(folder, rank, ranks):
    model, optimizers = build(dist.group.WORLD)
    wrapped = DistributedDataParallel(model)
    norms = train(wrapped, optimizers, range(3), rank, ranks)
    tw.nn.save_checkpoint(folder / f"ours-{ranks}", wrapped, optimizers, extra={"step": 3, "rank": rank})
    state = snapshot(model, optimizers)
    dcp.save({"model": model, "0": optimizers[0], "1": optimizers[1]}, checkpoint_id=folder / f"torch-{ranks}")
    return {"norms": norms, "state": state, "local_rows": len(model.body.inner.ids.weight)}


def resuming(folder, rank, ranks):
    model, optimizers = build(dist.group.WORLD, torch_seed=1)
    wrapped = DistributedDataParallel(model)
    extra = tw.nn.load_checkpoint(folder / f"ours-{ranks - 1}", wrapped, optimizers)
    train(wrapped, optimizers, range(extra["step"], 5), rank, ranks)
    return snapshot(model, optimizers)


def loading_with_torch(folder, rank, ranks):
    model, optimizers = build(dist.group.WORLD, torch_seed=1)
    dcp.load({"model": model, "0": optimizers[0], "1": optimizers[1]}, checkpoint_id=folder / f"torch-{ranks - 1}")
    return snapshot(model, optimizers[:2])


def lazy_optimizer(folder, rank, ranks):
    """torch's SparseAdam has no state until it steps, so the loader must make that."""
    tables = [tw.nn.ShardedEmbedding(NGRAM_ROWS, DIM) for _ in range(2)]
    optimizers = [torch.optim.SparseAdam(table.parameters()) for table in tables]
    tables[0](torch.arange(rank, NGRAM_ROWS, 2)).square().sum().backward()
    optimizers[0].step()
    tw.nn.save_checkpoint(folder / "lazy", tables[0], optimizers[0])
    tw.nn.load_checkpoint(folder / "lazy", tables[1], optimizers[1])
    return [optimizer.state[table.weight] for table, optimizer in zip(tables, optimizers, strict=True)]


def initial_rows(folder, rank, ranks):
    torch.manual_seed(0)
    table = tw.nn.ShardedEmbedding(9, 1 << 20)
    return table.first_row, table.weight.detach()[:, ::100_000].clone(), torch.rand(())


def many_duplicates(folder, rank, ranks):
    table, sent, send = tw.nn.ShardedEmbedding(ROWS, DIM, dtype=torch.bfloat16), [], dist.all_to_all_single

    def counted(received, rows, *args, **options):
        sent.append(len(rows))
        return send(received, rows, *args, **options)

    dist.all_to_all_single = counted
    try:
        output = table(torch.tensor([4] * 1000 + [-1], dtype=torch.int32))
        output.backward(torch.tensor([1.0] * 1000 + [torch.nan], dtype=torch.bfloat16)[:, None].expand(-1, DIM))
    finally:
        dist.all_to_all_single = send
    return {"sent": sent, "grad": table.weight.grad.to_dense(), "skipped": output[-1].detach()}


def mistakes(folder, rank, ranks):
    torch.manual_seed(0)
    table, good, is_last = tw.nn.ShardedEmbedding(ROWS, DIM), torch.tensor([[0, 4]]), rank == ranks - 1
    model, optimizers = build(dist.group.WORLD)
    seeded = tw.nn.NGramEmbedding(9, DIM, signs=2, seed=rank, group=dist.group.WORLD)
    twin = tw.nn.ShardedEmbedding(ROWS, DIM)
    bags = tw.nn.SparseEmbeddingBag(ROWS, DIM, group=dist.group.WORLD)
    calls = {
        "another table": lambda: (twin if is_last else table)(good),
        "two checkpoints": lambda: tw.nn.load_checkpoint(folder / f"ours-{ranks}" if is_last else SAMPLE, model),
        "too large": lambda: table(torch.tensor([1, ROWS]) if is_last else good),
        "negative": lambda: table(torch.tensor([-2, 1]) if is_last else good),
        "negative token": lambda: model.body.inner.ngrams(torch.tensor([[1, -7]]) if is_last else good),
        "float ids": lambda: table(torch.tensor([]) if is_last else good),
        "bag's id": lambda: bags(good + ROWS * is_last),
        "bag's offsets": lambda: bags(good[0], torch.tensor([0, 3 if is_last else 1])),
        "prefetched id": lambda: table.prefetch(good + ROWS * is_last),
        "no gradient": lambda: (torch.no_grad()(table.forward) if is_last else table)(good),
        "a frozen bag": lambda: bags.requires_grad_(not is_last)(good),
        "unequal seeds": lambda: seeded(good),
        "alone in DDP": lambda: DistributedDataParallel(table),
        "a bare shard": lambda: table.load_state_dict({"weight": table.weight.detach()}),
        "one rank's path": lambda: tw.nn.load_checkpoint(folder / "none" if is_last else SAMPLE, model, optimizers),
        "tied": lambda: tw.nn.save_checkpoint(folder / "bad", torch.nn.ParameterList([table.weight])),
        "bad extra": lambda: tw.nn.save_checkpoint(folder / "bad", model, extra=Path()),
    }
    before = snapshot(model, optimizers)
    messages = {name: refusal(call) for name, call in calls.items()}
    return {"messages": messages, "rows": table(good).detach(), "states": (before, snapshot(model, optimizers))}


def copies(folder, rank, ranks):
    """The norm of a gradient of ones, through a copy, a table born on the meta device, and a compiled one."""
    table = tw.nn.ShardedEmbedding(ROWS, DIM)
    table.load_state_dict({"weight": torch.arange(float(ROWS * DIM)).view(ROWS, DIM)})
    emptied = tw.nn.ShardedEmbedding(ROWS, DIM, device="meta").to_empty(device="cpu")
    emptied.load_state_dict(table.state_dict())
    results = []
    for each in (copy.deepcopy(table), emptied, torch.compile(table, backend="eager")):
        output = each(torch.arange(ROWS))
        output.sum().backward()
        results.append((output.detach(), tw.optim.clip_grad_norm_(each.parameters(), 1.0)))
    return results


def subgroups(folder, rank, ranks):
    group = [dist.new_group(members) for members in ([0, 2], [1, 3])][rank % 2]
    model, optimizers = build(group)
    refused = refusal(lambda: DistributedDataParallel(model))
    unsaved = refusal(lambda: tw.nn.save_checkpoint(folder / "all", model))
    train(DistributedDataParallel(model, process_group=group), optimizers, range(3), rank // 2, 2)
    tw.nn.save_checkpoint(folder / f"half-{rank % 2}", model, optimizers, group=group)
    model, optimizers = build(group, torch_seed=1)
    tw.nn.load_checkpoint(folder / f"half-{rank % 2}", model, optimizers, group=group)
    return {"refused": refused, "unsaved": unsaved, "state": snapshot(model, optimizers)}


def overflowing(folder, rank, ranks):
    """The first step's gradient overflows, on the one rank that owns the row."""
    results = []
    for scaler in (torch.amp.GradScaler("cpu"), ShardedGradScaler("cpu")):
        table = tw.nn.ShardedEmbedding(ROWS, DIM)
        optimizer = tw.optim.RowwiseAdagrad([table])

        def steps(table=table, optimizer=optimizer, scaler=scaler):
            for factor in (1e38, 1.0):
                optimizer.zero_grad()
                scaler.scale(table(torch.tensor([1])).sum() * factor).backward()
                scaler.step(optimizer)
                scaler.update()

        results.append((refusal(steps), int(optimizer.state[table.weight]["step"]), scaler.get_scale()))
    return results


def copied_optimizer(folder, rank, ranks):
    _, optimizers = copy.deepcopy(build(dist.group.WORLD))
    return optimizers[1].state_dict()["state"][0]["exp_avg_sq"].shape[0]


def counting_model():
    """Row i holds i."""
    model = torch.nn.Sequential(tw.nn.ShardedEmbedding(8, 1), torch.nn.Linear(1, 1))
    model[0].load_state_dict({"weight": torch.arange(8.0)[:, None]})
    return model


def tied(model):
    model[1].weight = model[0].weight
    return model


def wrappers(folder, rank, ranks):
    """Each wrapper's error in a forward and backward pass, and the rows afterwards."""
    mesh, ids, results = DeviceMesh.from_group(dist.group.WORLD, "cpu"), torch.arange(8), {}
    for name, wrap in {
        "replicate": replicate,
        "fully_shard": lambda model: fully_shard(model, mesh=mesh),
        "fully_shard, ignored": lambda model: fully_shard(model, mesh=mesh, ignored_params={model[0].weight}),
        "fully_shard, each": lambda model: [fully_shard(each, mesh=mesh) for each in (*model, model)][-1],
        "fully_shard, tied": lambda model: fully_shard(tied(model), mesh=mesh),
        "older FSDP": lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")),
        "weight_norm": lambda model: torch.nn.utils.parametrizations.weight_norm(model[0]),
    }.items():
        model = counting_model()
        error = refusal(lambda wrap=wrap, model=model: wrap(model)(ids).sum().backward())
        results[name] = error, model[0](ids).flatten().tolist()
    return results


def whole_tables_under_wrappers(folder, rank, ranks):
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")

    def train_with(table, wrapper, is_trained):
        model = torch.nn.Sequential(getattr(tw.nn, table)(8, 1).requires_grad_(is_trained), torch.nn.Linear(1, 1))
        model = replicate(model) if wrapper == "replicate" else fully_shard(model, mesh=mesh)
        model(torch.tensor([[rank]])).sum().backward()

    cases = itertools.product(("SparseEmbedding", "NGramEmbedding"), ("replicate", "fully_shard"), (True, False))
    return {case: refusal(lambda case=case: train_with(*case)) for case in cases}


def replicated_training(folder, rank, ranks):
    model, optimizers = build(dist.group.WORLD)
    model.no_sync = contextlib.nullcontext
    train(replicate(model), optimizers, range(3), rank, ranks)
    return snapshot(model, optimizers)


def saving_one_shard(folder, rank, ranks):
    model = counting_model()
    state, mesh = model.state_dict(), DeviceMesh.from_group(dist.group.WORLD, "cpu")
    saves = {
        "model": state,
        "copied": copy.deepcopy(state),
        "cast": {key: value.cpu().clone().half() for key, value in state.items()},
        "optimizer": tw.optim.RowwiseAdam([model[0]]).state_dict(),
        "another DTensor": DTensor.from_local(torch.ones(4, 1), mesh, [Shard(0)]).clone().half(),
    }
    messages = {name: refusal(lambda each=each: torch.save(each, io.BytesIO())) for name, each in saves.items()}
    return messages, get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))["0.weight"]


def torchs_optimizer(folder, rank, ranks):
    """Its state, after a trip through torch's own save and load, and through a new optimizer's load_state_dict."""
    tables = [counting_model()[0] for _ in range(3)]
    optimizers = [torch.optim.SparseAdam(table.parameters()) for table in tables]
    for scale in range(2):
        (tables[scale](torch.arange(8)).square().sum() * (scale + 1)).backward()
        optimizers[scale].step()
    dcp.save({"optimizer": optimizers[0]}, checkpoint_id=folder / "adam")
    dcp.load({"optimizer": optimizers[1]}, checkpoint_id=folder / "adam")
    optimizers[2].load_state_dict(optimizers[0].state_dict())
    optimizers[2].step()
    return [optimizer.state[table.weight]["exp_avg"] for table, optimizer in zip(tables, optimizers, strict=True)]


@contextlib.contextmanager
def file_size_limit(size):
    """A write past it fails as one to a full disk does."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def zero_block(path, start=8192, size=4096):
    with path.open("rb+") as file:
        file.seek(start)
        file.write(bytes(size))


def one_bad_disk(folder, rank, ranks):
    """The last rank cannot write, and then its shard is damaged."""
    table, path, is_last = tw.nn.ShardedEmbedding(1000, 64), folder / "disk", rank == ranks - 1
    with file_size_limit(50_000) if is_last else contextlib.nullcontext():
        unsaved = refusal(lambda: tw.nn.save_checkpoint(path, table))
    is_left = path.exists()
    tw.nn.save_checkpoint(path, table)
    if is_last:
        zero_block(next(path.glob(f"data-*/__{rank}_0.distcp")))
    dist.barrier()
    table.weight.detach().fill_(7)
    return unsaved, is_left, refusal(lambda: tw.nn.load_checkpoint(path, table)), table.weight.unique().tolist()


def every_kind(folder, rank, ranks):
    """Ten steps under each wrapper. Then the last five again, from the other wrapper's checkpoint on fewer ranks."""
    results = {}
    for wrapper in every_table.WRAPPERS:
        model, _, optimizers = run = every_table.build(wrapper)
        first = every_table.train(*run, range(5), rank, ranks)
        tw.nn.save_checkpoint(folder / f"{wrapper}-{ranks}", model, optimizers)
        last = every_table.train(*run, range(5, 10), rank, ranks)
        results[wrapper] = {
            "outputs": first[0] + last[0],
            "norms": torch.cat([first[1], last[1]]),
            "gradients": whole(every_table.gradients(model)),
            "state": snapshot(model, optimizers),
        }
    for wrapper, other in itertools.permutations(every_table.WRAPPERS):
        model, _, optimizers = run = every_table.build(wrapper, seed=1)
        tw.nn.load_checkpoint(folder / f"{other}-{max(ranks - 1, 2)}", model, optimizers)
        every_table.train(*run, range(5, 10), rank, ranks)
        results[wrapper]["resumed"] = snapshot(model, optimizers)
    return results


def meshes(folder, rank, ranks):
    """Two replicas of two shards, built on the meta device. Then a mesh of only half the table's ranks."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    model = every_table.build("DDP")[0]
    tw.nn.save_checkpoint(folder / "start", model)
    model = every_table.Model(dist.group.WORLD, offload=True).to("meta")
    tw.nn.load_checkpoint(folder / "start", fully_shard(model, mesh=mesh).to_empty(device="cpu"))
    norms = every_table.train(model, model, [], range(1), rank, ranks)[1]
    return norms, refusal(lambda: fully_shard(counting_model(), mesh=mesh["shards"]))


def dying(folder, rank, ranks):
    """The last rank dies when it has written its part of a second checkpoint."""
    from tilewright.nn.tables import dcp_storage

    table = counting_model()[0]
    tw.nn.save_checkpoint(folder / "dying", table)
    table.weight.detach().add_(1)
    if rank == ranks - 1:
        dcp_storage._crc32 = lambda *_: os._exit(1)
    errors = [refusal(lambda: tw.nn.save_checkpoint(folder / "dying", table)), refusal(lambda: table(torch.arange(8)))]
    torch.save(errors, folder / f"dying-{rank}.pt")


JOBS = {
    2: (
        *(training, initial_rows, many_duplicates, mistakes, copies, overflowing, copied_optimizer, wrappers),
        *(replicated_training, saving_one_shard, torchs_optimizer, one_bad_disk, whole_tables_under_wrappers),
        every_kind,
    ),
    3: (training, initial_rows, many_duplicates, mistakes, resuming, loading_with_torch, lazy_optimizer, every_kind),
    4: (training, initial_rows, many_duplicates, mistakes, resuming, loading_with_torch, subgroups, every_kind, meshes),
}


def run_rank(folder, rank, ranks):
    store = dist.FileStore(str(folder / f"store-{ranks}"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=datetime.timedelta(seconds=90))
    results = {}
    try:
        for job in JOBS[ranks]:
            results[job.__name__] = job(folder, rank, ranks)
        dist.barrier()
    except BaseException:
        # The ranks are out of step now, so no later job could be trusted.
        results["failure"] = traceback.format_exc()
    torch.save(results, folder / f"{ranks}-{rank}.pt")
    if ranks == 3 and "failure" not in results:
        dying(folder, rank, ranks)


def main(folder):
    torch.set_num_threads(1)
    # The first optimizer imports half of torch, which takes seconds. Here that happens once, and not in every rank.
    build()
    gc.freeze()
    for ranks in WORLDS:
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=run_rank, args=(folder, rank, ranks)) for rank in range(ranks)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
