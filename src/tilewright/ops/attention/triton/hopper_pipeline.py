"""What attention's warp-specialised kernels share: buffers that pass between warps."""

from typing import Any, NamedTuple

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tilewright.runtime.triton.hopper import barrier, new_barriers

# A thread starts with its even share of the SM's registers. The producer then hands most of its own to the consumers.
LAUNCH_REGS = gl.constexpr(168)
# Of a 16-bit tile, with its descriptor's axes for the batch and the head.
TILE_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=4))
WORK_WORDS = gl.constexpr(16)


@builtin
def _tma_add(descriptor: Any, coordinates: Any, source: Any, _semantic: Any = None) -> None:
    indices = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, indices, source.handle)


# Triton 3.6 has no public names for these.
tma_add = getattr(tma, "async_atomic_add", _tma_add)
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret


class Pipeline(NamedTuple):
    """A circular buffer in shared memory. Each stage has a full and an empty mbarrier."""

    buffers: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def new_pipeline(
    buffers: gl.shared_memory_descriptor, STAGES: gl.constexpr, PRODUCERS: gl.constexpr, CONSUMERS: gl.constexpr
) -> Pipeline:
    """One thread of each producer marks a stage full, and one of each consumer marks it empty."""
    full, empty = new_barriers(STAGES, PRODUCERS, CONSUMERS)
    return Pipeline(buffers, full, empty)


@gluon.jit
def _wait(barriers: gl.shared_memory_descriptor, index: gl.tensor, FIRST_PHASE: gl.constexpr) -> gl.tensor:
    """A barrier's phase flips with each lap of the buffer. Waiting for phase 1 of a new barrier ends at once."""
    lap, stage = index.to(gl.uint32) // barriers.shape[0], (index.to(gl.uint32) % barriers.shape[0]).to(gl.int32)
    mbarrier.wait(barriers.index(stage), ((lap + FIRST_PHASE) & 1).to(gl.int32))
    return stage


@gluon.jit
def producer_acquire(pipe: Pipeline, index: gl.tensor) -> gl.tensor:
    """Waits until the stage for the pipeline's `index`th load is empty, and returns it."""
    return _wait(pipe.empty, index, 1)


@gluon.jit
def producer_commit(pipe: Pipeline, stage: gl.tensor) -> None:
    """Once all of this producer's threads have written their part."""
    barrier()
    mbarrier.arrive(pipe.full.index(stage))


@gluon.jit
def consumer_wait(pipe: Pipeline, index: gl.tensor) -> gl.tensor:
    return _wait(pipe.full, index, 0)


@gluon.jit
def consumer_release(pipe: Pipeline, stage: gl.tensor) -> None:
    """Once all of this consumer's threads have read their part."""
    barrier()
    mbarrier.arrive(pipe.empty.index(stage))
