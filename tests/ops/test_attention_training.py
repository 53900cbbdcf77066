import math
from unittest import mock

import pytest
import torch

import tilewright as tw
from tilewright.ops.attention.triton import backward, config
from tilewright.runtime.rules import forced
from tilewright.runtime.torch_faults import Flag
from tilewright.runtime.triton.launch import launch, target_of


def operands(place, queries, keys, heads=2, kv_heads=1, dim=16, dtype=torch.float16):
    """q, k and v, whose leading axes are `queries` and `keys`."""
    generator = torch.Generator().manual_seed(0)
    shapes = (*queries, heads, dim), (*keys, kv_heads, dim), (*keys, kv_heads, dim)
    return [torch.randn(shape, generator=generator).to(place, dtype).requires_grad_() for shape in shapes]


def offsets(place, *bounds):
    return torch.tensor(bounds, dtype=torch.int32, device=place)


def gradients(results, leaves):
    """Of a fixed loss on every result."""
    generator = torch.Generator().manual_seed(1)
    results = results if isinstance(results, tuple) else (results,)
    incoming = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in results]
    return torch.autograd.grad(results, leaves, incoming)


def assert_near(actual, expected, share):
    """Within a share of the largest value."""
    for x, y in zip(actual, expected, strict=True):
        torch.testing.assert_close(x.float(), y.float(), rtol=0, atol=share * y.abs().max().item())


def test_the_reference_s_gradients_against_finite_differences():
    leaves = [*operands("cpu", (5,), (6,), dim=2, dtype=torch.float64), torch.randn(2).double().requires_grad_()]
    packing = offsets("cpu", 0, 2, 5), offsets("cpu", 1, 2, 6), 3, 4

    def attend(q, k, v, sinks):
        return tw.reference.attention_packed(
            q, k, v, *packing, causal=True, window=2, softcap=2.0, sinks=sinks, return_lse=True
        )

    assert torch.autograd.gradcheck(attend, leaves, fast_mode=True)


def test_the_packed_reference_against_torch():
    q, k, v = operands("cpu", (9,), (9,), heads=4, kv_heads=2, dtype=torch.float64)
    bounds, sequence = offsets("cpu", 0, 4, 4, 9), torch.tensor([0] * 4 + [2] * 5)
    mask = (sequence[:, None] == sequence).tril()
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in (q, k, v)), attn_mask=mask, enable_gqa=True
    )
    out = tw.reference.attention_packed(q, k, v, bounds, bounds, 5, 5, causal=True)
    torch.testing.assert_close(out, expected.transpose(0, 1))


@pytest.mark.parametrize("merge", ["merge_attention", "merge_partials"])
def test_attention_in_parts_trains_as_the_whole_does(place, merge):
    q, k, v = operands(place, (1, 5), (1, 20), dtype=torch.float32)
    sinks = torch.tensor([0.5, -1.0], device=place, requires_grad=True)
    parts = [
        tw.attention(q, k[:, keys], v[:, keys], sinks=sink, return_lse=True)
        for keys, sink in ((slice(7), sinks), (slice(0), None), (slice(7, 20), None))
    ]
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    if merge == "merge_attention":
        merged = tw.merge_attention(outs, lses)
    else:
        merged = tw.merge_partials(outs * lses.exp()[..., None], torch.zeros_like(lses), lses.exp())
    whole = tw.reference.attention(q, k, v, sinks=sinks, return_lse=True)
    assert_near(gradients(merged, (q, k, v, sinks)), gradients(whole, (q, k, v, sinks)), 1e-5)


@pytest.mark.parametrize("merge", ["merge_attention", "merge_partials"])
def test_a_part_that_outweighs_the_rest_keeps_the_digits_of_its_gradient(place, merge):
    generator = torch.Generator().manual_seed(0)
    accs, dout = torch.randn(3, 3, 64, generator=generator), torch.randn(3, 64, generator=generator)
    results = []
    for ops, where, dtype in (tw, place, torch.float32), (tw.reference, "cpu", torch.float64):
        maxes = (12 * torch.eye(3)).to(where, dtype).requires_grad_()
        sums = [torch.full_like(maxes, 1.5)] * (merge == "merge_partials")
        out, _ = getattr(ops, merge)(accs.to(maxes), maxes, *sums)
        results.append([x.cpu() for x in torch.autograd.grad(out, maxes, dout.to(out))])
    assert_near(*results, 1e-5)


def test_a_lone_key_s_gradients_in_float32(place):
    """dout·v and dout·out cancel. They are summed in different orders, so a few ULP of their terms are left."""
    q, k, v = operands(place, (1, 4), (1, 1), dim=64, dtype=torch.float32)
    dq, dk, dv = gradients(tw.attention(q, k, v), (q, k, v))
    assert max(dq.abs().max(), dk.abs().max()) < 1e-5
    assert_near([dv], gradients(tw.reference.attention(q, k, v), (v,)), 1e-6)


@pytest.mark.parametrize("attend", [tw.attention, tw.reference.attention], ids=["kernels", "reference"])
@pytest.mark.parametrize("with_nan", ["q", "k", "v"])
def test_nan_stays_behind_the_mask_in_backward(place, attend, with_nan):
    """With a window of 4, token 30 meets only tokens 27 to 33."""
    clean = operands(place, (1, 70), (1, 70), heads=1)
    dirty = [x.detach().clone() for x in clean]
    dirty["qkv".index(with_nan)][0, 30] = math.nan
    dirty = [x.requires_grad_() for x in dirty]
    far = [*range(27), *range(34, 70)]
    actual, expected = (gradients(attend(*qkv, causal=True, window=4), qkv) for qkv in (dirty, clean))
    assert_near([x[:, far] for x in actual], [x[:, far] for x in expected], 2e-3)
    assert with_nan == "v" or actual["qk".index(with_nan)][0, 30].isnan().all()


def test_an_infinite_incoming_gradient_reaches_its_own_keys_only(place):
    """A loss scaler must see the overflow."""
    q, k, v = operands(place, (1, 70), (1, 70), heads=1)
    incoming = torch.ones_like(q)
    incoming[0, 30] = math.inf
    results = torch.autograd.grad(tw.attention(q, k, v, causal=True, window=4), (q, k, v), incoming)
    with_nan = [(~x.isfinite()).flatten(2).any(2)[0].nonzero().flatten().tolist() for x in results]
    assert with_nan == [[30], [27, 28, 29, 30], [27, 28, 29, 30]]


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_bad_length_or_offset_gives_nan_gradients(place, is_packed):
    """The op is called as a captured graph would run it, with no check of the fault flag in between."""
    q, k, v = (x.detach() for x in operands(place, (2, 9), (2, 9)))
    out, lse = tw.attention(q, k, v, return_lse=True)
    arrays, ranges = (out, lse, out, lse, q, k, v), (None, offsets(place, 9, 10), None, None, None)
    if is_packed:
        arrays, ranges = [x.flatten(0, 1) for x in arrays], (None, None, None, *[offsets(place, 0, 9, 19)] * 2)
    with mock.patch.object(Flag, "raise_if_set"):
        results = torch.ops.tilewright.attention_backward(*arrays, None, *ranges, False, None, None, 0.25, 18, 18)
    with pytest.raises(IndexError, match="out of range"):
        tw.synchronize()
    for x in results:
        first, second = x.view(2, -1).isnan()
        assert second.all() and (first == is_packed).all()


def test_a_loss_on_the_lse_alone(place):
    leaves = operands(place, (1, 5), (1, 9), dtype=torch.float32)
    actual, expected = (
        gradients(attend(*leaves, return_lse=True)[1], leaves[:2]) for attend in (tw.attention, tw.reference.attention)
    )
    assert_near(actual, expected, 1e-5)


def test_a_plain_sum_of_one_tensor_used_three_times(place):
    (x, *_) = operands(place, (1, 9), (1, 9))
    actual, expected = (
        torch.autograd.grad(attend(x, x, x, causal=True).sum(), x) for attend in (tw.attention, tw.reference.attention)
    )
    assert_near(actual, expected, 3e-3)


def test_autocast_gives_float32_leaves_their_gradients(place):
    leaves, bounds = operands(place, (9,), (9,), dtype=torch.float32), offsets(place, 0, 4, 9)
    with torch.autocast(place, torch.float16):
        out = tw.attention_packed(*leaves, bounds, bounds, 5, 5)
    actual = gradients(out, leaves)
    assert out.dtype == torch.float16 and {x.dtype for x in actual} == {torch.float32}
    assert_near(actual, gradients(tw.reference.attention_packed(*leaves, bounds, bounds, 5, 5), leaves), 3e-3)


def test_second_derivatives_raise(place):
    q, k, v = operands(place, (1, 3), (1, 3))
    for out in tw.attention(q, k, v), tw.merge_attention(q, q[..., 0])[0]:
        (dq,) = torch.autograd.grad(out.sum(), q, create_graph=True)
        with pytest.raises(tw.UnsupportedError, match="backward has no derivative"):
            dq.sum().backward()


def test_backward_through_pages_raises(place):
    q, k, v = operands(place, (1, 1), (2, 4))
    out = tw.attention(q, k, v, block_table=offsets(place, 1, 0)[None], kv_len=offsets(place, 6))
    with pytest.raises(tw.UnsupportedError, match="no derivative with a block_table"):
        out.sum().backward()


@pytest.mark.parametrize(
    "name", ["attention", "attention_packed", "attention_backward", "merge_attention", "merge_attention_backward"]
)
def test_opcheck(place, name):
    q, k, v = operands(place, (1, 3), (1, 4))
    sinks, options = torch.zeros(2, device=place, requires_grad=True), (True, None, None, 0.25)
    out, lse = (x.detach() for x in tw.attention(q, k, v, causal=True, sinks=sinks, return_lse=True))
    bounds, constants = offsets(place, 0, 3), [x.detach() for x in (q, k, v, sinks)]
    arguments = {
        "attention": (q, k, v, sinks, None, offsets(place, 4), None, None, *options, None),
        "attention_packed": (*operands(place, (3,), (3,)), None, bounds, bounds, 3, 3, *options),
        "attention_backward": (out, lse, out, lse, *constants, None, None, None, None, None, *options, 0, 0),
        "merge_attention": (q, lse.clone().requires_grad_(), None),
        "merge_attention_backward": (out[0], lse[0], out, lse, lse.exp()),
    }
    torch.library.opcheck(getattr(torch.ops.tilewright, name).default, arguments[name])


def test_one_compiled_graph_serves_every_length(place):
    torch.compiler.reset()

    def attend(q, k, v, bounds, longest):
        return tw.attention_packed(q, k, v, bounds, bounds, longest, longest, causal=True, scale=0.3)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for total, stance in (9, "default"), (12, "fail_on_recompile"):
        leaves, bounds = operands(place, (total,), (total,)), offsets(place, 0, 4, total)
        with torch.compiler.set_stance(stance):
            actual = gradients(compiled(*leaves, bounds, total - 4), leaves)
        assert_near(actual, gradients(attend(*leaves, bounds, total - 4), leaves), 0)


@pytest.mark.gpu
def test_a_captured_training_step_follows_new_offsets():
    leaves = operands("cuda", (3000,), (3000,), 8, 2, 64, torch.bfloat16)
    bounds, incoming = offsets("cuda", 0, 1000, 2000, 3000), torch.randn_like(leaves[0])

    def step():
        out = tw.attention_packed(*leaves, bounds, bounds, 3000, 3000, causal=True)
        return out.detach(), *torch.autograd.grad(out, leaves, incoming)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    bounds.copy_(offsets("cuda", 0, 0, 2771, 2900))
    graph.replay()
    assert_near(captured, step(), 0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dim", "options"), [(64, {}), (128, {}), (256, {}), (128, {"window": 700, "softcap": 3.0})], ids=str
)
def test_real_sizes_repeat_and_match_the_reference(dim, options):
    leaves = operands("cuda", (5, 2000), (5, 2100), 16, 8, dim, torch.bfloat16)
    options = options | {"causal": True, "kv_start": offsets("cuda", 0, 1, 333, 64, 2050)}
    first, second = (gradients(tw.attention(*leaves, **options), leaves) for _ in range(2))
    assert_near(first, second, 0)
    wide = [x.detach().float().requires_grad_() for x in leaves]
    assert_near(first, gradients(tw.reference.attention(*wide, **options), wide), 0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_the_hopper_backward_needs_no_second_try_and_no_sm_of_its_own(dim):
    """Wrong NaNs would only be slow, and a term added out of turn would only change the last bits."""
    if not config.hopper_config(128, 2, target_of(torch.device("cuda"))).enabled:
        pytest.skip("needs Hopper")
    leaves, flags = operands("cuda", (1, 4000), (1, 4000), 16, 8, dim, torch.bfloat16), []

    def watched(kernel, programs, *args, **constants):
        if kernel is backward.attention_dkdv:
            flags.append(args[kernel.arg_names.index("redo")][0].item())
        launch(kernel, programs, *args, **constants)

    out, results = tw.attention(*leaves, causal=True), []
    for sms in 3, 100, 400:
        settings = {"triton.target.num_sms": sms, "triton.attention_hopper_backward.is_worthwhile": True}
        with forced(settings), mock.patch.object(backward, "launch", watched):
            results.append(torch.autograd.grad(out, leaves, leaves[0].detach(), retain_graph=True))
    assert len(flags) >= 3 and not any(flags)
    assert_near(results[0] + results[1], results[2] * 2, 0)


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "window"), [(64, None), (128, None), (256, None), (128, 300)])
def test_right_padding_at_real_sizes(dim, window):
    leaves = operands("cuda", (5, 1500), (5, 1500), 16, 8, dim, torch.bfloat16)
    ranges = {"kv_start": offsets("cuda", 0, 0, 333, 0, 0), "kv_len": offsets("cuda", 1500, 1024, 777, 90, 0)}
    options = ranges | {"q_start": offsets("cuda", 0, 0, 0, 0, 0), "causal": True, "window": window}
    actual = gradients(tw.attention(*leaves, **options), leaves)
    wide = [x.detach().float().requires_grad_() for x in leaves]
    assert_near(actual, gradients(tw.reference.attention(*wide, **options), wide), 0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_the_nan_safe_loops_at_real_sizes(dim):
    """They are the last to use the tiles that stay in registers, which ptxas has been seen to overwrite."""
    clean = operands("cuda", (1, 900), (1, 900), 16, 8, dim, torch.bfloat16)
    dirty = [x.detach().clone() for x in clean]
    dirty[2][0, 450] = math.nan
    results = []
    for leaves in ([x.requires_grad_() for x in dirty], clean):
        out = tw.attention(*leaves, causal=True, window=200)
        dq, dk, dv = gradients(out, leaves)
        results.append([out[:, :450], out[:, 650:], dq[:, :450], dq[:, 650:], dk[:, :250], dk[:, 650:], dv[:, 650:]])
    assert_near(*results, 0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [37, 128])
def test_float32_keeps_its_digits_at_real_sizes(dim):
    leaves = operands("cuda", (3, 701), (3, 903), 8, 2, dim, torch.float32)
    wide = [x.detach().double().requires_grad_() for x in leaves]
    out, expected = tw.attention(*leaves, causal=True), tw.reference.attention(*wide, causal=True)
    assert_near((out, *gradients(out, leaves)), (expected, *gradients(expected, wide)), 5e-6)


@pytest.mark.gpu
def test_real_packed_sizes_match_the_reference():
    leaves = operands("cuda", (4000,), (4000,), 8, 2, 64, torch.bfloat16)
    bounds = offsets("cuda", *range(300), 1000, 1001, 2345, *[3900] * 3000)
    wide = [x.detach().float().requires_grad_() for x in leaves]
    out = tw.attention_packed(*leaves, bounds, bounds, 4000, 4000, causal=True)
    expected = tw.reference.attention_packed(*wide, bounds, bounds, 4000, 4000, causal=True)
    assert_near((out, *gradients(out, leaves)), (expected, *gradients(expected, wide)), 0.01)


@pytest.mark.gpu
def test_gradients_past_32_bit_offsets():
    cache = torch.zeros(3, 2**20 + 64, 8, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    q = torch.zeros(3, 256, 8, 128, dtype=torch.bfloat16, device="cuda")
    (dv,) = torch.autograd.grad(tw.attention(q, cache.detach(), cache, causal=True, window=1).sum(), cache)
    assert (dv[:, -256:] == 1).all() and not dv[:, :-256].any()
