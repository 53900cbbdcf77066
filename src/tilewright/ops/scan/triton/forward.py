"""The forward pass of the gated delta rule and of Mamba-2's scan, for the public op and for a model's prefill."""

import torch

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.scan.triton.carry import carry
from tilewright.ops.scan.triton.config import Operands, describe
from tilewright.ops.scan.triton.prepare import prepare
from tilewright.ops.scan.triton.schedule import make_schedule
from tilewright.ops.scan.triton.step import step
from tilewright.runtime.outputs import new_output

# `step` takes shorter sequences.
_SHORTEST = 2


def scan_forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    log_decay: torch.Tensor,
    beta: torch.Tensor,
    *,
    scale: float,
    initial: torch.Tensor | None,
    final: torch.Tensor | None,
    slots: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
    normalize_qk: bool = False,
    corrects: bool = True,
    tiled_heads: bool = False,
) -> torch.Tensor:
    """`gated_delta_rule`'s output, contiguous and in v's dtype, with no autograd and no checks of shapes.

    q, k and v may be column slices of one wider array, and `log_decay` and `beta` may have any float dtype. Unless it
    `corrects`, a token adds `outer(k, beta * v)` to the state, as in Mamba-2. With `tiled_heads`, value head h reads
    head `h % heads`.

    Sequence i starts from `initial[i]`, or from zeros, and leaves its state in `final[i]`, which must be contiguous.
    With `slots`, (2, sequences), both are pools, perhaps the same one: it starts from `initial[slots[0, i]]`, or for -1
    from zeros, and writes `final[slots[1, i]]`, even if it is empty. One that writes to -1 is padding, and gives 0, as
    do tokens of no sequence. A bad slot or offset faults, gives NaN, and writes no state to the pool.
    """
    out = new_output(v, v.shape)
    operands, problem, tiles = describe(Operands(q, k, v, log_decay, beta), normalize_qk, corrects, tiled_heads)
    pool = min((x.shape[0] for x in (initial, final) if x is not None), default=0)
    schedule = make_schedule(log_decay, offsets, tiles.chunk, shortest=_SHORTEST, slots=slots, pool=pool)
    initial = None if initial is None else initial.contiguous()
    if offsets is not None or schedule.length >= _SHORTEST:
        prepared = prepare(operands, problem, tiles, schedule, scale, out)
        carry(operands, problem, tiles, schedule, prepared, out, initial, final)
    if offsets is not None or schedule.length < _SHORTEST:
        step(operands, problem, schedule, scale, out, initial, final)
    return out


def forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    log_decay: torch.Tensor,
    beta: torch.Tensor,
    initial_state: torch.Tensor | None,
    offsets: torch.Tensor | None,
    scale: float,
    normalize_qk: bool,
    return_state: bool,
    corrects: bool,
) -> list[torch.Tensor]:
    """Returns the output, and then the final state if `return_state`."""
    refuse_float64("gated_delta_rule", q, k, v, log_decay, beta, initial_state)
    final = new_output(v, state_shape(k, v, offsets), torch.float32) if return_state else None
    out = scan_forward(
        q, k, v, log_decay, beta, scale=scale, initial=initial_state, final=final, offsets=offsets,
        normalize_qk=normalize_qk, corrects=corrects,
    )  # fmt: skip
    return [out] if final is None else [out, final]


def state_shape(k: torch.Tensor, v: torch.Tensor, offsets: torch.Tensor | None) -> tuple[int, ...]:
    return v.shape[0] if offsets is None else offsets.shape[0] - 1, v.shape[-2], k.shape[-1], v.shape[-1]
