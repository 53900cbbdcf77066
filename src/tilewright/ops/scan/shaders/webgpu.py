"""Launches the gated delta rule's shader, and tiles the recurrence for the mixers too."""

from pathlib import Path
from typing import Any, NamedTuple

from tilewright.ops._common.sequences import BAD_OFFSETS, counts
from tilewright.ops._common.shaders.limits import launch_within_limits
from tilewright.ops.scan.contract import NORMALIZE_EPS
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.launch import Operand
from tilewright.spec import ceil_div

_SHADER = Path(__file__).with_name("delta_rule.wgsl")
_MAX_THREADS = 256
_MAX_ROWS = 64
# Of q, and as many of k: half of the workgroup memory that every adapter has.
_STAGED_FLOATS = 1024
# A cell of the state takes 7 for each token. Between barriers they are counted as four times dearer than a GEMM's.
_CELL_FLOPS = 28


class Config(NamedTuple):
    rows: int  # of the state, in a thread; a multiple of 8
    columns: int  # in a workgroup; a multiple of 8


@launch_rule("webgpu.scan")
def config(key_dim: int, value_dim: int, wants_whole_heads: bool) -> Config:
    """Narrow blocks of columns fill the GPU. A whole head lets a step normalise its own output, if it fits."""
    keys, values = 8 * ceil_div(key_dim, 8), 8 * ceil_div(value_dim, 8)
    if wants_whole_heads and values <= _MAX_THREADS:
        rows = max(8 * ceil_div(keys, 8 * (_MAX_THREADS // values)), min(keys, 16))
        if rows <= _MAX_ROWS:
            return Config(rows, values)
    return Config(min(keys, 32), min(values, 32))


class Recurrence(NamedTuple):
    groups_per_sequence: int
    has_whole_heads: bool
    constants: dict[str, object]
    token_flops: int  # in a workgroup

    def work(self, count: int, tokens: int, is_packed: bool) -> dict[str, Any]:
        """For `launch_within_limits`. Any sequence of a packed batch may have all the tokens."""
        longest = tokens if is_packed else tokens // max(count, 1)
        flops = 0 if self.constants["IS_STEP"] else tokens * self.groups_per_sequence * self.token_flops
        return {"group_flops": longest * self.token_flops, "flops": flops}


def recurrence(
    heads: int, value_heads: int, key_dim: int, value_dim: int, *, is_step: bool, wants_whole_heads: bool = False
) -> Recurrence:
    """How `recurrence.wgsl` is launched. A caller adds CORRECTS, NORMALIZES and TILED_HEADS."""
    rows, columns = config(key_dim, value_dim, wants_whole_heads)
    parts = ceil_div(key_dim, rows)
    # A thread stages eight channels of q, k and v.
    tokens = 1 if is_step else min(8, 8 * columns // rows, _STAGED_FLOATS // (parts * rows))
    constants: dict[str, object] = {
        "THREADS": parts * columns,
        "ROWS": rows,
        "PARTS": parts,
        "COLUMNS": columns,
        "TOKENS": tokens,
        "IS_STEP": is_step,
        "HEADS": heads,
        "VALUE_HEADS": value_heads,
        "KEY_DIM": key_dim,
        "VALUE_DIM": value_dim,
        "NORMALIZE_EPS": NORMALIZE_EPS,
    }
    return Recurrence(
        value_heads * ceil_div(value_dim, columns),
        columns >= value_dim,
        constants,
        _CELL_FLOPS * parts * rows * columns,
    )


def delta_rule(
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    beta: Array,
    initial_state: Array | None,
    offsets: Array | None,
    scale: float,
    normalize_qk: bool,
    return_state: bool,
) -> list[Array]:
    (heads, key_dim), (value_heads, value_dim), (count, tokens) = k.shape[-2:], v.shape[-2:], counts(v, offsets)
    out = new_output(v, v.shape)
    last = new_output(v, (count, value_heads, key_dim, value_dim), "float32") if return_state else None
    if value_dim:
        plan = recurrence(heads, value_heads, key_dim, value_dim, is_step=offsets is None and tokens == count)
        launch_within_limits(
            _SHADER,
            (count + (offsets is not None)) * plan.groups_per_sequence,
            reads={"q": Operand(q, 8, key_dim), "k": Operand(k, 8, key_dim), "v": Operand(v, 8, value_dim)}
            | {"log_decay": log_decay, "beta": beta, "initial": initial_state, "offsets": offsets, "slots": None},
            writes={"out": Operand(out, 4, value_dim), "last": last},
            constants=plan.constants | {"CORRECTS": True, "NORMALIZES": normalize_qk, "TILED_HEADS": False},
            params={"count": count, "tokens": tokens, "scale": scale},
            fault=None if offsets is None else BAD_OFFSETS,
            **plan.work(count, tokens, offsets is not None),
        )
    return [out] if last is None else [out, last]
