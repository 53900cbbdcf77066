"""What only a GPU can show: capture, streams, races at full size, and 64-bit offsets."""

from contextlib import nullcontext

import pytest
import torch
from table_steps import assert_same_bits, backward, batch, each_method, optimizer_of, snapshot, table_of

import tilewright as tw

pytestmark = pytest.mark.gpu


@each_method
def test_a_captured_step_equals_eager_ones(method):
    """Capture fails on any wait for the device. The table is so small that torch's own accumulation would wait."""
    runs = []
    for is_captured in False, True:
        table = table_of(5, 4, "cuda", torch.bfloat16, padding_idx=1)
        optimizer = optimizer_of(method, [table], lr=torch.tensor(0.1, device="cuda"))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        ids, gradients = (x.cuda() for x in batch(0, 5, 4, count=64))

        def step(table=table, optimizer=optimizer, ids=ids, gradients=gradients):
            for half in slice(32), slice(32, 64):
                backward(table, ids[half], gradients[half])
            tw.optim.clip_grad_norm_(table.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        torch.cuda.synchronize()
        if is_captured:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                step()
        for seed in range(1, 4):
            for static, fresh in zip((ids, gradients), batch(seed, 5, 4, count=64), strict=True):
                static.copy_(fresh)
            scheduler.step()
            graph.replay() if is_captured else step()
        runs.append(snapshot(table, optimizer))
    assert runs[1]["step"] == 4
    assert_same_bits(runs[1], runs[0])


def test_a_captured_step_keeps_its_number_as_the_rate_whatever_eager_ones_take():
    table, ids = table_of(1, 4, "cuda"), torch.zeros(1, dtype=torch.int64, device="cuda")
    optimizer, graph = tw.optim.SparseAdamW([table], betas=(0.0, 0.0), eps=0.0), torch.cuda.CUDAGraph()
    table.weight.data.zero_()
    table(ids).sum().backward()
    for lr, is_captured in (1, False), (10, True), (10, False), (100, False), (100, False):
        optimizer.param_groups[0]["lr"] = lr
        with torch.cuda.graph(graph) if is_captured else nullcontext():
            optimizer.step()
    graph.replay()
    optimizer.step()
    torch.testing.assert_close(table.weight, torch.full_like(table.weight, -321))


def test_lookups_on_two_streams_give_one_gradient():
    table, ids, side = table_of(2, 4, "cuda"), torch.arange(2, device="cuda"), torch.cuda.Stream()
    for scale in 1.0, 2.0, 3.0:
        table.zero_grad()
        side.wait_stream(torch.cuda.current_stream())
        first = table(ids[:1]).sum()
        with torch.cuda.stream(side):
            late = table(ids[1:])
            late.register_hook(lambda _: torch.cuda._sleep(50_000_000))
            second = (scale * late).sum()
        torch.cuda.current_stream().wait_stream(side)
        (first + second).backward()
        assert table.weight.grad.to_dense()[:, 0].tolist() == [1, scale]


@each_method
@pytest.mark.parametrize("dim", [3, 768, 5000])
def test_hot_rows_match_the_reference_and_repeat(method, dim):
    def run(device):
        table = table_of(2000, dim, device)
        optimizer = optimizer_of(method, [table])
        for seed in range(2):
            ids, gradients = batch(seed, 2000, dim, count=4096)
            # Whole numbers sum exactly in any order.
            backward(table, 2000 // (ids + 1) - 2, (4 * gradients).round())
            optimizer.step()
            optimizer.zero_grad()
        return snapshot(table, optimizer)

    actual = run("cuda")
    assert_same_bits(run("cuda"), actual)
    torch.testing.assert_close(actual, run("cpu"), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("method", "bits"), [("RowwiseAdam", 32), ("RowwiseAdagrad", 32), ("SparseAdamW", 31)])
def test_the_last_row_of_a_huge_table(method, bits):
    """SparseAdamW's state for 2^32 elements would take 34 GB by itself."""
    rows = 2**bits // 1024 + 2
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    table = tw.nn.SparseEmbedding(rows, 1024, dtype=torch.bfloat16, device="cuda")
    assert table.weight[-1].float().std().item() == pytest.approx(1, abs=0.2)
    table.weight.data.fill_(1.0)
    optimizer = getattr(tw.optim, method)([table], lr=0.25)
    last = torch.tensor([rows - 1] * 2, dtype=torch.int32, device="cuda")
    backward(table, last, 1.0)
    optimizer.step()
    held = table.weight.nbytes + sum(x.nbytes for x in optimizer.state[table.weight].values())
    assert torch.cuda.max_memory_allocated() - before < held + (8 << 20)
    torch.testing.assert_close(table(last).float(), torch.full((2, 1024), 0.75, device="cuda"), rtol=0, atol=2**-8)
    assert [x.item() for x in table.weight.detach()[:-1].aminmax()] == [1, 1]
