import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw
from tilewright.check import run_case
from tilewright.ops._common.case import KERNEL_FLOATS, Case, integers, normal
from tilewright.runtime.rules import forced
from tilewright.spec import NUMPY_DTYPES


def test_the_reference_is_torchs_embedding_with_its_gradient():
    table = torch.randn(9, 5, generator=torch.Generator().manual_seed(0), requires_grad=True)
    idx = torch.tensor([[3, 3, 8], [0, -1, 3]])
    ours = tw.reference.gather_rows(table, idx)
    theirs = torch.nn.functional.embedding(idx + 1, torch.cat([torch.zeros(1, 5), table]))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), table) for y in (ours, theirs)))


@pytest.mark.parametrize("dtype", KERNEL_FLOATS)
@pytest.mark.parametrize("width", [128, 127])
def test_every_bit_pattern_survives(device, dtype, width):
    """Signalling NaNs, subnormals and -0 among them."""
    halves = np.arange(2**16, dtype=np.uint16)
    words = np.stack([halves[::-1], halves], axis=1) if dtype == "float32" else halves
    table = np.ascontiguousarray(words.view(NUMPY_DTYPES[dtype]).reshape(512, 128)[:, :width])
    idx = np.arange(512)[::-1]
    gathered = tw.gather_rows(tw.asarray(table, device=device), tw.asarray(idx, device=device))
    assert tw.to_numpy(gathered).tobytes() == table[idx].tobytes()


def test_a_table_one_row_past_a_128_mib_binding(webgpu):
    table = np.zeros((262145, 128), np.float32)
    idx = np.array([0, 262143, 262144])
    table[idx] = np.arange(1, 385).reshape(3, 128)
    with forced({"webgpu.device.binding_bytes": 128 << 20}):
        on_device = tw.asarray(table, device=webgpu)
        gathered = tw.gather_rows(on_device, tw.asarray(idx, device=webgpu))
    assert len(on_device.allocation.buffers) == 2
    np.testing.assert_array_equal(tw.to_numpy(gathered), table[idx])


def test_a_row_past_2_to_the_31_elements(place):
    # The pages between are never touched, so on a CPU they take no memory.
    table = torch.empty(2**23 + 16, 256, dtype=torch.bfloat16, device=place)
    table[0], table[-1] = 2, 1
    gathered = tw.gather_rows(table, torch.tensor([2**23 + 15, 0], dtype=torch.int32, device=place))
    assert gathered.tolist() == [[1] * 256, [2] * 256]


def gathered_with_a_fault(table, idx, device):
    gathered = tw.gather_rows(table, idx)
    with pytest.raises(IndexError, match="gather_rows: an index is neither -1 nor a row"):
        tw.synchronize(device)
    return gathered


@pytest.mark.parametrize("dtype", KERNEL_FLOATS)
@pytest.mark.parametrize("width", [8, 3])
def test_a_bad_index_gives_nan_in_its_row_and_raises_once(kernel_device, dtype, width):
    table = tw.asarray([[1] * width, [2] * width], dtype, device=kernel_device)
    gathered = gathered_with_a_fault(table, tw.asarray([1, 2, -1, -2, 0], device=kernel_device), kernel_device)
    expected = [[value] * width for value in (2, np.nan, 0, np.nan, 1)]
    np.testing.assert_array_equal(tw.to_numpy(gathered).astype(np.float32), expected)


def test_an_index_gathered_by_a_bad_index_is_bad_too(kernel_device):
    table, ids, idx = (
        tw.asarray(x, device=kernel_device) for x in (np.float32([[5], [6]]), np.int32([[1], [0]]), [0, 2, 1])
    )
    ids = gathered_with_a_fault(ids, idx, kernel_device)
    assert tw.to_numpy(ids).ravel().tolist() == [1, -(2**31), 0]
    np.testing.assert_array_equal(tw.to_numpy(gathered_with_a_fault(table, ids, kernel_device)).ravel(), [6, np.nan, 5])


def test_an_int64_table_gives_its_lowest_value_for_a_bad_index(triton_device, place):
    table, idx = torch.tensor([[2**40]], device=place), torch.tensor([0, 1, -1], device=place)
    assert gathered_with_a_fault(table, idx, triton_device).tolist() == [[2**40], [-(2**63)], [0]]


def test_an_int64_index_is_not_narrowed(place):
    with pytest.raises(IndexError):
        tw.to_numpy(tw.gather_rows(torch.ones(2, 4, device=place), torch.tensor([2**32], device=place)))


def test_backward_raises_on_triton(place):
    gathered = tw.gather_rows(torch.ones(2, 4, device=place, requires_grad=True), torch.tensor([1], device=place))
    with pytest.raises(RuntimeError, match="gather_rows"):
        gathered.sum().backward()


def test_bad_arguments(device):
    table, idx = tw.zeros((4, 3), device=device), tw.zeros(2, "int32", device=device)
    with pytest.raises(ValueError, match=r"table must have shape \(rows, width\), got \(12,\)"):
        tw.gather_rows(table.reshape(12), idx)
    with pytest.raises(TypeError, match="idx must be int32 or int64, got float32"):
        tw.gather_rows(table, table)


@given(
    rows=st.integers(0, 20),
    width=st.integers(1, 70),
    shape=st.lists(st.integers(0, 5), max_size=3).map(tuple),
    dtype=st.sampled_from(KERNEL_FLOATS),
    layout=st.sampled_from(["contiguous", "shifted", "padded", "strided", "transposed"]),
)
def test_any_gather(device, rows, width, shape, dtype, layout):
    arguments = {"table": normal((rows, width), dtype, 1.0, layout), "idx": integers(shape, -1, rows, layout=layout)}
    run_case(Case("gather_rows", "drawn", arguments, drawn=True), device)
