"""A model with every kind of table and a dense split parameter, and its training on any number of ranks."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tilewright as tw
from tilewright.nn.tables.sharding import Layout
from tilewright.nn.tables.split import SplitModule

ROWS, DIM, SEQUENCES = 9, 5, 12
WRAPPERS = ("DDP", "fully_shard")


class SplitMatrix(SplitModule):
    split_names = ("matrix",)

    def __init__(self, group):
        super().__init__()
        self.layout = Layout(DIM, group)
        self.own = slice(self.layout.first_row, self.layout.first_row + self.layout.local_rows)
        self.matrix = torch.nn.Parameter(torch.randn(DIM, DIM)[self.own] / DIM)
        self.bias = torch.nn.Parameter(torch.randn(DIM))

    def forward(self, x):
        whole = torch.nn.functional.pad(self.matrix, (0, 0, self.own.start, DIM - self.own.stop))
        return x @ (whole if self.layout.group is None else _Gathered.apply(whole, self.layout.group)) + self.bias


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group, total = group, x.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx, grad):
        mean = grad.contiguous() / ctx.group.size()
        dist.all_reduce(mean, group=ctx.group)
        return mean, None


class Model(torch.nn.Module):
    def __init__(self, group, offload):
        super().__init__()
        self.sharded = tw.nn.ShardedEmbedding(ROWS, DIM, group=group, offload=offload)
        self.ngrams = tw.nn.NGramEmbedding(23, DIM, signs=3, group=group, offload=offload)
        self.bags = tw.nn.SparseEmbeddingBag(ROWS, DIM, mode="mean", padding_idx=2, group=group, offload=offload)
        self.whole = tw.nn.SparseEmbedding(ROWS, DIM, offload=offload)
        self.whole_bags = tw.nn.SparseEmbeddingBag(ROWS, DIM)
        self.sample_weights = torch.nn.Parameter(torch.randn(4))
        self.split, self.head = SplitMatrix(group), torch.nn.Linear(DIM, 3)

    def forward(self, tokens):
        x = (self.sharded(tokens) + self.ngrams(tokens) + self.whole(tokens)).mean(1) + self.whole_bags(tokens)
        return self.head(self.split(x + self.bags(tokens, None, self.sample_weights.expand(tokens.shape)))).tanh()


def build(wrapper=None, seed=0, place="cpu"):
    """The model, what to call, and the optimizers. With a wrapper, four of the tables are offloaded."""
    torch.manual_seed(seed)
    model = wrapped = Model(wrapper and dist.group.WORLD, offload=bool(wrapper))
    if wrapper == "fully_shard":
        mesh = DeviceMesh.from_group(dist.group.WORLD, place)
        for module in (model.head, model):
            fully_shard(module, mesh=mesh)
    elif wrapper:
        if dist.get_rank():
            model.whole.weight.detach().zero_()
        wrapped = DistributedDataParallel(model.to(place))
    dense = [model.sample_weights, model.split.bias, *model.head.parameters()]
    optimizers = [
        tw.optim.SparseAdamW([model.sharded, model.whole], lr=0.05, eps=1e-3),
        tw.optim.RowwiseAdam([model.ngrams], lr=0.05, weight_decay=0.1),
        tw.optim.RowwiseAdagrad([model.bags, model.whole_bags], lr=0.05),
        torch.optim.AdamW([{"params": dense}, {"params": [model.split.matrix]}], lr=0.01, eps=1e-3),
    ]
    return model, wrapped, optimizers


def share(step, rank, ranks):
    """On odd steps rank 0 has no ids."""
    tokens = torch.randint(-1, ROWS, (SEQUENCES, 4), generator=torch.Generator().manual_seed(step))
    return ((tokens[:0], *tokens.chunk(ranks - 1)) if step % 2 and ranks > 1 else tokens.chunk(ranks))[rank]


def train(model, wrapped, optimizers, steps, rank=0, ranks=1):
    """Each step's outputs and gradient norm."""
    outputs, norms, place = [], [], model.whole.weight.device
    for step in steps:
        model.zero_grad()
        output = wrapped(share(step, rank, ranks).to(place))
        for table in (model.sharded, model.ngrams, model.bags, model.whole):
            table.prefetch(share(step + 1, rank, ranks).to(place))
        ((output - 0.5).square().sum() * ranks / SEQUENCES).backward()
        outputs.append(output.detach())
        norms.append(tw.optim.clip_grad_norm_(model.parameters(), 0.1))
        for optimizer in optimizers:
            optimizer.step()
    return outputs, torch.stack(norms)


def gradients(model):
    """Whole, or as DTensors."""
    found = {}
    for name, each in model.named_parameters():
        dense = each.grad.to_dense() if each.grad.is_sparse else each.grad
        found[name] = each.shard_layout.as_dtensor(dense) if hasattr(each, "shard_layout") else dense
    return found
