"""Binds the tables' Triton kernels to torch. None has a derivative."""

from collections.abc import Sequence

import torch

from tilewright.ops.sparse_optimizer.contract import STATE_NAMES, State, Update
from tilewright.ops.sparse_optimizer.lookup import fake_entries
from tilewright.ops.sparse_optimizer.triton import gradient
from tilewright.ops.sparse_optimizer.triton.bags import bags as _run_bags
from tilewright.ops.sparse_optimizer.triton.update import update_rows
from tilewright.runtime.triton.binding import bind


def update(dst: torch.Tensor, state: State, ids: torch.Tensor, values: torch.Tensor, settings: Update) -> None:
    method, lr, *numbers, noise_key, first_row = settings
    if not isinstance(lr, torch.Tensor):
        # As a number, a rate that follows a schedule would make every call a new one, with no fast path.
        lr = dst.new_full((), lr, dtype=torch.float32)
    _update(dst, [state[name] for name in STATE_NAMES[method]], ids, values, method, lr, numbers, noise_key, first_row)


def _run_update(
    dst: torch.Tensor,
    state: Sequence[torch.Tensor],
    ids: torch.Tensor,
    values: torch.Tensor,
    method: str,
    lr: torch.Tensor,
    numbers: Sequence[float],
    noise_key: int,
    first_row: int,
) -> None:
    settings = Update._make((method, lr, *numbers, noise_key, first_row))
    update_rows(dst, dict(zip(STATE_NAMES[settings.method], state, strict=True)), ids, values, settings)


bags = bind(
    "table_bags", _run_bags, fake=lambda table, _, bounds, __: table.new_empty((len(bounds) - 1, table.shape[1]))
)
entries = bind("table_entries", gradient.entries, fake=fake_entries)
squared_norm = bind("table_norm", gradient.squared_norm, fake=lambda ids, *_: ids.new_empty((), dtype=torch.float32))
_update = bind("table_update", _run_update, mutates=("dst", "state"))
