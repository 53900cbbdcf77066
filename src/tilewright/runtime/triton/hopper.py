"""What the Gluon kernels share, under names that hold in every release that they run on."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

# These have other names in Triton 3.6, or none.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
cp_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def wgmma_layout(columns: int) -> gl.NVMMADistributedLayout:
    """A warpgroup's accumulator. Each warp has 16 rows."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def tile_buffers(desc: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(desc.dtype, [COUNT] + desc.block_type.shape, desc.layout)  # noqa: RUF005


@gluon.jit
def new_barriers(
    STAGES: gl.constexpr, PRODUCERS: gl.constexpr, CONSUMERS: gl.constexpr, PADDING: gl.constexpr = 0
) -> gl.tuple:
    """Each stage's full and empty mbarrier, by the arrivals that they wait for. PADDING more only take up room."""
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES + PADDING, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=PRODUCERS)
        mbarrier.init(empty.index(stage), count=CONSUMERS)
    return full, empty


@gluon.constexpr_function
def _whole_in_each_thread(words: int, num_warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([words], [32], [num_warps], [0])


@gluon.jit
def store_fields(slot: gl.shared_memory_descriptor, fields: gl.tuple) -> None:
    """Scalars for other warps, up to one for each of the slot's words."""
    lanes = gl.arange(0, slot.shape[0], _whole_in_each_thread(slot.shape[0], gl.num_warps()))
    words = lanes
    for field in gl.static_range(len(fields)):
        words = gl.where(lanes == field, fields[field], words)
    slot.store(words)


@gluon.jit
def load_fields(slot: gl.shared_memory_descriptor, COUNT: gl.constexpr) -> gl.tuple:
    """Each sum picks one register, and compiles to nothing."""
    lanes = gl.arange(0, slot.shape[0], _whole_in_each_thread(slot.shape[0], gl.num_warps()))
    words = slot.load(lanes.type.layout)
    fields: gl.tuple = ()
    for field in gl.static_range(COUNT):
        fields += (gl.sum(gl.where(lanes == field, words, 0), axis=0),)
    return fields
