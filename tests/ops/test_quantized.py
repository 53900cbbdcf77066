import gguf
import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.ops._common.quantized_data import random_rows
from tilewright.quant import encoding
from tilewright.quant.weight import Rows
from tilewright.runtime.rules import forced
from tilewright.spec import dtype_of

ASKED = ("q8_0", "q4_0", "q4_k")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def relative_error(actual, expected):
    return np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected.astype(np.float64))


def gguf_type(name):
    return gguf.GGMLQuantizationType[name.upper()]


@pytest.mark.parametrize(("name", "width"), [("q8_0", 96), ("q4_0", 96), ("q5_0", 96)])
def test_error_is_no_more_than_the_gguf_packages(name, width):
    weight = 0.02 * normal(200, width)
    ours = tw.quantize(weight, "q4_k" if name == "q5_0" else name)
    theirs = gguf.dequantize(gguf.quantize(weight, gguf_type(name)), gguf_type(name))
    assert ours.format == name
    assert relative_error(ours.dequantize(), weight) <= 1.002 * relative_error(theirs, weight)


def test_q4_k_error_is_no_more_than_llama_cpps():
    """Its `quantize_row_q4_K_ref` gives 0.07137 on these values."""
    weight = 0.02 * normal(256, 4096)
    packed = tw.quantize(weight, "q4_k")
    assert (packed.format, packed.shape, packed.nbytes) == ("q4_k", (256, 4096), 256 * 16 * 148)
    assert relative_error(packed.dequantize(), weight) <= 0.07137


@pytest.mark.parametrize("name", ASKED)
@pytest.mark.parametrize(
    "weight",
    [np.abs(normal(2, 256)) + 1, -np.abs(normal(2, 256)) - 1, np.full((2, 256), -3.0), 1e-5 * normal(2, 256)],
    ids=["positive", "negative", "constant", "subnormal scales"],
)
def test_awkward_values(name, weight):
    assert relative_error(tw.quantize(weight, name).dequantize(), weight) < (0.01 if name == "q8_0" else 0.1)


@pytest.mark.parametrize("name", ASKED)
def test_zeros_stay_zeros(name):
    weight = normal(2, 256)
    weight[0] = weight[1, 32:64] = 0
    decoded = tw.quantize(weight, name).dequantize()
    assert not decoded[weight == 0].any()
    assert np.isfinite(decoded).all()


def test_a_stack_in_pieces_stays_on_its_device_with_its_dtype(device, monkeypatch):
    stack = tw.asarray(normal(2, 5, 64), "bfloat16", device=device)
    expected = [tw.quantize(matrix, "q8_0").dequantize() for matrix in tw.to_numpy(stack)]
    monkeypatch.setattr("tilewright.quant.quantize._WEIGHTS_READ_AT_ONCE", 3 * 64)
    monkeypatch.setattr(encoding, "_WEIGHTS_AT_ONCE", 2 * 64)
    packed = tw.quantize(stack, "q8_0")
    assert (packed.device, packed.shape, dtype_of(packed)) == (stack.device, (2, 5, 64), "bfloat16")
    np.testing.assert_array_equal(tw.to_numpy(packed.dequantize()), np.stack(expected))


def test_a_transposed_parameter():
    weight = torch.nn.Parameter(torch.from_numpy(normal(64, 3))).T
    expected = tw.quantize(normal(64, 3).T.copy(), "q4_0").dequantize()
    np.testing.assert_array_equal(tw.quantize(weight, "q4_0").dequantize(), expected)


def with_last(value):
    return np.append(normal(511), np.float32(value)).reshape(2, 256)


@pytest.mark.parametrize(
    ("weight", "name", "error", "message"),
    [
        (normal(2, 32), "q3_k", ValueError, "unknown format 'q3_k'; choose from q8_0, q4_0, q4_k"),
        (normal(2, 32), ["q4_k"], ValueError, "unknown format"),
        (normal(2, 48), "q4_k", ValueError, "no format fits a width of 48"),
        (normal(2, 0), "q8_0", ValueError, "no format fits a width of 0"),
        (normal(32), "q8_0", ValueError, r"\(out, in\) or \(experts, out, in\), got \(32,\)"),
        (np.ones((2, 32), np.int32), "q8_0", TypeError, "got int32"),
        ([[0.0] * 32], "q8_0", TypeError, "got list"),
        (tw.quantize(normal(2, 32), "q4_0"), "q8_0", TypeError, "is q4_0 already"),
        *((with_last(value), name, ValueError, "NaN or an infinity") for name in ASKED for value in (np.nan, -np.inf)),
        *((with_last(value), name, ValueError, "too large for " + name) for name in ASKED for value in (1e8, -3e38)),
    ],
)
def test_bad_input_is_refused(weight, name, error, message):
    with pytest.raises(error, match=message):
        tw.quantize(weight, name)


def test_an_empty_table_checks_its_indices(triton_device):
    table = tw.quantize(tw.zeros((0, 32), device=triton_device), "q8_0")
    assert not tw.gather_rows(table, tw.asarray([-1], device=triton_device)).any()
    with pytest.raises(IndexError):
        tw.to_numpy(tw.gather_rows(table, tw.asarray([0], device=triton_device)))


def test_a_bad_index_makes_only_its_row_nan(kernel_device):
    parts = [tw.quantize(tw.asarray(normal(2, 32), device=kernel_device), name).parts[0] for name in ("q8_0", "q4_0")]
    table = tw.Quantized(tuple(parts), (4, 32), "float32")
    expected = tw.to_numpy(table.dequantize())[[3, 0, 0, 0, 1]]
    expected[1], expected[2:4] = 0, np.nan
    rows = tw.gather_rows(table, tw.asarray([3, -1, 4, -2, 1], device=kernel_device))
    with pytest.raises(IndexError):
        tw.synchronize(kernel_device)
    np.testing.assert_array_equal(tw.to_numpy(rows), expected)


@pytest.mark.parametrize("ops", [tw, tw.reference], ids=["kernels", "reference"])
@pytest.mark.parametrize("slab_bytes", [1 << 20, 8192, 1500])
def test_a_backward_pass_keeps_no_dense_copy_and_gives_the_same_gradients(ops, slab_bytes, place):
    def packed(format, *shape):
        return tw.quantize(torch.from_numpy(0.2 * normal(*shape, seed=sum(shape))).to(place), format)

    def mixed(*shape):
        halves = [packed(format, *shape[:-2], shape[-2] // 2, 32).parts[0] for format in ("q8_0", "q4_0")]
        return tw.Quantized(tuple(halves), shape, "float32")

    matrices = mixed(3, 64, 32), packed("q8_0", 3, 32, 32), mixed(64, 32), packed("q4_0", 41, 32)
    experts, offsets = torch.tensor([[2], [0], [1]], device=place), torch.tensor([0, 1, 1, 2], device=place)

    def gradients(gate_up, down, gated, head):
        x, weights = (torch.from_numpy(normal(3, size)).to(place).requires_grad_() for size in (32, 1))
        saved, bias = [], torch.from_numpy(normal(3, 64)).to(place)
        with torch.autograd.graph.saved_tensors_hooks(lambda y: saved.append(y) or y, lambda y: y):
            y = ops.moe(x, gate_up, down, experts, weights, gate_up_bias=bias) + ops.grouped_linear(x, down, offsets)
            y = ops.linear(y, gated, activation="silu", gated=True, residual=x)
            loss = ops.linear_cross_entropy(y, head, offsets[1:])
        return torch.autograd.grad(loss, (x, weights)), max(y.numel() for y in saved if y.is_floating_point())

    with forced({"slabs.max_bytes": slab_bytes, "slabs.row_alignment": 1}):
        ours, largest = gradients(*matrices)
    dense, their_largest = gradients(*(matrix.dequantize() for matrix in matrices))
    torch.testing.assert_close(ours, dense)
    assert largest < 32 * 32 <= their_largest


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["q4_k", "q8_0"])
def test_a_recorded_step_follows_its_routes(name):
    shapes = (8, 1536, 2048), (8, 2048, 768)
    stacks = [tw.quantize(tw.asarray(0.03 * normal(*shape), "bfloat16", device="cuda"), name) for shape in shapes]
    x, weights = tw.asarray(normal(1, 2048), "bfloat16", device="cuda"), tw.asarray(normal(1, 2), device="cuda")
    experts = tw.asarray([[0, 1]], device="cuda")
    step = tw.record(lambda x: tw.moe(x, *stacks, experts, weights), x)
    experts.copy_(torch.tensor([[7, 3]]))
    expected = tw.reference.moe(x.float(), *stacks, experts, weights)
    assert relative_error(tw.to_numpy(step()), tw.to_numpy(expected)) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 2, 16, 32, 64, 130, 600, 2100])
@pytest.mark.parametrize(("name", "n", "k"), [("q4_k", 28672, 4096), ("q6_k", 4096, 14336), ("q5_0", 13824, 1152)])
def test_a_real_layers_shapes(name, n, k, rows):
    """They reach the launch rules that small cases do not."""
    words, format = random_rows(name, 509, k)
    words = tw.asarray(words.values(np.random.default_rng(0)), device="cuda").repeat(n // 509 + 1, 1)[:n]
    weight = tw.Quantized((Rows(words, format),), (n, k), "bfloat16")
    x, bias = (tw.asarray(normal(*shape), "bfloat16", device="cuda") for shape in ((rows, k), (n,)))
    options = {"gated": n > k, "activation": "silu", "out_dtype": "float32"}
    expected = tw.reference.linear(x, weight.dequantize("float32"), bias, **options)
    assert (tw.linear(x, weight, bias, **options) - expected).abs().max() < 0.01 * expected.abs().max()


@pytest.mark.parametrize("gated", [False, True])
def test_a_long_prompt_takes_the_weight_in_slabs(gated, triton_device, monkeypatch):
    monkeypatch.setattr("tilewright.ops.linear.triton.quantized._GEMM_ROWS", 2)
    for name, value in {"_SLAB_BYTES": 6 * 32 * 4, "_SLAB_ALIGNMENT": 2}.items():
        monkeypatch.setattr(f"tilewright.ops.linear.triton.binding.{name}", value)
    sizes = {"q8_0": 14} if gated else {"q8_0": 5, "q4_0": 9}
    parts = [tw.quantize(tw.asarray(normal(rows, 32), device=triton_device), name) for name, rows in sizes.items()]
    weight = tw.Quantized(tuple(each.parts[0] for each in parts), (14, 32), "float32")
    x, bias, residual = (
        tw.asarray(normal(*shape, seed=1), device=triton_device) for shape in ((3, 32), (14,), (3, 7 if gated else 14))
    )
    options = {"gated": gated, "activation": "silu", "scale": 0.5, "residual": residual}
    expected = tw.reference.linear(x, weight, bias, **options)
    torch.testing.assert_close(tw.linear(x, weight, bias, **options), expected, rtol=1e-5, atol=1e-4)
    # A CPU's autocast refuses some ops on 16-bit arrays of the dtype that it does not use.
    with torch.autocast(x.device.type, torch.bfloat16):
        narrow = tw.linear(x, weight, bias.half(), **options)
    torch.testing.assert_close(narrow.float(), expected, rtol=0, atol=0.03 * expected.abs().max().item())


@pytest.mark.parametrize(("name", "run"), [("fp8", 384), ("fp8_g128", 128)])
def test_fp8_activations_are_rounded_after_the_norm_and_only_if_asked(name, run, place):
    words, format = random_rows(name, 24, 384)
    part = Rows(torch.from_numpy(words.values(np.random.default_rng(0))).to(place), format)
    asking, silent = (tw.Quantized((part,), (24, 384), "bfloat16", asks) for asks in (True, False))
    x, gain = (torch.from_numpy(normal(*shape)).to(place).bfloat16() for shape in ((70, 384), (384,)))
    x[3] = 0
    normed = tw.reference.rms_norm(x.float(), gain.float(), eps=1e-5).reshape(70, -1, run)
    scales = normed.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    rounded = (normed / scales).to(torch.float8_e4m3fn).float() * scales

    def error(weight, inputs, rows):
        y = tw.linear(x[:rows], weight, norm=tw.Norm(gain, 1e-5), out_dtype="float32")
        return relative_error(tw.to_numpy(y), tw.to_numpy(inputs[:rows].flatten(1) @ weight.dequantize("float32").T))

    has_fp8 = not x.is_cuda or torch.cuda.get_device_capability() >= (8, 9)
    assert error(asking, rounded if has_fp8 else normed, 70) < 0.006
    assert max(error(asking, normed, 4), error(silent, normed, 70)) < 0.006
    assert relative_error(tw.to_numpy(rounded), tw.to_numpy(normed)) > 0.02


@pytest.mark.parametrize("name", ["fp8", "fp8_g128"])
def test_fp8_activations_that_are_not_finite_spoil_their_own_rows(name, place):
    words, format = random_rows(name, 6, 160)
    part = Rows(torch.from_numpy(words.values(np.random.default_rng(0))).to(place), format)
    x = torch.from_numpy(normal(40, 160)).to(place).bfloat16()
    x[3, 7], x[39, -1] = torch.nan, -torch.inf
    y = tw.linear(x, tw.Quantized((part,), (6, 160), "bfloat16", True))
    assert torch.equal(y.isfinite(), x.isfinite().all(1, keepdim=True).expand_as(y))


@pytest.mark.filterwarnings("error:Dynamo")
def test_a_packed_weights_gradient_compiles_whole(place):
    weight = tw.quantize(torch.from_numpy(normal(64, 32)).to(place), "q8_0")
    x = torch.from_numpy(normal(3, 32)).to(place).requires_grad_()
    compiled = torch.compile(lambda x: tw.linear(x, weight), fullgraph=True, backend="aot_eager")
    (gradient,) = torch.autograd.grad(compiled(x).sum(), x)
    torch.testing.assert_close(gradient, weight.dequantize().sum(0).expand(3, -1))
