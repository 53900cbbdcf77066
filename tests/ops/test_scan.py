"""What the gated delta rule's cases cannot say: isolation, ill-conditioned gradients, and the model's launcher."""

import math

import pytest
import torch

import tilewright as tw
from tilewright.ops.scan import mamba_scan, reference
from tilewright.ops.scan.triton.forward import scan_forward
from tilewright.runtime.triton.launch import intercepted


def operands(tokens, place, heads=(1, 1, 16, 16), dtype=torch.float32):
    key_heads, value_heads, key_dim, value_dim = heads
    torch.manual_seed(0)
    q, k, v = (torch.randn(*tokens, *shape) for shape in [(key_heads, key_dim)] * 2 + [(value_heads, value_dim)])
    log_decay, beta = -0.05 * torch.rand(*tokens, value_heads), torch.rand(*tokens, value_heads)
    return [*(x.to(place, dtype) for x in (q, k / key_dim**0.5, v)), log_decay.to(place), beta.to(place)]


def with_gradients(op, inputs, **options):
    *inputs, initial_state = leaves = [x.detach().requires_grad_() for x in inputs]
    outputs = op(*inputs, initial_state=initial_state, return_state=True, **options)
    torch.manual_seed(1)
    incoming = [torch.randn(x.shape).bfloat16().to(x) for x in outputs]
    return [x.detach() for x in (*outputs, *torch.autograd.grad(outputs, leaves, incoming))]


def relative_error(actual, exact):
    return float((actual.double() - exact).norm() / exact.norm())


def test_nan_stays_in_its_sequence(place):
    offsets, tokens = torch.tensor([0, 5, 9, 14], device=place), [*range(5), *range(9, 14)]
    clean = [*operands((14,), place, dtype=torch.bfloat16), torch.randn(3, 1, 16, 16, device=place)]
    dirty = [x.clone() for x in clean]
    for x in dirty:
        x[slice(5, 9) if len(x) == 14 else 1] = math.nan
    results = (with_gradients(tw.gated_delta_rule, x, offsets=offsets, normalize_qk=True) for x in (dirty, clean))
    for actual, expected in zip(*results, strict=True):
        others = tokens if len(actual) == 14 else [0, 2]
        assert actual.isnan().any()
        assert torch.equal(actual[others], expected[others])


@pytest.mark.parametrize(
    ("dtype", "normalize_qk"), [(torch.bfloat16, True), (torch.bfloat16, False), (torch.float16, True)]
)
def test_one_repeated_key_with_beta_up_to_two(dtype, normalize_qk, place):
    """The worst case: no entry of a chunk's inverse is small, so the roundings of all its 64 tokens add up."""
    q, k, v, log_decay, beta = operands((1, 100), place, dtype=dtype)
    k = torch.nn.functional.normalize(k[:, :1].float(), dim=-1).to(dtype).expand(k.shape)
    inputs = [q, k, v, 0 * log_decay, 1 + beta, torch.randn(1, 1, 16, 16, device=place)]
    actual = with_gradients(tw.gated_delta_rule, inputs, normalize_qk=normalize_qk)
    exact = with_gradients(tw.reference.gated_delta_rule, [x.double() for x in inputs], normalize_qk=normalize_qk)
    errors = [relative_error(*pair) / torch.finfo(dtype).eps for pair in zip(actual, exact, strict=True)]
    assert max(errors) < math.sqrt(64)


@pytest.mark.gpu
@pytest.mark.parametrize("is_packed", [False, True])
def test_many_programs_give_the_same_bits_each_time(is_packed):
    """Few programs hid a fault of Triton 3.9's wgmma kernels."""
    offsets = torch.tensor([3, 3, 4, 74, 76, 76, 77, 141, 400], device="cuda") if is_packed else None
    inputs = operands((411,) if is_packed else (1, 411), "cuda", (16, 32, 128, 128), torch.bfloat16)
    inputs.append(torch.randn(8 if is_packed else 1, 32, 128, 128, device="cuda"))
    options = {"offsets": offsets, "normalize_qk": True}
    first, *later = (with_gradients(tw.gated_delta_rule, inputs, **options) for _ in range(6))
    exact = with_gradients(tw.reference.gated_delta_rule, [x.double() for x in inputs], **options)
    errors = [relative_error(*pair) for pair in zip(first, exact, strict=True)]
    assert all(error < torch.finfo(torch.bfloat16).eps for error in errors), errors
    torch.testing.assert_close(later, [first] * len(later), rtol=0, atol=0)


def test_the_gradient_of_the_state_alone(place):
    inputs = [x.requires_grad_() for x in operands((1, 5), place)]
    actual, expected = (
        torch.autograd.grad(op(*inputs, return_state=True)[1].sum(), inputs, materialize_grads=True)
        for op in (tw.gated_delta_rule, tw.reference.gated_delta_rule)
    )
    torch.testing.assert_close(actual, expected)


def test_one_token_takes_one_launch(place):
    launches = []
    with intercepted(lambda *launch: launches.append(launch)):
        tw.gated_delta_rule(*operands((3, 1), place), return_state=True, normalize_qk=True)
    assert len(launches) == 1


def expected_of_pool(inputs, pool, slots, offsets, corrects, tiled_heads):
    q, k, v, log_decay, beta = (x.double() for x in inputs)
    q, k = (reference.for_value_heads(x, v.shape[-2], tiled_heads) for x in (q, k))
    initial = torch.where(slots[0, :, None, None, None] < 0, 0, pool[slots[0]].double())
    out, final = reference.scan(0.5 * q, k, v, log_decay, beta, initial, offsets, corrects=corrects)
    pool, is_kept = pool.double(), slots[1] >= 0
    pool[slots[1, is_kept]] = final[is_kept]
    for index in (~is_kept).nonzero()[:, 0].tolist():
        out[index if offsets is None else slice(*offsets[index : index + 2])] = 0
    return out, pool


def as_column_slices(inputs):
    q, k, v, *gates = inputs
    columns = [x.flatten(-2) for x in (q, k, v)]
    slices = torch.cat(columns, -1).split([x.shape[-1] for x in columns], -1)
    return [*(x.unflatten(-1, like.shape[-2:]) for x, like in zip(slices, (q, k, v), strict=True)), *gates]


GPU = pytest.mark.gpu


@pytest.mark.parametrize(
    ("heads", "dtype", "corrects", "tiled_heads"),
    [
        ((2, 4, 16, 8), torch.float32, True, True),
        ((1, 2, 16, 16), torch.bfloat16, False, False),
        pytest.param((16, 32, 128, 128), torch.bfloat16, True, True, marks=GPU),
        pytest.param((8, 128, 128, 64), torch.bfloat16, False, False, marks=GPU),
        pytest.param((1, 48, 128, 64), torch.float16, False, False, marks=GPU),
    ],
)
def test_a_step_of_a_model_updates_its_pool_in_place(heads, dtype, corrects, tiled_heads, place):
    """Its sequences are a decode, a copy, a long prompt, a fork of the copy's source, and padding of three lengths."""
    inputs = as_column_slices(operands((82,), place, heads, dtype))
    offsets = torch.tensor([2, 3, 3, 73, 76, 78, 79, 79], device=place)
    slots = torch.tensor([[0, 1, -1, 1, 1, 1, -1], [0, 2, 3, 4, -1, -1, -1]], dtype=torch.int32, device=place)
    pool = torch.randn(6, *heads[1:], device=place)
    exact_out, exact_pool = expected_of_pool(inputs, pool, slots, offsets, corrects, tiled_heads)
    out = scan_forward(
        *inputs, scale=0.5, initial=pool, final=pool, slots=slots, offsets=offsets, corrects=corrects,
        tiled_heads=tiled_heads,
    )  # fmt: skip
    limit = 4 * torch.finfo(dtype).eps if dtype == torch.float32 else torch.finfo(dtype).eps
    assert relative_error(out, exact_out) < limit
    assert max(map(relative_error, pool, exact_pool)) < limit
    assert not out[[0, 1, *range(76, 82)]].any()
    assert torch.equal(pool[[1, 2, 5]].double(), exact_pool[[1, 2, 5]])


@pytest.mark.parametrize("length", [1, 3])
def test_a_dense_batch_with_slots(length, place):
    inputs, pool = operands((3, length), place), torch.randn(3, 1, 16, 16, device=place)
    slots = torch.tensor([[2, 0, -1], [2, -1, 1]], device=place)
    expected = expected_of_pool(inputs, pool, slots, None, True, False)
    out = scan_forward(*inputs, scale=0.5, initial=pool, final=pool, slots=slots)
    torch.testing.assert_close((out, pool), tuple(x.float() for x in expected))


@pytest.mark.parametrize(
    ("offsets", "slots", "message", "spoiled"),
    [
        ([0, 1, 4, 6], [[3, 1, 2], [0, -2, 2]], "slot", 4),
        ([0, 1, 4, 6], [[0, 2**32, 2], [3, 1, 2]], "slot", 4),
        ([0, 4, 1, 6], [[0, 1, 2], [0, 1, 2]], "offsets", 6),
    ],
)
def test_a_bad_index_gives_nan_and_writes_no_state(offsets, slots, message, spoiled, place, triton_device):
    before = torch.randn(3, 1, 16, 16, device=place)
    pool, offsets, slots = before.clone(), torch.tensor(offsets, device=place), torch.tensor(slots, device=place)
    out = scan_forward(*operands((6,), place), scale=1.0, initial=pool, final=pool, slots=slots, offsets=offsets)
    with pytest.raises(IndexError, match=message):
        tw.synchronize(triton_device)
    assert out[:spoiled].isnan().all()
    assert out[spoiled:].isfinite().all()
    assert [torch.equal(*pair) for pair in zip(pool, before, strict=True)] == [True, True, spoiled == 6]


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gradients_of_mambas_scan(dtype, is_packed, place):
    offsets = torch.tensor([0, 1, 1, 71, 80], device=place) if is_packed else None
    heads = (2, 4, 128, 64) if place == "cuda" else (1, 2, 16, 16)
    inputs = operands((80,) if is_packed else (1, 80), place, heads, dtype)[:4]
    inputs.append(torch.randn(4 if is_packed else 1, *heads[1:], device=place))

    def exact_scan(q, k, v, log_decay, initial_state, return_state, offsets):
        arrays = q, k, v, log_decay, torch.ones_like(log_decay), initial_state, offsets
        return reference.delta_rule(*arrays, 1.0, False, return_state, corrects=False)

    actual = with_gradients(mamba_scan, inputs, offsets=offsets)
    exact = with_gradients(exact_scan, [x.double() for x in inputs], offsets=offsets)
    assert max(relative_error(*pair) for pair in zip(actual, exact, strict=True)) < 4 * torch.finfo(dtype).eps
