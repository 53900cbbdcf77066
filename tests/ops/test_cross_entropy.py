import math
import re

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw
from tilewright.ops.cross_entropy import contract, reference
from tilewright.ops.cross_entropy.triton import chunks
from tilewright.runtime.rules import forced


def layer(place, rows=6, vocabulary=40, width=16, dtype=torch.float32):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, width), torch.randn(vocabulary, width) / width**0.5
    return *(each.to(place, dtype).requires_grad_() for each in (x, weight)), torch.randint(vocabulary, (rows,)).to(
        place
    )


def by_torch(x, weight, labels):
    return functional.cross_entropy(x.double() @ weight.double().T, labels)


def error(actual, exact):
    return float((actual.double() - exact).norm() / exact.norm())


class Outputs(TorchDispatchMode):
    """The shape of each tensor that torch makes."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.shapes += [
            tuple(x.shape) for x in (result if isinstance(result, list) else [result]) if hasattr(x, "shape")
        ]
        return result


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_reference_against_torch_in_chunks(reduction, monkeypatch):
    monkeypatch.setattr(reference, "_CHUNK_LOGITS", 4 * 40)
    x, weight, labels = layer("cpu", rows=11, dtype=torch.float64)
    bias, labels[2] = torch.randn(40, dtype=torch.float64, requires_grad=True), -100
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.shape) or each, lambda each: each):
        ours = tw.reference.linear_cross_entropy(
            x, weight, labels, bias=bias, softcap=2.0, logit_scale=1.5, reduction=reduction
        )
    assert not [shape for shape in saved if len(shape) == 2 and shape[1] == 40]
    logits = 2 * torch.tanh(1.5 * functional.linear(x, weight, bias) / 2)
    theirs = functional.cross_entropy(logits, labels, reduction=reduction)
    results = [(loss, *torch.autograd.grad(loss.square().sum(), (x, weight, bias))) for loss in (ours, theirs)]
    torch.testing.assert_close(*results)


def test_equal_logits_and_skipped_rows(triton_device):
    for device in "cpu", triton_device:
        x, weight = tw.zeros((3, 4), device=device), tw.zeros((8, 4), device=device)
        some, none = (tw.asarray(labels, "int32", device=device) for labels in ([7, -100, -1], [-100] * 3))
        assert float(tw.linear_cross_entropy(x, weight, some)) == pytest.approx(np.log(8))
        assert float(tw.linear_cross_entropy(x, weight, none)) == 0


def test_a_bad_label_raises_once(triton_device, place):
    x, weight, labels = layer(place)
    with pytest.raises(IndexError, match="a label is out of range"):
        tw.to_numpy(tw.linear_cross_entropy(x, weight, labels + 40))
    assert error(tw.linear_cross_entropy(x, weight, labels).detach(), by_torch(x, weight, labels).detach()) < 1e-6


def loss_with_bad_labels(place, reduction, is_compiled):
    """Labels 50 and 60 in a vocabulary of 10, in rows 1 and 4. Row 2 is skipped."""
    x, weight, labels = layer(place, vocabulary=10)
    bias = torch.zeros(10, device=place, requires_grad=True)
    labels[1], labels[2], labels[4] = 50, -100, 60
    op = tw.linear_cross_entropy
    if is_compiled:
        torch.compiler.reset()
        op = torch.compile(op, backend="aot_eager", fullgraph=True)
    return op(x, weight, labels, bias=bias, reduction=reduction), (x, weight, bias)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_bad_labels_give_nan_and_stop_the_backward_pass(reduction, is_compiled, place):
    loss, leaves = loss_with_bad_labels(place, reduction, is_compiled)
    assert math.isnan(loss.sum().item())
    if reduction == "none":
        assert loss.isnan().tolist() == [False, True, False, False, True, False]
    with pytest.raises(IndexError, match="a label is out of range"):
        loss.sum().backward()
    assert all(leaf.grad is None for leaf in leaves)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_backward_pass_ahead_of_the_error_gives_nan(reduction, is_compiled, place, monkeypatch):
    """On a GPU, the host may queue the backward pass before the kernel has met the label."""
    flag = torch.zeros(1, dtype=torch.int32, device=place)
    monkeypatch.setattr(chunks, "fault_flag", lambda _: flag)
    with forced({"triton.cross_entropy_chunks.rows": 4}):
        loss, leaves = loss_with_bad_labels(place, reduction, is_compiled)
        dx, dw, db = torch.autograd.grad(loss.sum(), leaves)
    assert flag.item() == contract.BAD_LABEL.code
    assert dx[[1, 4]].isnan().all() and dx[[0, 2, 3, 5]].isfinite().all()
    assert dw.isnan().all() and db.isnan().all()


def test_a_bad_label_in_the_gemms_epilogue_gives_nan(place, monkeypatch):
    flag = torch.zeros(1, dtype=torch.int32, device=place)
    monkeypatch.setattr(chunks, "fault_flag", lambda _: flag)
    x, weight, labels = layer(place, dtype=torch.bfloat16)
    labels[1], labels[2] = 50, -100
    with forced({"triton.cross_entropy_gemm.enabled": True}):
        loss = tw.linear_cross_entropy(x, weight, labels)
    dx, dw = torch.autograd.grad(loss, (x, weight))
    assert flag.item() == contract.BAD_LABEL.code
    assert loss.isnan() and dw.isnan().all() and dx[1].isnan().all()
    assert dx[2:].isfinite().all() and not dx[2].any()


def test_the_compiled_reference_refuses_a_bad_label():
    x, weight, labels = layer("cpu", vocabulary=10)
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        torch.compile(tw.reference.linear_cross_entropy, backend="aot_eager", fullgraph=True)(x, weight, labels + 50)


def test_a_frozen_weight_gets_no_gradient_buffer(place):
    x, weight, labels = layer(place)
    for is_trained in True, False:
        with Outputs() as outputs:
            (dx,) = torch.autograd.grad(tw.linear_cross_entropy(x, weight.requires_grad_(is_trained), labels), x)
        assert (weight.shape in outputs.shapes) == is_trained
        torch.testing.assert_close(dx, torch.autograd.grad(by_torch(x, weight, labels), x)[0])


def test_many_chunks_lose_no_digits_of_the_weights_gradient(place):
    """Each row adds the same amount. In bfloat16 such a sum drifts."""
    x, weight, _ = layer(place, rows=1, dtype=torch.bfloat16)
    x, labels = x.detach().expand(60, -1), torch.zeros(60, dtype=torch.int64, device=place)
    with forced({"triton.cross_entropy_chunks.rows": 1}):
        (in_chunks,) = torch.autograd.grad(tw.linear_cross_entropy(x, weight, labels), weight)
    (one_row,) = torch.autograd.grad(tw.linear_cross_entropy(x[:1], weight, labels[:1]), weight)
    assert error(in_chunks, one_row.double()) < 1e-3


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_under_a_loss_scale_keeps_small_gradients(reduction, place):
    """The bias makes most probabilities about 1e-8, which is 0 in float16."""
    x, weight, labels = layer(place)
    bias = torch.tensor([18.0] + [0.0] * 39, device=place)
    labels.fill_(1)
    with torch.autocast(place, torch.float16):
        loss = tw.linear_cross_entropy(x, weight, labels, bias=bias, reduction=reduction).mean()
    (dw,) = torch.autograd.grad(65536 * loss, weight)
    (exact,) = torch.autograd.grad(65536 * functional.cross_entropy(x @ weight.T + bias, labels), weight)
    assert (loss.dtype, dw.dtype) == (torch.float32, torch.float32)
    assert 1e-5 < error(dw[2:], exact[2:].double()) < 3e-3


def test_a_second_backward_pass_and_a_second_derivative(place):
    x, weight, labels = layer(place)
    loss = tw.linear_cross_entropy(x, weight, labels)
    first, second = (torch.autograd.grad(3 * loss, (x, weight), create_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    with pytest.raises(tw.UnsupportedError, match="no derivative"):
        first[0].square().sum().backward()


def test_webgpu_names_what_would_work(webgpu):
    x, labels = tw.zeros((2, 4), device=webgpu), tw.zeros((2,), "int32", device=webgpu)
    with pytest.raises(tw.UnsupportedError, match="no webgpu kernel; it takes torch tensors"):
        tw.linear_cross_entropy(x, x, labels)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": np.zeros((5, 3))}, ValueError, "weight must have shape (5, 4), got (5, 3)"),
        ({"weight": np.zeros((0, 4))}, ValueError, "weight must have at least one row"),
        ({"labels": np.zeros(3, int)}, ValueError, "labels must have shape (2,), got (3,)"),
        ({"labels": np.zeros(2)}, TypeError, "labels must be int32 or int64"),
        ({"bias": np.zeros(4)}, ValueError, "bias must have shape (5,)"),
        ({"softcap": 0.0}, ValueError, "softcap must be positive"),
        ({"logit_scale": float("nan")}, ValueError, "logit_scale must be finite"),
        ({"ignore_index": None}, TypeError, "ignore_index must be an integer"),
        ({"reduction": "avg"}, ValueError, "unknown reduction 'avg'"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        tw.linear_cross_entropy(
            **{"x": np.zeros((2, 4)), "weight": np.zeros((5, 4)), "labels": np.zeros(2, int)} | change
        )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("vocabulary", "dtype"), [(128256, torch.bfloat16), (50257, torch.bfloat16), (50257, torch.float16)]
)
def test_a_real_vocabulary_never_holds_all_its_logits(vocabulary, dtype):
    x, weight, labels = layer("cuda", 4100, vocabulary, 64, dtype)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss = tw.linear_cross_entropy(x, weight, labels, reduction="sum")
    ours = loss.detach(), *torch.autograd.grad(loss, (x, weight))
    assert torch.cuda.max_memory_allocated() - before < 4100 * vocabulary * 2
    x, weight = (each.detach().float().requires_grad_() for each in (x, weight))
    loss = functional.cross_entropy(x @ weight.T, labels, reduction="sum")
    for actual, exact in zip(ours, (loss.detach(), *torch.autograd.grad(loss, (x, weight))), strict=True):
        assert error(actual, exact.double()) < torch.finfo(dtype).eps
