"""What attention's warp-specialised kernels share: buffers that pass between warps."""

from typing import Any, NamedTuple

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tilewright.runtime.triton.hopper import barrier

# A thread starts with its even share of the SM's registers. The producer then hands most of its own to the consumers.
LAUNCH_REGS = gl.constexpr(168)
# Of a 16-bit tile, with its descriptor's axes for the batch and the head.
TILE_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=4))
UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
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


@gluon.constexpr_function
def mma_layout(columns: int) -> gl.NVMMADistributedLayout:
    """A warpgroup's wgmma accumulator. Each warp has 16 rows."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def new_pipeline(
    buffers: gl.shared_memory_descriptor, STAGES: gl.constexpr, PRODUCERS: gl.constexpr, CONSUMERS: gl.constexpr
) -> Pipeline:
    """One thread of each producer marks a stage full, and one of each consumer marks it empty."""
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=PRODUCERS)
        mbarrier.init(empty.index(stage), count=CONSUMERS)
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


@gluon.constexpr_function
def _whole_in_each_thread(num_warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([WORK_WORDS.value], [32], [num_warps], [0])


@gluon.jit
def store_fields(slot: gl.shared_memory_descriptor, fields: gl.tuple) -> None:
    """Up to WORK_WORDS scalars."""
    lanes = gl.arange(0, WORK_WORDS, _whole_in_each_thread(gl.num_warps()))
    words = lanes
    for field in gl.static_range(len(fields)):
        words = gl.where(lanes == field, fields[field], words)
    slot.store(words)


@gluon.jit
def load_fields(slot: gl.shared_memory_descriptor, COUNT: gl.constexpr) -> gl.tuple:
    """Each sum picks one register, and compiles to nothing."""
    lanes = gl.arange(0, WORK_WORDS, _whole_in_each_thread(gl.num_warps()))
    words = slot.load(lanes.type.layout)
    fields: gl.tuple = ()
    for field in gl.static_range(COUNT):
        fields += (gl.sum(gl.where(lanes == field, words, 0), axis=0),)
    return fields
