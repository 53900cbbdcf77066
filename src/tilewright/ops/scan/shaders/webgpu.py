"""Launches the gated delta rule's shader, and plans the scan for the mixers too."""

from pathlib import Path
from typing import Any, NamedTuple

from tilewright.ops._common.sequences import BAD_OFFSETS, counts
from tilewright.ops._common.shaders.limits import launch_within_limits
from tilewright.ops.scan.contract import NORMALIZE_EPS
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.device import Traits
from tilewright.runtime.webgpu.launch import Operand, Operands
from tilewright.spec import ceil_div, dtype_of

_SHADER = Path(__file__).with_name("delta_rule.wgsl")
_MAX_THREADS = 256
_MAX_ROWS = 64
# Of q, and as many of k: half of the workgroup memory that every adapter has.
_STAGED_FLOATS = 1024
# A cell of the state takes 7 for each token. Between barriers they are counted as four times dearer than a GEMM's.
_CELL_FLOPS = 28
# Tokens in a chunk, and columns of the state in a workgroup that carries it.
_CHUNK = 32
# A second launch must pay for itself, and a chunk costs as much for one token as for all.
_LEAST_TOKENS, _LEAST_MEAN_LENGTH = 96, 16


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


class Form(NamedTuple):
    is_chunked: bool


@launch_rule("webgpu.scan_form")
def form(key_dim: int, has_long_sequences: bool, traits: Traits) -> Form:
    """Chunks suit the state of a real model. Their workgroup memory is 29 KiB at most."""
    return Form(has_long_sequences and 64 <= key_dim <= 128 and traits.shared_bytes >= 32 * 1024)


class Scan(NamedTuple):
    """How a shader that includes `recurrence.wgsl` or `chunks.wgsl` is launched."""

    sequences: int
    tokens: int
    is_packed: bool
    groups_per_sequence: int
    has_whole_heads: bool
    constants: dict[str, Any]
    token_flops: int  # in a workgroup
    scratch: Array | None = None

    def launch(self, shader: Path, count: int, reads: Operands, writes: Operands, **arguments: Any) -> None:
        """The `constants` add CORRECTS, NORMALIZES and TILED_HEADS."""
        constants, scratch = arguments.pop("constants") | self.constants, Operand(self.scratch, 4, 4, raw=True)
        if self.scratch is not None:
            chunks = self.sequences * ceil_div(self.tokens // self.sequences, _CHUNK)
            launch_within_limits(
                shader,
                (self.tokens // _CHUNK + self.sequences if self.is_packed else chunks) * constants["VALUE_HEADS"],
                reads=reads,
                writes={**writes, "scratch": scratch},
                constants=constants | {"PREPARES": True},
                group_flops=_CHUNK * self.token_flops,
                **arguments,
            )
        # Any sequence of a packed batch may have all the tokens.
        longest = self.tokens if self.is_packed else self.tokens // max(self.sequences, 1)
        launch_within_limits(
            shader,
            count * self.groups_per_sequence,
            reads={**reads, "scratch": scratch},
            writes=writes,
            constants=constants | {"PREPARES": False},
            group_flops=longest * self.token_flops,
            flops=0 if constants["IS_STEP"] else self.tokens * self.groups_per_sequence * self.token_flops,
            **arguments,
        )


def plan_scan(
    x: Array,
    offsets: Array | None,
    heads: int,
    value_heads: int,
    key_dim: int,
    value_dim: int,
    *,
    fuses_steps: bool = False,
) -> Scan:
    """`x` has the tokens, and if it is float32, so are the products. With `fuses_steps`, a step has whole heads."""
    (count, tokens), traits = counts(x, offsets), x.owner.traits()
    is_step, sequences = offsets is None and tokens == count, (count, tokens, offsets is not None)
    constants: dict[str, Any] = {
        "IS_STEP": is_step,
        "HEADS": heads,
        "VALUE_HEADS": value_heads,
        "KEY_DIM": key_dim,
        "VALUE_DIM": value_dim,
        "NORMALIZE_EPS": NORMALIZE_EPS,
    }
    is_chunked = form(key_dim, tokens >= max(_LEAST_TOKENS, _LEAST_MEAN_LENGTH * count), traits).is_chunked
    if is_chunked and traits.matrix and dtype_of(x) != "float32" and count and not is_step:
        constants |= {"THREADS": 4 * traits.matrix.lanes, "MATRIX": traits.matrix, "UNROLLED": traits.is_gpu}
        scratch = new_output(x, (tokens, 16 * ceil_div(key_dim, 16) * heads + 40 * value_heads), "int32")
        groups = value_heads * ceil_div(value_dim, _CHUNK)
        return Scan(*sequences, groups, False, constants, _CELL_FLOPS * key_dim * _CHUNK, scratch)
    rows, columns = config(key_dim, value_dim, fuses_steps and is_step)
    parts = ceil_div(key_dim, rows)
    # A thread stages eight channels of q, k and v.
    staged = 1 if is_step else min(8, 8 * columns // rows, _STAGED_FLOATS // (parts * rows))
    constants |= {"THREADS": parts * columns, "ROWS": rows, "PARTS": parts, "COLUMNS": columns, "TOKENS": staged}
    groups = value_heads * ceil_div(value_dim, columns)
    return Scan(*sequences, groups, columns >= value_dim, constants, _CELL_FLOPS * parts * rows * columns)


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
        plan_scan(v, offsets, heads, value_heads, key_dim, value_dim).launch(
            _SHADER,
            count + (offsets is not None),
            reads={"q": Operand(q, 8, key_dim), "k": Operand(k, 8, key_dim), "v": Operand(v, 8, value_dim)}
            | {"log_decay": log_decay, "beta": beta, "initial": initial_state, "offsets": offsets, "slots": None},
            writes={"out": Operand(out, 4, value_dim), "last": last},
            constants={"CORRECTS": True, "NORMALIZES": normalize_qk, "TILED_HEADS": False},
            params={"count": count, "tokens": tokens, "scale": scale},
            fault=None if offsets is None else BAD_OFFSETS,
        )
    return [out] if last is None else [out, last]
