"""What `encode` and `encode_backward` accept."""

from tilewright.ops._common.operands import (
    require_axes,
    require_count,
    require_dtype,
    require_floats,
    require_number,
    require_shape,
    result_dtype,
)
from tilewright.ops._common.overlap import require_separate
from tilewright.ops.encoding.levels import FINEST, PRIMES, table_size
from tilewright.ops.encoding.parts import Encoding, Grid, Harmonics, Identity, Padding, Part, Waves, width_of
from tilewright.ops.encoding.tracing import traceable_cache
from tilewright.spec import Tensor

MAX_LEVELS = 128
MAX_DEGREE = 8
MAX_FREQUENCIES = 32
MAX_BINS = 1024
MAX_WIDTH = 1 << 16
_LARGEST_FLOAT32 = 3.4e38


def check_encoding(encoding: Encoding, in_dims: int) -> None:
    """Every field of every part is in range, for points of `in_dims` columns, and the table is within its limit."""
    if not isinstance(encoding, tuple) or not encoding:
        raise TypeError(f"an encoding must be a tuple of one or more parts, got {encoding!r}")
    for part in encoding:
        _check_part(part, in_dims)
    if width_of(encoding) > MAX_WIDTH:
        raise ValueError(f"this encoding has {width_of(encoding):,} features, and the limit is {MAX_WIDTH:,}")
    table_size(encoding)


def check_forward(x: Tensor, table: Tensor | None, encoding: Encoding, out_dtype: object) -> str:
    """Returns the name of the result's dtype."""
    _check_inputs("encode", x, table, encoding)
    return result_dtype("encode", out_dtype, x if table is None else table)


def check_backward(x: Tensor, table: Tensor | None, grad_out: Tensor, encoding: Encoding, dst: Tensor | None) -> None:
    op = "encode_backward"
    _check_inputs(op, x, table, encoding)
    require_floats(op, grad_out=grad_out)
    require_shape(op, (*x.shape[:-1], width_of(encoding)), grad_out=grad_out)
    if dst is not None:
        require_shape(op, (table_size(encoding),), dst=dst)
        require_dtype(op, "float32", dst=dst)


def require_own_memory(dst: Tensor, x: Tensor, table: Tensor | None, grad_out: Tensor) -> None:
    """For launchers, which torch.compile does not trace."""
    require_separate("encode_backward", {"dst": dst}, {"x": x, "table": table, "grad_out": grad_out})


_check_once = traceable_cache(check_encoding)


def _check_inputs(op: str, x: Tensor, table: Tensor | None, encoding: Encoding) -> None:
    require_floats(op, x=x, table=table)
    require_axes(op, "..., in", x=x)
    (_check_once if isinstance(encoding, tuple) else check_encoding)(encoding, x.shape[-1])
    size = table_size(encoding)
    if table is None and size:
        raise ValueError(f"{op}: this encoding has a grid, and needs a table of shape ({size},)")
    require_shape(op, (size,), table=table)


def _check_part(part: Part, in_dims: int) -> None:
    if isinstance(part, Padding):
        _require_between("padding", "width", part.width, 0, MAX_WIDTH)
        require_number("padding", "value", part.value, least=-_LARGEST_FLOAT32, most=_LARGEST_FLOAT32)
        return
    if isinstance(part, Grid):
        name = "grid"
        _check_grid(part)
    elif isinstance(part, Waves):
        name = part.shape
        _require_choice("waves", "shape", name, ("frequency", "triangle", "one_blob"))
        _require_between(name, "count", part.count, 1, MAX_BINS if name == "one_blob" else MAX_FREQUENCIES)
        if name == "one_blob" and part.count & (part.count - 1):
            raise ValueError(f"one_blob: the count of bins must be a power of two, got {part.count}")
    elif isinstance(part, Harmonics):
        name = "spherical harmonics"
        _require_between(name, "degree", part.degree, 1, MAX_DEGREE)
    elif isinstance(part, Identity):
        name = "identity"
        require_number(name, "scale", part.scale, least=-_LARGEST_FLOAT32, most=_LARGEST_FLOAT32)
        require_number(name, "offset", part.offset, least=-_LARGEST_FLOAT32, most=_LARGEST_FLOAT32)
    else:
        raise TypeError(f"a part must be a Grid, Waves, Harmonics, Identity or Padding, got {type(part).__name__}")
    require_count(name, "dims", part.dims, least=1)
    require_count(name, "first", part.first, least=0)
    if part.first + part.dims > in_dims:
        last = part.first + part.dims - 1
        raise ValueError(f"{name}: it reads columns {part.first} to {last}, but a point has {in_dims} columns")


def _check_grid(grid: Grid) -> None:
    _require_between("grid", "dims", grid.dims, 1, 4)
    _require_between("grid", "levels", grid.levels, 1, MAX_LEVELS)
    require_count("grid", "features", grid.features, least=1)
    _require_choice("grid", "features", grid.features, (1, 2, 4, 8))
    _require_between("grid", "log2_size", grid.log2_size, 0, 30)
    _require_between("grid", "base_resolution", grid.base_resolution, 1, FINEST)
    require_number("grid", "scale", grid.scale, least=1 / 1024, most=FINEST)
    _require_choice("grid", "interpolation", grid.interpolation, ("linear", "smoothstep", "nearest"))
    _require_choice("grid", "storage", grid.storage, ("hash", "dense", "tiled"))
    _require_choice("grid", "hash", grid.hash, tuple(PRIMES))
    if grid.scale < 1 and grid.base_resolution * grid.scale ** (grid.levels - 1) < 1:
        raise ValueError(
            f"grid: with a scale of {grid.scale}, the last of {grid.levels} levels has a resolution below 1"
        )


def _require_between(part: str, name: str, value: int, least: int, most: int) -> None:
    require_count(part, name, value, least=least)
    if value > most:
        raise ValueError(f"{part}: {name} must be at most {most}, got {value}")


def _require_choice(part: str, name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{part}: {name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
