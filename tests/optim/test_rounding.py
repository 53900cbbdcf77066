"""Stochastic rounding of 16-bit tables."""

import math

import pytest
import torch
from table_steps import assert_same_bits, backward, table_of

import tilewright as tw

WIDTH = 4096


def moved_down(home, dtype, start, change, seed=0, first_row=0, tables=1, steps_before=0):
    """Two rows of `start`, after one step of exactly `-change`, for each table."""
    modules = [table_of(2, WIDTH, home, dtype) for _ in range(tables)]
    for table in modules:
        table.weight.data.fill_(start)
        table.first_row = first_row
        backward(table, [0, 1], 1.0)
    optimizer = tw.optim.RowwiseAdagrad(modules, lr=change, eps=0.0, seed=seed)
    optimizer.state[modules[0].weight]["step"].fill_(steps_before)
    optimizer.step()
    return torch.stack([table.weight.detach().cpu().double() for table in modules])


@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [
        (torch.bfloat16, 1.5, 2**-7),
        (torch.bfloat16, -1.5, 2**-7),
        (torch.float16, 1.5, 2**-10),
        (torch.float16, -40 * 2**-24, 2**-24),
        (torch.float16, 2**-14, 2**-24),
        (torch.float16, 0.0, 2**-24),
    ],
)
def test_a_step_far_below_the_spacing_is_kept_on_average(home, dtype, start, spacing):
    moves = (start - moved_down(home, dtype, start, 0.1 * spacing)) / spacing
    assert moves.unique().tolist() == [0, 1]
    assert moves.mean().item() == pytest.approx(0.1, abs=4 * math.sqrt(0.1 * 0.9 / moves.numel()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_value_that_does_not_move_keeps_its_bits(home, dtype):
    table = table_of(16, WIDTH, home, dtype)
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).reshape(16, WIDTH)
    # A GPU may flush float32's subnormals.
    values = torch.where(values.float().abs() < 2**-126, 0.0, values)
    table.weight.data.copy_(values)
    backward(table, torch.arange(16), 0.0)
    tw.optim.RowwiseAdagrad([table]).step()
    assert_same_bits(table.weight.detach().cpu(), values)


def test_the_noise_differs_by_seed_step_table_and_row(home):
    def draw(**options):
        return moved_down(home, torch.bfloat16, 1.5, 2**-8, **options)

    both = draw(tables=2)
    assert_same_bits(draw(first_row=1)[0, 0], both[0, 1])
    others = draw(seed=1), draw(seed=2**32), draw(steps_before=1), draw(first_row=2**32)
    rows = torch.stack([both[0, 0], both[0, 1], both[1, 0], both[0, 0].roll(1), *(each[0, 0] for each in others)])
    assert (rows.corrcoef() - torch.eye(len(rows))).abs().max() < 4.5 / math.sqrt(WIDTH)
