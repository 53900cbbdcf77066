import math
import re
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw
from tilewright.check import run_case
from tilewright.ops._common.case import Case, normal
from tilewright.ops._common.case import given as listed
from tilewright.ops.attention.triton import config
from tilewright.runtime.rules import forced
from tilewright.runtime.torch_faults import Flag
from tilewright.runtime.triton.launch import intercepted


def attend(device, q, k, v, **options):
    """One head of size 1, from plain lists."""
    q, k, v = (tw.asarray(np.reshape(x, (1, -1, 1, 1)), "float32", device=device) for x in (q, k, v))
    return [tw.to_numpy(x).ravel() for x in tw.attention(q, k, v, return_lse=True, **options)]


@pytest.mark.parametrize("v_dim", [16, 5, 24])
def test_the_reference_against_torch(v_dim):
    q, k, v = (torch.randn(2, *shape, dtype=torch.float64) for shape in ((5, 6, 16), (9, 2, 16), (9, 2, v_dim)))
    behind = torch.arange(4, 9)[:, None] - torch.arange(9)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (q, k, v)), attn_mask=(behind >= 0) & (behind < 3), enable_gqa=True
    )
    torch.testing.assert_close(tw.reference.attention(q, k, v, causal=True, window=3), expected.transpose(1, 2))


@pytest.mark.parametrize("window", [2, 99])
@pytest.mark.parametrize("scores_at_once", [1, 1000])
def test_the_references_right_padding_against_torch(window, scores_at_once, monkeypatch):
    monkeypatch.setattr("tilewright.ops.attention.reference._SCORES_AT_ONCE", scores_at_once)
    q, (k, v) = torch.randn(3, 6, 2, 8, dtype=torch.float64), torch.randn(2, 3, 9, 2, 8, dtype=torch.float64)
    q_start, kv_len = torch.tensor([0, 3, 9]), torch.tensor([9, 5, 2])
    behind = q_start.view(3, 1, 1, 1) + torch.arange(6)[:, None] - torch.arange(9)
    seen = (behind >= 0) & (behind < window) & (torch.arange(9) < kv_len.view(3, 1, 1, 1))
    expected = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), seen)
    actual = tw.reference.attention(q, k, v, causal=True, window=window, kv_len=kv_len, q_start=q_start)
    torch.testing.assert_close(actual, expected.transpose(1, 2))
    with pytest.raises(ValueError, match="q_start needs causal=True"):
        tw.attention(q, k, v, q_start=q_start)


def test_conventions(device):
    assert attend(device, [0], range(8), range(8))[1] == pytest.approx([math.log(8)])
    assert attend(device, [0] * 8, range(8), range(8), causal=True, window=4)[0][-1] == pytest.approx(5.5)
    assert np.exp(attend(device, [0, 0], range(5), range(5), causal=True)[1]) == pytest.approx([4, 5])
    out, lse = attend(device, [1], [2200, 2250], [0, 1], softcap=50.0)
    assert [*out, *lse] == pytest.approx([0.5, 50 + math.log(2)])


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"q": np.zeros((1, 4, 2, 8), "float32")}, ValueError, "q must have shape (queries, heads, dim)"),
        ({"q_offsets": np.zeros(2, "float32")}, TypeError, "q_offsets must be int32 or int64"),
        ({"kv_offsets": np.zeros(3, "int32")}, ValueError, "kv_offsets must have shape (2,), got (3,)"),
        (dict.fromkeys(("q_offsets", "kv_offsets"), np.zeros(0, "int32")), ValueError, "the offsets need one entry"),
        ({"max_q_len": 4.0}, TypeError, "max_q_len must be an integer"),
        ({"window": 2}, ValueError, "window needs causal=True"),
        ({"block_table": np.zeros((1, 2), "int32")}, ValueError, "k must have shape (pool, page_size, kv_heads, dim)"),
        (
            dict.fromkeys("kv", np.zeros((3, 4, 2, 8), "float32")) | {"block_table": np.zeros((2, 1), "int32")},
            ValueError,
            "block_table must have shape (1, 1), got (2, 1)",
        ),
    ],
)
def test_a_packed_call_s_mistake(device, changes, error, cause):
    arrays = dict.fromkeys("qkv", np.zeros((4, 2, 8), "float32"))
    offsets = dict.fromkeys(("q_offsets", "kv_offsets"), np.array([0, 4], "int32"))
    arguments = arrays | offsets | {"max_q_len": 4, "max_kv_len": 4} | changes
    placed = {name: tw.asarray(x, device=device) for name, x in arguments.items() if isinstance(x, np.ndarray)}
    with pytest.raises(error, match=re.escape(f"attention_packed: {cause}")):
        tw.attention_packed(**arguments | placed)


def results_of_a_fault(op, device, **arguments):
    """(out, lse), and those of the reference where `good` mends the arguments."""
    good = arguments.pop("good")
    placed = {name: tw.asarray(x, device=device) for name, x in arguments.items() if isinstance(x, np.ndarray)}
    # An op of several launches may otherwise raise its own fault, and return nothing.
    with mock.patch.object(Flag, "raise_if_set"):
        results = op(**arguments | placed, return_lse=True)
    with pytest.raises(IndexError, match="out of range"):
        tw.synchronize(device)
    return zip(map(tw.to_numpy, results), op(**arguments | good, return_lse=True), strict=True)


def assert_nan_exactly_in(rows, results):
    for actual, expected in results:
        expected[rows] = math.nan
        np.testing.assert_allclose(actual, expected, atol=3e-3)


def normal_qkv(queries, keys, dim=16):
    rng = np.random.default_rng(0)
    shapes = {"q": (*queries, 2, dim), "k": (*keys, 1, dim), "v": (*keys, 1, dim)}
    return {name: rng.standard_normal(shape).astype(np.float16) for name, shape in shapes.items()}


@pytest.mark.parametrize("dim", [16, pytest.param(128, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("q_len", "splits"), [(3, 2), (20, 1)])
def test_a_bad_length_gives_nan_to_its_sequence_alone(kernel_device, q_len, splits, dim):
    good = {"kv_start": np.int32([0, 1, 2, 3]), "kv_len": np.int32([70, 80, 90, 99]), "q_start": np.int32([9] * 4)}
    bad = {
        "kv_start": np.int32([-1, 1, 2, 3]),
        "kv_len": np.int32([70, 80, 100, 99]),
        "q_start": np.int32([9, 9, 9, -5]),
    }
    arguments = normal_qkv((4, q_len), (4, 99), dim) | bad | {"causal": True, "splits": splits, "good": good}
    assert_nan_exactly_in([0, 2, 3], results_of_a_fault(tw.attention, kernel_device, **arguments))


@pytest.mark.parametrize(("q_len", "splits"), [(8, 1), (20, 2)])
def test_a_bad_page_gives_nan_to_the_rows_that_see_it(kernel_device, q_len, splits):
    """The page holds keys 74 and 75 of 80, and the window is 2."""
    table = np.arange(80, dtype=np.int32).reshape(2, 40)
    arguments = normal_qkv((2, q_len), (80, 2)) | {"kv_len": np.int32([80, 80]), "good": {"block_table": table}}
    arguments |= {"block_table": np.where(table == 37, 80, table), "causal": True, "window": 2, "splits": splits}
    assert_nan_exactly_in(np.s_[0, -6:-3], results_of_a_fault(tw.attention, kernel_device, **arguments))


@pytest.mark.parametrize("dim", [16, pytest.param(128, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("sequences", [3, 40])
def test_a_bad_offset_gives_nan_to_every_row(kernel_device, sequences, dim):
    good = np.arange(sequences + 1, dtype=np.int32) * 9
    arguments = normal_qkv((good[-1],), (good[-1],), dim) | {"max_q_len": 99, "max_kv_len": 99, "kv_offsets": good}
    arguments |= {"q_offsets": np.where(good == 9, 19, good), "good": {"q_offsets": good}}
    assert_nan_exactly_in(np.s_[:], results_of_a_fault(tw.attention_packed, kernel_device, **arguments))


def paged_step(dim=16):
    """Two decodes around a chunk of 40, then a row of padding. Each sequence has 150 keys."""
    arguments = normal_qkv((43,), (9, 64), dim) | {"block_table": np.int32([[4, 0, 7], [8, 2, 5], [1, 6, 3]])}
    offsets = {"q_offsets": np.int32([0, 1, 41, 42]), "kv_offsets": np.int32([0, 150, 300, 450])}
    return arguments | offsets | {"max_q_len": 43, "max_kv_len": 192, "causal": True}


def test_packed_pages_equal_the_gathered_keys():
    arguments = paged_step()
    gathered = {name: arguments[name][arguments["block_table"]].reshape(3, 192, 1, 16)[:, :150] for name in "kv"}
    flat = {name: x.reshape(450, 1, 16) for name, x in gathered.items()} | {"block_table": None}
    np.testing.assert_array_equal(tw.attention_packed(**arguments), tw.attention_packed(**arguments | flat))


@pytest.mark.parametrize("dim", [16, pytest.param(128, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "bad", "rows"),
    [
        # The chunk's queries stand at 110 to 149, and its last page starts at key 128.
        ("block_table", [[4, 0, 7], [8, 2, 9], [1, -2, 3]], np.s_[19:42]),
        ("kv_offsets", [0, 150, 149, 300], np.s_[:]),
    ],
)
def test_what_a_fault_in_a_paged_step_makes_nan(kernel_device, name, bad, rows, dim):
    arguments = paged_step(dim)
    arguments |= {name: np.int32(bad), "good": {name: arguments[name]}}
    assert_nan_exactly_in(rows, results_of_a_fault(tw.attention_packed, kernel_device, **arguments))


def test_two_empty_parts_merge_to_nothing(device):
    outs, lses = (tw.asarray(x, device=device) for x in ([[math.nan] * 4] * 2, [-math.inf] * 2))
    out, lse = map(tw.to_numpy, tw.merge_attention(outs, lses))
    assert out.tolist() == [0] * 4 and lse == -math.inf


def test_merged_parts_equal_the_whole():
    q, k, v = torch.randn(3, 1, 12, 2, 8, dtype=torch.float64)
    parts = [tw.reference.attention(q, k[:, keys], v[:, keys], return_lse=True) for keys in np.s_[:5, 5:5, 5:]]
    merged = tw.reference.merge_attention(*map(torch.stack, zip(*parts, strict=True)))
    torch.testing.assert_close(merged, tw.reference.attention(q, k, v, return_lse=True))


@given(
    q_len=st.sampled_from([1, 2, 9, 70]),
    bounds=st.tuples(st.integers(0, 40), st.integers(0, 150)),
    q_start=st.none() | st.integers(0, 150),
    window=st.none() | st.integers(1, 100),
    splits=st.none() | st.integers(1, 4),
)
def test_any_range_window_and_split(device, q_len, bounds, q_start, window, splits):
    keys = normal((1, 150, 1, 16), "float16")
    arguments = {"q": normal((1, q_len, 2, 16), "float16"), "k": keys, "v": keys, "return_lse": True}
    ranges = {"kv_start": listed(bounds[:1]), "kv_len": listed(bounds[1:])}
    ranges |= {} if q_start is None else {"q_start": listed([q_start])}
    options = {"causal": True, "window": window, "splits": splits}
    run_case(Case("attention", "drawn", arguments | ranges | options, drawn=True), device)


def test_a_decode_recorded_at_129_keys_is_right_until_the_cache_is_full(device):
    rng = np.random.default_rng(0)
    host = [rng.standard_normal((1, length, heads, 16), np.float32) for length, heads in ((1, 2), (4097, 1), (4097, 1))]
    kv_len = tw.asarray([129], "int32", device=device)
    operands = [tw.asarray(x, device=device) for x in host]
    replay = tw.record(lambda *qkv: tw.attention(*qkv, causal=True, kv_len=kv_len), *operands)
    for length in [*range(129, 4097, 1 if torch.cuda.is_available() else 997), 4097]:
        tw.copy(tw.asarray([length], "int32", device=device), kv_len)
        expected = tw.reference.attention(host[0], host[1][:, :length], host[2][:, :length])
        np.testing.assert_allclose(tw.to_numpy(replay()), expected, atol=2e-6)


def test_an_unknown_release_of_triton_keeps_the_plain_kernel(place, monkeypatch):
    monkeypatch.setattr(config, "HAS_KNOWN_GLUON", False)
    monkeypatch.setitem(sys.modules, "tilewright.ops.attention.triton.hopper", None)
    x, launched = torch.zeros(1, 40, 1, 128, dtype=torch.float16, device=place), []
    # No real card has this target, whose launch settings would be cached already.
    target = {"triton.target.name": "sm_90", "triton.target.num_sms": 77}
    with forced(target), intercepted(lambda kernel, *_: launched.append(kernel.fn.__name__)):
        tw.attention(x, x, x)
    assert launched == ["flash_attention"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("q_len", "kv", "dim"), [(1, 32768, 128), (1, 32768, 256), (2000, 2000, 128), (999, 3000, 256)]
)
def test_real_sizes(kernel_device, q_len, kv, dim):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, n, heads, dim, device="cuda").bfloat16() for n, heads in ((q_len, 8), (kv, 2), (kv, 2)))
    expected = tw.to_numpy(tw.reference.attention(q.float(), k.float(), v.float(), causal=True, scale=0.2))
    out = tw.attention(*(tw.asarray(x, device=kernel_device) for x in (q, k, v)), causal=True, scale=0.2)
    np.testing.assert_allclose(tw.to_numpy(out).astype(np.float32), expected, atol=0.01, rtol=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("q_len", [1, 300])
def test_a_cache_past_32_bit_offsets(q_len):
    cache = torch.zeros(3, 2**20 + 64, 8, 128, dtype=torch.bfloat16, device="cuda")
    cache[2, -1000:] = 1
    q = torch.zeros(3, q_len, 8, 128, dtype=torch.bfloat16, device="cuda")
    out = tw.attention(q, cache, cache, causal=True, window=700)
    assert (out[2] == 1).all() and not out[:2].any()
