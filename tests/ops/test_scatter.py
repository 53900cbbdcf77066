from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.check import run_case
from tilewright.ops._common.case import KERNEL_FLOATS, Case, integers, normal
from tilewright.ops.rows.contract import ADD_FAULT
from tilewright.ops.rows.testing.cases import zipf
from tilewright.ops.rows.triton.indices import indices_of
from tilewright.ops.rows.triton.sort import sort_indices
from tilewright.runtime.outputs import outputs_from
from tilewright.runtime.rules import forced
from tilewright.runtime.triton.launch import intercepted
from tilewright.spec import NUMPY_DTYPES

SCATTERS = {
    "add": tw.scatter_add_rows,
    "atomic": partial(tw.scatter_add_rows, atomic=True),
    "copy": tw.scatter_copy_rows,
    "unique": partial(tw.scatter_copy_rows, unique=True),
}
each_scatter = pytest.mark.parametrize("scatter", SCATTERS.values(), ids=list(SCATTERS))


def on(device, *arrays):
    return [tw.asarray(x, device=device) for x in arrays]


def short_chunks(device):
    """Settings under which a few dozen rows reach both levels of carries, and several merges."""
    if device == "webgpu":
        return {"webgpu.segments.chunk": 4, "webgpu.segments.block": 8}
    carried = {"triton.segments.chunk": 4, "triton.scatter_few.max_indices": 0, "triton.scatter_narrow.max_indices": 0}
    return {} if device == "cpu" else carried | {"triton.scatter_add.run": 2}


def test_the_reference_is_torchs_index_add_with_its_gradient():
    generator = torch.Generator().manual_seed(0)
    src = torch.randn(200, 5, dtype=torch.float64, generator=generator, requires_grad=True)
    idx, row_map = torch.randint(6, (200,), generator=generator), torch.tensor([4, 0, 4, 8, 2, 1])
    dst = torch.randn(9, 5, dtype=torch.float64, generator=generator)
    ours, theirs = tw.reference.scatter_add_rows(src, idx, dst.clone(), row_map), dst.index_add(0, row_map[idx], src)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), src) for y in (ours, theirs)))


@pytest.mark.parametrize("width", [8, 3])
def test_the_last_duplicate_wins_whole(device, width):
    rng = np.random.default_rng(0)
    src, idx = rng.standard_normal((2100, width)).astype(np.float16), rng.integers(-1, 40, 2100)
    expected = np.zeros((41, width), np.float16)
    dst = tw.scatter_copy_rows(*on(device, src, idx, expected.copy()))
    for row, values in zip(idx[idx >= 0], src[idx >= 0], strict=True):
        expected[row] = values
    np.testing.assert_array_equal(tw.to_numpy(dst), expected)


@pytest.mark.parametrize("stale", [2, 3, 4, 2**31 - 1, -1])
def test_last_writer_resolution_ignores_what_its_scratch_held(place, stale):
    """Position 2 is row 0's last source, 3 is another row's, and 4 is past the end."""
    src, idx = torch.arange(4.0, device=place)[:, None], torch.tensor([0, 1, 0, 1, 0], device=place)[:4]
    scratch = outputs_from(lambda shape, _: torch.full(shape, stale, dtype=torch.int32, device=place))
    with forced({"triton.scatter_few.max_indices": 0}), scratch:
        assert tw.scatter_copy_rows(src, idx, src.new_zeros(2, 1)).tolist() == [[2], [3]]


def test_a_strided_source_is_copied_before_last_writers_are_resolved(place):
    """The copy kernel loads before it waits, so it could miss the stores of a copy made in between."""
    src, idx, launches = torch.ones(4, 3, device=place).T, torch.tensor([0, 1, 0], device=place), []

    def note(kernel, args, constants):
        launches.append(dict(zip(kernel.arg_names, args, strict=False)) | constants)
        src.zero_()

    with forced({"triton.scatter_few.max_indices": 0}), intercepted(note):
        tw.scatter_copy_rows(src, idx, src.new_zeros(2, 4))
    _, copy = launches
    assert copy["EARLY"]
    assert copy["src"].all()


def test_a_thousand_bfloat16_ones_make_a_thousand(device):
    src, idx = tw.asarray(np.ones((1000, 8)), "bfloat16", device=device), tw.zeros(1000, "int32", device=device)
    # A program for each source row would take the interpreter long.
    with forced({"triton.scatter_few.max_indices": 0} if device == "interpreter" else {}):
        dst = tw.scatter_add_rows(src, idx, tw.zeros((1, 8), "bfloat16", device=device))
    assert tw.to_numpy(dst).tolist() == [[1000] * 8]


def test_the_sum_is_rounded_once_with_the_row(device):
    """Rounded first, the sum 1 + 2^-9 would be 1, and 257 is a tie that goes down to 256."""
    src, dst = (tw.asarray(x, "bfloat16", device=device) for x in ([[1.0], [2.0**-9]], [[256.0]]))
    assert tw.to_numpy(tw.scatter_add_rows(src, tw.zeros(2, "int32", device=device), dst)).tolist() == [[258]]


def test_the_cpu_sums_in_the_references_order():
    rng = np.random.default_rng(0)
    idx = rng.permutation(np.repeat(np.arange(70), np.arange(70)))
    src, dst = (rng.standard_normal((rows, 19), np.float32) for rows in (len(idx), 70))
    ours, expected = (each.scatter_add_rows(src, idx, dst.copy()) for each in (tw, tw.reference))
    assert ours.tobytes() == expected.tobytes()


@each_scatter
def test_a_read_only_table_is_refused(scatter):
    dst = np.frombuffer(bytes(16), np.float32).reshape(1, 4)
    with pytest.raises(ValueError, match="read-only"):
        scatter(np.ones((1, 4), np.float32), np.array([0]), dst)
    assert not dst.any()


@each_scatter
def test_minus_one_is_not_the_last_row(device, scatter):
    src, idx, dst = on(device, np.ones((3, 4), np.float32), [0, 5, -1], np.zeros((8, 4), np.float32))
    assert scatter(src, idx, dst) is dst
    assert tw.to_numpy(dst).tolist() == [[row in (0, 5)] * 4 for row in range(8)]


@pytest.mark.parametrize("dtype", KERNEL_FLOATS)
@pytest.mark.parametrize("width", [16, 15])
def test_every_bit_pattern_survives_a_copy(device, dtype, width):
    halves = np.arange(2**16, dtype=np.uint16)
    words = np.stack([halves[::-1], halves], axis=1) if dtype == "float32" else halves
    src = np.ascontiguousarray(words.view(NUMPY_DTYPES[dtype]).reshape(4096, 16)[:, :width])
    dst = tw.scatter_copy_rows(*on(device, src, np.arange(4096)[::-1], np.ones_like(src)))
    assert tw.to_numpy(dst).tobytes() == src[::-1].tobytes()


@each_scatter
def test_a_bad_index_spoils_nothing_and_raises_once(kernel_device, scatter):
    src, idx, dst = on(kernel_device, np.float32([[1], [2], [3]]), [2, 3, 0], np.zeros((3, 1), np.float32))
    with pytest.raises(IndexError, match=r"scatter_\w+_rows: an index"):
        scatter(src, idx, dst)
        tw.synchronize(kernel_device)
    assert tw.to_numpy(dst).tolist() == [[3], [0], [1]]


@pytest.mark.parametrize("op", [tw.scatter_add_rows, tw.reference.scatter_add_rows], ids=["cpu", "reference"])
def test_the_host_raises_before_it_writes(op):
    dst = np.zeros((3, 1), np.float32)
    with pytest.raises(IndexError, match="its entry in row_map"):
        op(np.ones((2, 1), np.float32), np.array([0, 1]), dst, np.array([0, 3]))
    assert not dst.any()


@each_scatter
def test_an_int64_index_is_not_narrowed(place, scatter):
    dst = torch.zeros(2, 4, device=place)
    with pytest.raises(IndexError):
        tw.to_numpy(scatter(torch.ones(1, 4, device=place), torch.tensor([2**32], device=place), dst))
    assert not dst.any()


@each_scatter
def test_a_source_inside_dst_is_refused_and_one_beside_it_is_not(device, scatter):
    whole, idx = on(device, np.float32([[1], [2], [0], [0]]), [1, 0])
    with pytest.raises(ValueError, match="dst is written, so it cannot share memory with src"):
        scatter(whole[:2], idx, whole)
    scatter(whole[:2], idx, whole[2:])
    assert tw.to_numpy(whole).tolist() == [[1], [2], [2], [1]]


@each_scatter
def test_autograd_is_never_misled_on_triton(place, scatter):
    src, idx = torch.ones(1, 4, device=place, requires_grad=True), torch.tensor([1], device=place)
    dst = torch.zeros(2, 4, device=place)
    with pytest.raises(tw.UnsupportedError, match="has no derivative"):
        scatter(src, idx, dst)
    product = (src * dst).sum()
    scatter(src.detach(), idx, dst)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_bad_arguments(device):
    zeros = partial(tw.zeros, device=device)
    src, idx, dst = zeros((2, 3)), zeros(2, "int32"), zeros((4, 3))
    with pytest.raises(TypeError, match="must have one dtype, but src is float16, dst is float32"):
        tw.scatter_copy_rows(zeros((2, 3), "float16"), idx, dst)
    with pytest.raises(TypeError, match="src must be float32, float16 or bfloat16, got int32"):
        tw.scatter_add_rows(zeros((2, 3), "int32"), idx, dst)
    with pytest.raises(TypeError, match="row_map must be int32 or int64, got float32"):
        tw.scatter_add_rows(src, idx, dst, zeros(4))
    with pytest.raises(ValueError, match=r"row_map must have shape \(entries\), got \(2, 2\)"):
        tw.scatter_add_rows(src, idx, dst, zeros((2, 2), "int32"))
    for scatter in (tw.scatter_add_rows, tw.scatter_copy_rows):
        with pytest.raises(ValueError, match="src has width 5, but dst has width 3"):
            scatter(zeros((2, 5)), idx, dst)
        with pytest.raises(ValueError, match=r"src must have shape \(2, 3\), got \(3, 3\)"):
            scatter(zeros((3, 3)), idx, dst)
        with pytest.raises(ValueError, match=r"dst must have shape \(rows, width\), got \(12,\)"):
            scatter(src, idx, dst.reshape(12))
        with pytest.raises(TypeError, match="idx must be int32 or int64, got float32"):
            scatter(src, zeros(2), dst)


def test_too_many_indices_are_refused(place):
    src, idx = torch.ones(1, 1, device=place), torch.zeros(1, dtype=torch.int32, device=place)
    with pytest.raises(tw.UnsupportedError, match="at most 2,147,483,647 indices"):
        tw.scatter_add_rows(src.expand(2**31, 1), idx.expand(2**31), torch.zeros(1, 1, device=place))


def test_a_replay_reads_new_indices(kernel_device):
    src, idx = on(kernel_device, np.float32([[1], [2], [4]]), np.int32([-1, -1, -1]))
    added, copied = (tw.zeros((2, 1), device=kernel_device) for _ in range(2))
    replay = tw.record(lambda x: (tw.scatter_add_rows(x, idx, added), tw.scatter_copy_rows(x, idx, copied)), src)
    for values in ([0, 1, 0], [0, -1, 1]):
        tw.copy(tw.asarray(np.int32(values), device=kernel_device), idx)
        replay()
    assert (tw.to_numpy(added).tolist(), tw.to_numpy(copied).tolist()) == ([[6], [6]], [[1], [4]])


def test_a_table_one_row_past_a_128_mib_binding(webgpu):
    src, idx = np.arange(384, dtype=np.float32).reshape(3, 128), np.array([262144, 0, 262143])
    with forced({"webgpu.device.binding_bytes": 128 << 20}):
        dst, arguments = tw.zeros((262145, 128), device=webgpu), on(webgpu, src, idx)
        tw.scatter_add_rows(*arguments, tw.scatter_copy_rows(*arguments, dst))
        np.testing.assert_array_equal(tw.to_numpy(tw.gather_rows(dst, arguments[1])), 2 * src)
    assert len(dst.allocation.buffers) == 2


@each_scatter
@pytest.mark.parametrize("bits", [31, pytest.param(32, marks=pytest.mark.gpu)])
def test_the_last_row_of_a_table_past_32_bit_offsets(place, scatter, bits):
    # The pages between are never touched, so on a CPU they take no memory.
    dst = torch.empty(2**bits // 256 + 16, 256, dtype=torch.float16, device=place)
    dst[:16], dst[-16:] = 0, 0
    scatter(dst.new_ones(1, 256), torch.tensor([len(dst) - 1], dtype=torch.int32, device=place), dst)
    assert dst[-1].tolist() == [1] * 256
    assert not dst[:16].any() and not dst[-16:-1].any()


def test_a_table_of_more_than_2_to_the_31_rows(place):
    dst = torch.empty(2**31 + 2, 1, dtype=torch.float16, device=place)
    dst[:2], dst[-2:] = 0, 0
    for force in ({}, {"triton.scatter_few.max_indices": 0}):
        with forced(force):
            tw.scatter_add_rows(dst.new_ones(3, 1), torch.tensor([2**31 + 1, 1, 2**31 + 1], device=place), dst)
    assert (dst[:2].tolist(), dst[-2:].tolist()) == ([[0], [2]], [[0], [4]])


@each_scatter
def test_source_rows_past_2_to_the_31_elements(place, scatter):
    src = torch.empty(3, 2**30, dtype=torch.float16, device=place)[:, :64]
    src[0], src[1], src[2] = 1, 2, 3
    dst = scatter(src, torch.tensor([2, -1, 0], device=place), src.new_zeros(3, 64))
    assert dst.tolist() == [[3] * 64, [0] * 64, [1] * 64]


@pytest.mark.gpu
def test_a_full_size_zipf_batch_is_exact_and_repeats(kernel_device):
    rng, count, rows, width = np.random.default_rng(0), 98304, 393216, 768
    src, idx = normal((count, width), "float16").values(rng), zipf(count, rows).values(rng)
    before = normal((rows, width), "float16").values(rng)
    first, second = (tw.to_numpy(tw.scatter_add_rows(*on(kernel_device, src, idx, before))) for _ in range(2))
    assert first.tobytes() == second.tobytes()
    src_there, idx_there, before_there, added = on("cuda", src, idx, before, first)
    exact = before_there.double().index_add_(0, idx_there, src_there.double())
    # Half a float16 step, and a little for the float32 sums of thousands of rows.
    assert ((added - exact).abs() <= exact.abs() * 2**-11 + 2e-4).all()

    last = np.full(rows, -1)
    np.maximum.at(last, idx, np.arange(count))
    copied = tw.to_numpy(tw.scatter_copy_rows(*on(kernel_device, src, idx, before)))
    before[last >= 0] = src[last[last >= 0]]
    assert copied.tobytes() == before.tobytes()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_no_atomic_addition_is_lost(dtype):
    generator = torch.Generator("cuda").manual_seed(0)
    idx = torch.randint(2048, (65536,), device="cuda", generator=generator)
    # Every partial sum is a small whole number, so any order gives the same.
    src = torch.randint(3, (65536, 768), device="cuda", generator=generator).to(dtype)
    dst = tw.scatter_add_rows(src, idx, src.new_zeros(2048, 768), atomic=True)
    assert torch.equal(dst.float(), torch.zeros(2048, 768, device="cuda").index_add_(0, idx, src.float()))


@pytest.mark.parametrize("width", [1, 67, 131])
def test_atomic_pairs_leave_the_neighbours_of_an_odd_row_alone(place, width):
    """Adding +0 to a neighbour would clear its sign."""
    idx, dst = torch.tensor([1, 1, 4, 1], device=place), -torch.zeros(6, width, dtype=torch.float16, device=place)
    expected = dst.clone()
    expected[1], expected[4] = 3, 1
    with forced({"triton.scatter_few.max_indices": 0}):
        tw.scatter_add_rows(dst.new_ones(4, width), idx, dst, atomic=True)
    assert torch.equal(dst.view(torch.int16), expected.view(torch.int16))


@pytest.mark.parametrize(
    "count", [33, 130, *(pytest.param(count, marks=pytest.mark.gpu) for count in (20011, 32769, 98304))]
)
@pytest.mark.parametrize("rows", [3, 2**31 - 2])
def test_the_sort_is_stable_up_to_the_largest_key(place, count, rows):
    idx = torch.randint(-1, rows, (count,), generator=torch.Generator().manual_seed(0)).to(place)
    idx[::7], idx[3::11] = rows - 1, -1
    with forced({"triton.merge_sort.ways": 2, "triton.merge_sort.max_list": 64} if count < 256 else {}):
        keys, spans, order = sort_indices(indices_of(idx, rows), ADD_FAULT)
    expected, positions = idx.sort(stable=True), torch.arange(count, device=place)
    assert torch.equal(keys.long(), expected.values) and torch.equal(order, expected.indices)
    starts, ends = (torch.searchsorted(keys, keys, right=right) for right in (False, True))
    assert torch.equal(spans.long(), (ends - positions) * torch.where(starts == positions, 1, -1) * (keys >= 0))


@given(lengths=st.lists(st.sampled_from([0, 1, 2, 3, 4, 5, 15, 16, 17, 33]), min_size=1, max_size=5))
def test_segments_at_any_place_in_their_chunks(device, lengths):
    rng = np.random.default_rng(0)
    idx = rng.permutation(np.repeat(np.arange(len(lengths)) - 1, lengths))
    src = rng.integers(1, 1000, (len(idx), 4)).astype(np.float32)
    with forced(short_chunks(device)):
        dst = tw.scatter_add_rows(*on(device, src, idx), tw.zeros((4, 4), device=device))
    np.testing.assert_array_equal(tw.to_numpy(dst), [src[idx == row].sum(axis=0) for row in range(4)])


@pytest.mark.gpu
@pytest.mark.parametrize("count", [37, 512, 513, 2048, 2049, 32768, 32769, 2**18, 2**18 + 1])
@pytest.mark.parametrize("rows", [1, 5, 400, 40000])
@pytest.mark.parametrize("width", [67, 1100])
def test_duplicates_on_either_side_of_each_limit(count, rows, width):
    generator = torch.Generator("cuda").manual_seed(0)
    idx = torch.randint(-1, rows, (count,), device="cuda", generator=generator)
    src = torch.randint(60, (count, width), device="cuda", generator=generator).float()
    for op in ("scatter_add_rows", "scatter_copy_rows"):
        found, expected = (getattr(each, op)(src, idx, src.new_ones(rows, width)) for each in (tw, tw.reference))
        assert torch.equal(found, expected)


@settings(max_examples=10)
@given(
    op=st.sampled_from(["scatter_add_rows", "scatter_copy_rows"]),
    rows=st.integers(0, 20),
    width=st.integers(1, 70),
    shape=st.lists(st.integers(0, 4), max_size=2).map(tuple),
    dtype=st.sampled_from(KERNEL_FLOATS),
    layouts=st.tuples(*[st.sampled_from(["contiguous", "shifted", "padded", "strided", "transposed"])] * 2),
)
def test_any_scatter(device, op, rows, width, shape, dtype, layouts):
    src, dst = normal((*shape, width), dtype, 1.0, layouts[0]), normal((rows, width), dtype, 1.0, layouts[1])
    run_case(
        Case(op, "drawn", {"src": src, "idx": integers(shape, -1, rows, layout=layouts[0]), "dst": dst}, drawn=True),
        device,
    )
