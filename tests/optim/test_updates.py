"""Each optimizer against torch's own, or against its dense formula."""

import importlib
import math
import re

import pytest
import torch
from table_steps import assert_same_bits, backward, batch, each_method, optimizer_of, snapshot, table_of, train
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw
from tilewright.runtime.fast_path import private
from tilewright.runtime.rules import forced


def test_sparse_adamw_follows_sparse_adam(home):
    table, twin = table_of(9, 5, home), torch.nn.Embedding(9, 5, sparse=True)
    twin.weight.data.copy_(table.weight)
    settings = {"lr": 0.05, "betas": (0.8, 0.99), "eps": 1e-2}
    ours, theirs = tw.optim.SparseAdamW([table], **settings), torch.optim.SparseAdam(twin.parameters(), **settings)
    for seed in range(5):
        ids, gradients = batch(seed, 9, 5, count=0 if seed == 2 else 6)
        # A row that is looked up is touched, even by a zero of either sign.
        for module, optimizer in (table, ours), (twin, theirs):
            backward(module, ids, -0.0 if seed == 3 else gradients)
            optimizer.step()
            optimizer.zero_grad()
    expected = {"weight": twin.weight, **theirs.state[twin.weight], "step": torch.tensor(5)}
    torch.testing.assert_close(snapshot(table, ours), expected)


def test_sparse_adamw_decays_only_touched_rows(home):
    table = table_of(4, 3, home)
    expected = table.weight.detach().clone()
    expected[2] *= 1 - 0.1 * 0.5
    backward(table, [2, 2], 0.0)
    tw.optim.SparseAdamW([table], lr=0.1, weight_decay=0.5).step()
    torch.testing.assert_close(table.weight, expected)


@pytest.mark.parametrize("lr_is_tensor", [False, True])
def test_rowwise_adam_catches_up_with_dense_adamw(home, lr_is_tensor):
    """At width 1 it is AdamW with no first moment, once a last step has touched every row."""
    table = table_of(12, 1, home)
    dense = torch.nn.Parameter(table.weight.detach().cpu().clone())
    lr = torch.tensor(0.1, device=home) if lr_is_tensor else 0.1
    ours = tw.optim.RowwiseAdam([table], lr=lr, beta2=0.9, eps=1e-3, weight_decay=0.3)
    theirs = torch.optim.AdamW([dense], lr=0.1, betas=(0.0, 0.9), eps=1e-3, weight_decay=0.3)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.7) for each in (ours, theirs)]
    for ids, gradients in [*(batch(seed, 12, 1, 3) for seed in range(5)), (torch.arange(12), torch.ones(12, 1))]:
        backward(table, ids, gradients)
        dense.grad = torch.zeros(12, 1).index_add_(0, ids, gradients)
        for each in ours, theirs, *schedulers:
            each.step()
        ours.zero_grad()
    torch.testing.assert_close(table.weight.cpu(), dense)
    torch.testing.assert_close(ours.state[table.weight]["exp_avg_sq"].cpu(), theirs.state[dense]["exp_avg_sq"][:, 0])


def test_rowwise_adam_keeps_small_decays_late_in_a_run(home):
    table = table_of(2, 1, home)
    optimizer = tw.optim.RowwiseAdam([table], lr=1e-3, weight_decay=1e-3)
    state = optimizer.state[table.weight]
    # float32 alone would round each step's 1e-6 away.
    state["log_decay"].fill_(-40.0)
    for _ in range(4):
        backward(table, [-1], 0.0)
        optimizer.step()
    assert state["log_decay"].item() + state["log_decay_rest"].item() + 40 == pytest.approx(-4e-6, rel=1e-3)


def test_adagrad_merges_a_row_listed_twice(home):
    table = table_of(3, 4, home)
    optimizer = tw.optim.RowwiseAdagrad([table], lr=0.1)
    expected = table.weight.detach().clone()
    expected[1] -= 0.1
    backward(table, [1, 1], 1.0)
    optimizer.step()
    assert optimizer.state[table.weight]["sum"].tolist() == [0, 4, 0]
    torch.testing.assert_close(table.weight, expected)


@pytest.mark.parametrize("method", ["RowwiseAdam", "RowwiseAdagrad"])
def test_a_row_shares_its_mean_square(home, method):
    table = table_of(2, 2, home)
    expected = table.weight.detach().cpu().clone()
    expected[0] -= 0.1 * torch.tensor([1.0, -7.0]) / 5
    backward(table, [0], [[1.0, -7.0]])
    getattr(tw.optim, method)([table], lr=0.1).step()
    torch.testing.assert_close(table.weight.cpu(), expected)


@each_method
@pytest.mark.parametrize(
    ("dtype", "dim", "tile"),
    [
        (torch.float32, 1, {}),
        (torch.bfloat16, 768, {}),
        (torch.float16, 37, {"block_n": 16, "block_m": 8, "num_warps": 4}),
    ],
)
def test_kernels_match_the_reference(place, method, dtype, dim, tile, monkeypatch):
    def run(device):
        table = table_of(7, dim, device, dtype, padding_idx=3)
        optimizer = optimizer_of(method, [table], seed=2**63 + 5)
        for seed in range(2):
            ids, gradients = batch(seed, 8, dim, count=5 if dim == 768 else 24)
            backward(table, torch.where(ids % 2 == 1, 5, ids - 1), gradients)
            optimizer.step()
            optimizer.zero_grad()
        return snapshot(table, optimizer)

    rule = "adamw" if method == "SparseAdamW" else "rowwise"
    with forced({"triton.segments.chunk": 2} | {f"triton.{rule}.{field}": value for field, value in tile.items()}):
        actual = run(place)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    expected = run("cpu")
    if dtype != torch.float32:
        # Both use one hash, so only a value within float32's error of its threshold can round the other way.
        assert (actual.pop("weight") != expected.pop("weight")).float().mean() < 0.01
    torch.testing.assert_close(actual, expected)


@each_method
def test_skipped_ids_touch_nothing(home, method):
    table = table_of(4, 3, home, padding_idx=2)
    optimizer = optimizer_of(method, [table])
    backward(table, [0, 1, 3], 1.0)
    optimizer.step()
    optimizer.zero_grad()
    before = snapshot(table, optimizer)
    backward(table, [-1, 2], math.nan)
    backward(table, [2, 3, -1], [[math.nan], [1.0], [math.nan]])
    tw.optim.clip_grad_norm_(table.parameters(), 0.5)
    optimizer.step()
    after = snapshot(table, optimizer)
    assert after["step"] == 2 and after["weight"].isfinite().all()
    assert (after["weight"][3] != before["weight"][3]).all()
    assert_same_bits(*({name: x[:3] for name, x in each.items() if x.ndim} for each in (after, before)))


def test_an_entry_is_blank_only_if_all_of_it_is(home):
    table = table_of(3, 200, home)
    values = torch.full((2, 200), -0.0)
    values[1, -1] = 2.0
    table.weight.grad = torch.sparse_coo_tensor([[0, 1]], values, (3, 200), check_invariants=True).to(home)
    optimizer = tw.optim.RowwiseAdam([table])
    optimizer.step()
    assert optimizer.state[table.weight]["last_step"].tolist() == [0, 1, 0]


def test_accumulated_16_bit_gradients_are_summed_in_float32(home):
    table = table_of(2, 2, home, torch.bfloat16)
    optimizer = tw.optim.RowwiseAdagrad([table])
    for gradient in 256.0, 1.0, 1.0, 1.0:
        backward(table, [1, 1, 1], [[gradient], [0.0], [0.0]])
    optimizer.step()
    assert optimizer.state[table.weight]["sum"].tolist() == [0, 259**2]


def test_a_zeroed_gradient_touches_nothing(home):
    table = table_of(4, 3, home)
    optimizer = optimizer_of("SparseAdamW", [table])
    backward(table, [1], 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    before = snapshot(table, optimizer)
    optimizer.step()
    assert_same_bits(snapshot(table, optimizer), before | {"step": torch.tensor(2)})
    backward(table, [2], 1.0)
    assert table.weight.grad.to_dense()[:, 0].tolist() == [0, 0, 1, 0]


@each_method
def test_shards_end_as_the_whole_table_does(home, method):
    whole = table_of(6, 40, home, torch.bfloat16)
    shards = [table_of(rows, 40, home, torch.bfloat16) for rows in (4, 2, 0)]
    ids, gradients = batch(1, 6, 40)
    for shard, first in zip(shards, (0, 4, 6), strict=True):
        shard.first_row, shard.num_rows = first, 6
        shard.weight.data.copy_(whole.weight[first : first + len(shard.weight)])
        backward(shard, torch.where((ids >= first) & (ids < first + len(shard.weight)), ids - first, -1), gradients)
        optimizer = optimizer_of(method, [shard])
        optimizer.step()
        assert optimizer.state[shard.weight]["step"] == 1
    backward(whole, ids, gradients)
    optimizer_of(method, [whole]).step()
    assert_same_bits(torch.cat([shard.weight for shard in shards]), whole.weight)


def test_groups_a_closure_and_a_transposed_weight(home):
    tables = [table_of(3, 2, home) for _ in range(3)]
    tables[1].weight.data = tables[1].weight.data.T.contiguous().T
    start = tables[0].weight.detach().clone()
    optimizer = tw.optim.RowwiseAdagrad([{"params": [tables[0], tables[2]]}, {"params": tables[1], "lr": 0.5}], lr=0.1)

    def closure():
        loss = sum(table(torch.tensor([1], device=home)).sum() for table in tables[:2])
        loss.backward()
        return loss

    torch.testing.assert_close(optimizer.step(closure), 2 * start[1].sum())
    for table, change in zip(tables, (0.1, 0.5, 0.0), strict=True):
        torch.testing.assert_close(start - table.weight, start.new_tensor([[0], [change], [0]]).expand(3, 2))


@pytest.mark.parametrize("when", ["pre", "post"])
@pytest.mark.parametrize("is_global", [False, True])
def test_a_step_hook_runs_once_a_step(when, is_global):
    class Own(tw.optim.RowwiseAdagrad):
        def step(self):
            super().step()

    hooks = importlib.import_module("torch.optim.optimizer")

    class Wrapped(tw.optim.RowwiseAdagrad):
        step = torch.no_grad()(tw.optim.RowwiseAdagrad.step)

    for kind in tw.optim.RowwiseAdagrad, Own, Wrapped:
        optimizer, calls = kind([table_of(2, 2, "cpu")]), []
        owner, name = (hooks, "optimizer_step") if is_global else (optimizer, "step")
        with getattr(owner, f"register_{name}_{when}_hook")(lambda *args, calls=calls: calls.append(args[0])):
            optimizer.step()
        optimizer.step()
        assert calls == [optimizer]


@pytest.mark.skipif(not private.ENABLED, reason="torch then wraps every step")
def test_the_hook_for_sparse_adam_does_not_make_a_step_run_hooks(monkeypatch):
    optimizer = tw.optim.RowwiseAdagrad([table_of(2, 2, "cpu")])
    # Without any that sharded tables have left.
    hooks = importlib.import_module("torch.optim.optimizer")._global_optimizer_pre_hooks
    for key in [key for key, hook in hooks.items() if hook.__name__ != "drop_blanks"]:
        monkeypatch.delitem(hooks, key)
    monkeypatch.setattr(torch.autograd.profiler, "record_function", pytest.fail)
    assert hooks
    optimizer.step()


def test_the_profiler_sees_a_step():
    optimizer = tw.optim.RowwiseAdagrad([table_of(2, 2, "cpu")])
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#RowwiseAdagrad.step" in [each.name for each in profile.function_events]


def test_a_step_invalidates_a_graph_that_saved_the_weight(home):
    table = table_of(3, 2, home)
    stale = table.weight.square().sum()
    train(table, optimizer_of("RowwiseAdam", [table]), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@each_method
def test_no_op_of_a_step_makes_anything_as_large_as_the_table(home, method):
    table = table_of(5000, 2, home, torch.bfloat16)
    optimizer = optimizer_of(method, [table])
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if not (op.is_view or op._schema.is_mutable) and isinstance(result, torch.Tensor) and not result.is_sparse:
                sizes.append(result.numel())
            return result

    with Watch():
        backward(table, *batch(0, 5000, 2))
        tw.optim.clip_grad_norm_(table.weight, 1.0)
        optimizer.step()
    assert 0 < max(sizes) < 100


@pytest.mark.parametrize("row", [-1, 3])
def test_a_gradient_with_a_bad_row_corrupts_nothing(home, row):
    table = table_of(3, 2, home)
    before = table.weight.detach().clone()
    ids, values = torch.tensor([[row]], device=home), torch.ones(1, 2, device=home)
    table.weight.grad = torch.sparse_coo_tensor(ids, values, (3, 2), check_invariants=False)
    with pytest.raises(IndexError, match="names a row that its table does not have"):
        optimizer_of("SparseAdamW", [table]).step()
        tw.synchronize()
    assert_same_bits(table.weight.detach(), before)


def test_a_dense_gradient_is_refused_before_any_table_changes(home):
    tables = [table_of(3, 2, home) for _ in range(2)]
    optimizer = optimizer_of("SparseAdamW", tables)
    backward(tables[0], [1], 1.0)
    tables[1].weight.sum().backward()
    with pytest.raises(TypeError, match="the gradient of table 1 is not a sparse tensor"):
        optimizer.step()
    assert_same_bits(tables[0].weight, tables[1].weight)


def test_a_resized_table_is_refused(home):
    table = table_of(3, 2, home)
    optimizer = optimizer_of("RowwiseAdagrad", [table])
    table.weight.data = torch.zeros(9, 2, device=home)
    backward(table, [8], 1.0)
    with pytest.raises(ValueError, match=re.escape("a table has shape (9, 2), but its sum has (3,)")):
        optimizer.step()


@pytest.mark.parametrize(
    ("mistake", "error", "cause"),
    [
        (lambda t: tw.optim.SparseAdamW([]), ValueError, "tables is empty"),
        (lambda t: tw.optim.SparseAdamW(t.parameters()), TypeError, "modules such as tw.nn.SparseEmbedding"),
        (lambda t: tw.optim.SparseAdamW([t, t]), ValueError, "listed twice"),
        (lambda t: tw.optim.SparseAdamW([t], lr=-1.0), ValueError, "lr must be finite and at least 0"),
        (lambda t: tw.optim.SparseAdamW([t], lr=torch.ones(2)), ValueError, "a tensor lr must hold one float"),
        (lambda t: tw.optim.SparseAdamW([t], betas=0.9), ValueError, "betas must be two numbers"),
        (lambda t: tw.optim.RowwiseAdam([t], beta2=1.0), ValueError, "beta2 must be less than 1"),
        (lambda t: tw.optim.RowwiseAdagrad([t], seed=2**64), ValueError, "seed must fit in 64 bits"),
        (lambda t: tw.optim.clip_grad_norm_([t], 1.0), TypeError, "parameters must be tensors"),
        (lambda t: tw.optim.clip_grad_norm_(t.weight, -1.0), ValueError, "max_norm must be finite and at least 0"),
    ],
)
def test_mistake(mistake, error, cause):
    with pytest.raises(error, match=cause):
        mistake(tw.nn.SparseEmbedding(3, 2))
