import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw
from tilewright.check import run_case
from tilewright.ops._common.case import KERNEL_FLOATS, Case, normal
from tilewright.runtime.rules import forced


def torch_norm(x, weight=None):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, 1e-6)


def test_the_reference_against_torch():
    x, residual, after = torch.randn(3, 5, 33, dtype=torch.float64)
    weight = torch.randn(33, dtype=torch.float64)
    options = {"residual": residual, "post_residual": after, "weight_offset": 1, "scale": 0.5, "return_sum": True}
    expected = 0.5 * (torch_norm(x + residual, 1 + weight) + after), x + residual
    torch.testing.assert_close(tw.reference.rms_norm(x, weight, **options), expected)


@given(
    rows=st.lists(st.integers(0, 4), max_size=2),
    width=st.integers(1, 300),
    dtypes=st.tuples(*[st.sampled_from(KERNEL_FLOATS)] * 3),
    layout=st.sampled_from(["contiguous", "shifted", "padded", "strided", "transposed"]),
)
def test_any_shape_dtype_and_layout(kernel_device, rows, width, dtypes, layout):
    x, residual = (normal((*rows, width), dtype, layout=layout) for dtype in dtypes[:2])
    arguments = {"x": x, "residual": residual, "weight": normal((width,), dtypes[2]), "return_sum": True}
    run_case(Case("rms_norm", "drawn", arguments, drawn=True), kernel_device)


def test_statistics_use_the_sum_before_it_is_rounded(device):
    # 256 + 0.9 rounds to 256 in bfloat16.
    x, residual = tw.asarray([0.9, 0.0], device=device), tw.asarray([256, 256], "bfloat16", device=device)
    y, z = map(tw.to_numpy, tw.rms_norm(x, residual=residual, return_sum=True))
    assert z.tolist() == [256, 256]
    np.testing.assert_allclose(y, np.array([256.9, 256]) / np.hypot(256.9, 256) * 2**0.5, rtol=1e-6)


def test_a_plain_sum_as_the_loss_and_a_gradient_that_two_branches_share(place):
    r, h = (torch.randn(5, 40, device=place, requires_grad=True) for _ in range(2))
    incoming = torch.randn(5, 40, device=place)
    before = incoming.clone()
    ours, theirs = (
        [*torch.autograd.grad(norm(h).sum(), h), *torch.autograd.grad(r + norm(h), (r, h), incoming)]
        for norm in (tw.rms_norm, torch_norm)
    )
    torch.testing.assert_close(ours, theirs)
    assert torch.equal(incoming, before)


@pytest.mark.parametrize("used", [0, 1], ids=["y", "the sum"])
def test_a_loss_on_one_of_the_two_results(place, used):
    x, residual, incoming = (torch.randn(3, 16, device=place, requires_grad=True) for _ in range(3))
    ours = tw.rms_norm(x, residual=residual, return_sum=True)[used]
    theirs = (torch_norm(x + residual), x + residual)[used]
    torch.testing.assert_close(*(torch.autograd.grad(each, (x, residual), incoming) for each in (ours, theirs)))


def test_two_leaves_do_not_share_a_gradient_buffer(place):
    x, residual = (torch.randn(3, 16, device=place, requires_grad=True) for _ in range(2))
    incoming = torch.randn(3, 16, device=place)
    for _ in range(2):
        tw.rms_norm(x, residual=residual).backward(incoming)
    (once,) = torch.autograd.grad(torch_norm(x + residual), x, incoming)
    torch.testing.assert_close([x.grad, residual.grad], [2 * once, 2 * once])


def test_autocast_with_a_float32_weight(place):
    norm = tw.nn.RMSNorm(32, weight_offset=1.0, device=place)
    x = torch.randn(4, 32, device=place, dtype=torch.bfloat16)
    with torch.autocast(place, torch.bfloat16):
        y = norm(x)
    y.sum().backward()
    assert "tilewright" in y.grad_fn.name() and y.dtype == torch.bfloat16
    torch.testing.assert_close(norm.weight.grad, torch_norm(x.float()).sum(0))


def test_a_second_derivative_raises(place):
    x = torch.randn(2, 8, device=place, requires_grad=True)
    (gradient,) = torch.autograd.grad(tw.rms_norm(x).pow(3).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"autograd|derivative"):
        gradient.sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("block", [256, 64])
def test_rows_past_32_bit_offsets_on_triton(block):
    x = torch.zeros(2**23 + 16, 256, dtype=torch.bfloat16, device="cuda")
    x[-1] = 1
    with forced({"triton.norm.block_n": block, "triton.norm_backward.block_n": block}):
        y = tw.rms_norm(x.requires_grad_())
        incoming = torch.zeros_like(y)
        incoming[-1, :2] = torch.tensor([1, -1])
        (gradient,) = torch.autograd.grad(y, x, incoming)
    assert (y[-1] == 1).all() and not y[:-1].any()
    assert gradient[-1, :3].tolist() == [1, -1, 0] and not gradient[:-1].any()


@pytest.mark.gpu
@pytest.mark.parametrize("register_chunks", [4, 0])
def test_rows_past_32_bit_offsets_on_webgpu(register_chunks):
    x = tw.zeros((2**23 + 16, 256), "bfloat16", device="webgpu")
    tw.copy(tw.asarray(np.ones(256), device="webgpu"), x[-1])
    with forced({"webgpu.norm.register_chunks": register_chunks}):
        y = tw.rms_norm(x)
    assert (y[-1].numpy() == 1).all()
    assert not any(part.numpy().any() for part in (y[:64], y[2**22 - 32 : 2**22 + 32], y[-64:-1]))
