"""Saving and resuming."""

import copy
import io
import re
from pathlib import Path

import pytest
import torch
from table_steps import assert_same_bits, backward, each_method, optimizer_of, snapshot, table_of, train

import tilewright as tw

SAMPLES = Path(__file__).parent / "samples"


def through_a_file(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


@each_method
def test_resume_is_exact(home, method):
    def start(**options):
        table = table_of(5, 24, home, torch.bfloat16)
        optimizer = optimizer_of(method, [table], **options)
        return table, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)

    first, second = start(seed=7), start(lr=1.0)
    train(*first[:2], [0, 1], first[2])
    for part, saved in zip(second, through_a_file([part.state_dict() for part in first]), strict=True):
        part.load_state_dict(saved)
    for run in first, second:
        train(*run[:2], [2, 3], run[2])
    assert_same_bits(snapshot(*second[:2]), snapshot(*first[:2]))
    assert {x.dtype for x in second[1].state[second[0].weight].values() if x.is_floating_point()} == {torch.float32}


@each_method
def test_a_sample_of_format_1_opens_and_takes_the_same_next_step(home, method):
    """The samples stand for users' checkpoints, so they are never written again."""
    sample = torch.load(SAMPLES / f"{method}-1.pt", weights_only=True)
    table = tw.nn.SparseEmbedding(4, 8, dtype=torch.bfloat16, device=home)
    optimizer = getattr(tw.optim, method)([table])
    table.load_state_dict(sample["table"])
    optimizer.load_state_dict(sample["optimizer"])
    backward(table, sample["ids"], sample["gradients"])
    optimizer.step()
    assert_same_bits(table.weight.detach().cpu(), sample["next_weight"])


def test_loading_fills_the_tensors_in_use(home):
    source, target = table_of(5, 3, home), table_of(5, 3, home)
    trained, lr = optimizer_of("RowwiseAdam", [source], lr=0.25), torch.tensor(1.0, device=home)
    train(source, trained, [0])
    optimizer = optimizer_of("RowwiseAdam", [target], lr=lr)
    in_use = dict(optimizer.state[target.weight])
    optimizer.load_state_dict(trained.state_dict())
    assert optimizer.param_groups[0]["lr"] is lr and lr == 0.25
    assert_same_bits(in_use, trained.state[source.weight])
    train(target, optimizer, [1])
    assert (in_use["step"], trained.state[source.weight]["step"]) == (2, 1)


def test_groups_that_share_a_tensor_cannot_load_different_rates():
    groups = [{"params": [table_of(5, 3, "cpu")]} for _ in range(2)]
    saved, lr = tw.optim.RowwiseAdam(groups, lr=0.25).state_dict(), torch.tensor(1.0)
    optimizer = tw.optim.RowwiseAdam(groups, lr=lr)
    optimizer.load_state_dict(saved)
    saved["param_groups"][1]["lr"] = 0.5
    with pytest.raises(ValueError, match="share one tensor"):
        optimizer.load_state_dict(saved)
    assert lr == 0.25


def test_a_deep_copy_trains_on(home):
    table = table_of(5, 3, home, torch.bfloat16)
    pair = table, optimizer_of("RowwiseAdam", [table])
    twin = copy.deepcopy(pair)
    for each in pair, twin:
        train(*each, [0])
    assert_same_bits(snapshot(*twin), snapshot(*pair))


def state_of(method="RowwiseAdam", shape=(5, 3), tables=1, edit=lambda saved: None):
    optimizer = optimizer_of(method, [table_of(*shape, "cpu") for _ in range(tables)], lr=0.5)
    for state in optimizer.state.values():
        state["step"].fill_(3)
    saved = through_a_file(optimizer.state_dict())
    edit(saved)
    return saved


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (lambda: state_of("SparseAdamW"), "the state was saved by SparseAdamW"),
        (lambda: state_of(shape=(5, 4)), "table 0 has shape (5, 3), but was saved with shape (5, 4)"),
        (lambda: state_of(shape=(6, 3)), "table 0 has shape (5, 3), but was saved with shape (6, 3)"),
        (lambda: state_of(tables=2), "the state's groups have [2] tables, but this optimizer's have [1]"),
        (lambda: state_of(edit=lambda s: s["param_groups"][0].update(format_version=2)), "format version 2"),
        (lambda: state_of(edit=lambda s: s["param_groups"][0].pop("seed")), "lacks the setting seed"),
        (lambda: state_of(edit=lambda s: s["param_groups"][0].update(beta2=2.0)), "beta2 must be less than 1"),
        (lambda: state_of(edit=lambda s: s["state"][0].pop("log_decay")), "table 0 lacks log_decay"),
        (lambda: state_of(edit=lambda s: s["state"][0].update(last_step=torch.ones(1))), "last_step of table 0 must"),
        (lambda: torch.optim.SGD([torch.ones(1)]).state_dict(), "this is not the state of a RowwiseAdam"),
        (dict, "this is not the state of a RowwiseAdam"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_whole(saved, cause):
    table = table_of(5, 3, "cpu")
    optimizer = optimizer_of("RowwiseAdam", [table])
    with pytest.raises(ValueError, match=re.escape(cause)):
        optimizer.load_state_dict(saved())
    assert optimizer.state[table.weight]["step"] == 0 and optimizer.param_groups[0]["lr"] == 0.05
