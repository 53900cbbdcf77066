"""Writing an fp8 KV cache, code for code. Attention's cases read one."""

import numpy as np
import pytest
import torch
from case_plan import DEVICES

import tilewright as tw
from tilewright.ops.rope import rope_and_attend
from tilewright.ops.rope.contract import Fusions, Scoring
from tilewright.spec import FP8, NUMPY_DTYPES

E4M3 = NUMPY_DTYPES[FP8]
CODES = np.arange(127, dtype=np.uint8).view(E4M3).astype(np.float32)


def read(cache):
    return tw.to_numpy(cache).astype(np.float32)


@pytest.mark.parametrize("dim", [32, 7])
def test_an_fp8_cache_rounds_to_nearest_and_never_saturates(device, dim):
    ties = (CODES[1:] + CODES[:-1]) / 2
    fitting = np.concatenate([CODES, ties, np.nextafter(ties, 0), np.nextafter(ties, 500), [1e-30]])
    past = [448.01, 464, 480, 1e9, np.inf, np.nan]
    values = np.resize(np.float32([*fitting, *past]), (1, -(-512 // dim), 1, dim))
    expected = np.where(values <= 448, values, np.nan).astype(E4M3).astype(np.float32)
    length = values.shape[1]
    keys, others = (tw.zeros((1, length + 1, 1, dim), FP8, device=device) for _ in range(2))
    k, v, positions = (tw.asarray(x, device=device) for x in (values, -values, np.arange(length)))
    tw.write_kv(k, v, keys, others, positions)
    np.testing.assert_array_equal(read(keys)[:, :-1], expected)
    np.testing.assert_array_equal(read(others)[:, :-1], -expected)
    assert not read(keys)[:, -1].any()

    # Each token alone gives its values back.
    q = tw.zeros((length + 1, 1, 1, dim), device=device)
    blank = tw.asarray(np.zeros(q.shape, E4M3), device=device)
    out = tw.to_numpy(tw.attention(q, blank, others.reshape(*q.shape)))[:-1, 0, 0]
    is_finite = np.isfinite(expected[0, :, 0]).all(axis=1)
    np.testing.assert_allclose(out[is_finite], -expected[0, is_finite, 0], rtol=1e-5)
    assert np.isnan(out[~is_finite]).any(axis=1).all()


@pytest.mark.parametrize(("dim", "pairs", "length"), [(64, 32, 40), (20, 3, 2)])
def test_rope_and_cache_rounds_once_to_fp8(device, dim, pairs, length):
    rng = np.random.default_rng(0)
    qkv = tw.asarray(rng.standard_normal((1, length, 6 * dim)), "bfloat16", device=device)
    inv_freq = tw.asarray(0.7 ** np.arange(pairs), "float32", device=device)
    positions, slots = (tw.asarray(x, device=device) for x in (np.arange(length), rng.permutation(48)[None, :length]))
    wide, narrow = ([tw.zeros((3, 16, 2, dim), dtype, device=device) for _ in "kv"] for dtype in ("float32", FP8))
    for caches in wide, narrow:
        tw.rope_and_cache(qkv, positions, inv_freq, *caches, slots=slots)
    for exact, rounded in zip(map(read, wide), map(read, narrow), strict=True):
        # Two compilations may differ in a float32's last bits, and so at a tie.
        below, above = ((exact * factor).astype(E4M3).astype(np.float32) for factor in (1 - 1e-5, 1 + 1e-5))
        assert exact.any() and ((rounded == below) | (rounded == above)).all()


def test_a_decode_sees_its_own_token_as_the_cache_holds_it(webgpu):
    qkv = tw.asarray(np.random.default_rng(0).standard_normal((1, 1, 4 * 64)), "float32", device=webgpu)
    inv_freq = tw.asarray(0.7 ** np.arange(32), "float32", device=webgpu)
    positions, table, kv_len = (tw.asarray(np.int32(x), device=webgpu) for x in ([[0]], [[1]], [1]))
    keys, values = (tw.zeros((2, 16, 1, 64), FP8, device=webgpu) for _ in "kv")
    out = rope_and_attend(qkv, positions, inv_freq, keys, values, table, kv_len, Fusions(), Scoring())
    key, value = tw.to_numpy(qkv).reshape(4, 64)[2:].astype(E4M3).astype(np.float32)
    np.testing.assert_array_equal([read(keys)[1, 0, 0], read(values)[1, 0, 0]], [key, value])
    np.testing.assert_allclose(tw.to_numpy(out)[0, 0], [value, value], rtol=1e-6)


def test_fp8_is_only_for_both_caches_and_for_inference():
    q, cache = (tw.zeros((1, 4, 1, 16), dtype, device=DEVICES["triton"]) for dtype in ("float16", FP8))
    with pytest.raises(TypeError, match="k and v must have one dtype"):
        tw.attention(q, cache, q)
    with pytest.raises(TypeError, match="q must be float32"):
        tw.attention(cache, cache, cache)
    with pytest.raises(tw.UnsupportedError, match="no derivative with fp8"):
        torch.autograd.grad(tw.attention(q.requires_grad_(), cache, cache).sum(), q)


def test_vulkan_refuses_fp8(vulkan):
    with pytest.raises(tw.UnsupportedError, match="no fp8 arrays"):
        tw.zeros(8, FP8, device=vulkan)
