"""What the tests of tables and their optimizers share."""

import pytest
import torch

import tilewright as tw

METHODS = ("SparseAdamW", "RowwiseAdam", "RowwiseAdagrad")
each_method = pytest.mark.parametrize("method", METHODS)


def table_of(rows, dim, device, dtype=torch.float32, **options):
    """The same weights on every device."""
    table = tw.nn.SparseEmbedding(rows, dim, dtype=dtype, device=device, **options)
    table.weight.data.copy_(torch.randn(rows, dim, generator=torch.Generator().manual_seed(0)))
    return table


def optimizer_of(method, tables, **options):
    if method != "RowwiseAdagrad":
        options.setdefault("weight_decay", 0.1)
    return getattr(tw.optim, method)(tables, **{"lr": 0.05} | options)


def batch(seed, rows, dim, count=6):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(rows, (count,), generator=generator), torch.randn(count, dim, generator=generator)


def backward(table, ids, gradients):
    found = table(torch.as_tensor(ids).to(table.weight.device))
    found.backward(torch.as_tensor(gradients).to(found).expand_as(found))


def train(table, optimizer, seeds, scheduler=None):
    for seed in seeds:
        backward(table, *batch(seed, *table.weight.shape))
        optimizer.step()
        optimizer.zero_grad()
        if scheduler is not None:
            scheduler.step()


def snapshot(table, optimizer):
    """The weights and the state, copied to the host."""
    tensors = {"weight": table.weight, **optimizer.state[table.weight]}
    return {name: x.detach().to("cpu", copy=True) for name, x in tensors.items()}


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
