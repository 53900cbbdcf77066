import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw
from tilewright.check import run_case
from tilewright.ops._common.case import KERNEL_FLOATS, Case
from tilewright.ops.rope.testing.cases import fused

POSITIONS = torch.tensor([[0, 1, 7, 8191, 131071], [5, 4, 3, 2, 100000]])


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    "parameters",
    [{"rope_type": "default"}, {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}],
    ids=lambda parameters: parameters["rope_type"],
)
def test_the_reference_is_llamas_rotation(parameters):
    from transformers.models.llama import modeling_llama as llama

    config = llama.LlamaConfig(
        head_dim=64, max_position_embeddings=131072, rope_parameters={"rope_theta": 500000.0, **parameters}
    )
    rotary, x = llama.LlamaRotaryEmbedding(config), randn(2, 5, 3, 64)
    theirs, _ = llama.apply_rotary_pos_emb(x, x, *rotary(x, POSITIONS), unsqueeze_dim=2)
    ours = tw.reference.rope(x.numpy(), POSITIONS.numpy(), rotary.inv_freq.numpy(), scale=rotary.attention_scaling)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-6)


def test_the_reference_is_glms_partial_interleaved_rotation():
    from transformers.models.glm import modeling_glm as glm

    rotary, x = glm.GlmRotaryEmbedding(glm.GlmConfig(head_dim=64)), randn(2, 5, 3, 64)
    assert len(rotary.inv_freq) == 16
    theirs, _ = glm.apply_rotary_pos_emb(x, x, *rotary(x, POSITIONS), unsqueeze_dim=2)
    torch.testing.assert_close(tw.reference.rope(x, POSITIONS, rotary.inv_freq, interleaved=True), theirs)


def test_the_fused_reference_is_the_front_of_gemma_3s_attention():
    from transformers.models.gemma3 import modeling_gemma3 as gemma

    qkv, inv_freq = randn(2, 5, 8 * 16), 10000.0 ** -(torch.arange(8) / 8)
    positions = torch.tensor([2, 3, 4, 5, 6])
    q, k, v = qkv.view(2, 5, 8, 16).split([4, 2, 2], dim=2)
    norms = [gemma.Gemma3RMSNorm(16, 1e-3).requires_grad_(False) for _ in range(2)]
    for seed, norm in enumerate(norms):
        norm.weight.copy_(randn(16, seed=seed))
    angles = (positions[None, :, None] * inv_freq).repeat(1, 1, 2)
    q, k = gemma.apply_rotary_pos_emb(norms[0](q), norms[1](k), angles.cos(), angles.sin(), unsqueeze_dim=2)

    caches = torch.zeros(2, 2, 9, 2, 16)
    q_norm, k_norm = (tw.Norm(norm.weight, 1e-3, 1.0) for norm in norms)
    ours = tw.reference.rope_and_cache(qkv, positions, inv_freq, *caches, q_norm=q_norm, k_norm=k_norm)
    torch.testing.assert_close(ours, q)
    torch.testing.assert_close(caches, torch.zeros_like(caches).index_copy_(2, positions, torch.stack([k, v])))


def test_k_eq_v_takes_the_values_before_the_keys_norm_and_rotation():
    qk, inv_freq, positions = randn(2, 5, 6 * 16), 10000.0 ** -(torch.arange(8) / 8), torch.arange(5)
    q, k = qk.view(2, 5, 6, 16).split([4, 2], dim=2)
    norm, caches = tw.Norm(randn(16, seed=1)), torch.zeros(2, 2, 5, 2, 16)
    ours = tw.reference.rope_and_cache(
        qk, positions, inv_freq, *caches, q_norm=norm, k_norm=norm, v_norm=tw.Norm(None), k_eq_v=True
    )
    rotated = [tw.reference.rope(torch.rms_norm(x, (16,), norm.weight, 1e-6), positions, inv_freq) for x in (q, k)]
    torch.testing.assert_close([ours, *caches], [*rotated, torch.rms_norm(k, (16,), eps=1e-6)])
    torch.testing.assert_close(tw.reference.rope(q, positions, inv_freq, norm=norm), ours)


def test_sines_and_cosines_are_accurate_at_every_distance(device):
    positions = np.concatenate([np.arange(-8, 56), np.arange(131008, 131072), 2 ** np.arange(31) - 1])
    inv_freq = (500000.0 ** -(np.arange(32) / 32)).astype(np.float32)
    x = np.zeros((1, len(positions), 1, 64), np.float32)
    x[..., :32] = 1
    turned = tw.to_numpy(tw.rope(*(tw.asarray(each, device=device) for each in (x, positions, inv_freq))))
    angles = (positions.astype(np.float32)[:, None] * inv_freq).astype(np.float64)
    np.testing.assert_allclose(turned[0, :, 0], np.hstack([np.cos(angles), np.sin(angles)]), rtol=0, atol=2.5e-7)


def test_pages_and_a_ring(device):
    cache, twin = (tw.zeros((4, 2, 1, 1), device=device) for _ in range(2))
    table = tw.asarray([[3, 1, 3, 1, -1]], device=device)
    for positions in ([0, 1, 2], [3, 4, -1, 8]):
        k = tw.asarray(np.reshape(positions, (1, -1, 1, 1)) + 10, "float32", device=device)
        assert tw.write_kv(k, k, cache, twin, tw.asarray(positions, device=device), block_table=table) is None
    assert tw.to_numpy(cache).reshape(4, 2).tolist() == [[0, 0], [12, 13], [0, 0], [14, 11]]


def test_slots_count_through_the_pool(device):
    cache, twin = (tw.zeros((3, 2, 1, 1), device=device) for _ in range(2))
    k = tw.asarray(np.reshape([1, 2, 3, 4], (1, -1, 1, 1)), "float32", device=device)
    slots = tw.asarray([[5, -1, 0, 3]], device=device)
    tw.write_kv(k, k, cache, twin, slots=slots)
    assert tw.to_numpy(cache).reshape(3, 2).tolist() == [[3, 0], [0, 4], [0, 1]]
    with pytest.raises(ValueError, match="pass only one"):
        tw.write_kv(k, k, cache, twin, slots=slots, block_table=slots)
    with pytest.raises(TypeError, match="needs positions or slots"):
        tw.write_kv(k, k, cache, twin)


def test_a_position_past_one_sequence_does_not_reach_the_next(kernel_device):
    k_cache, v_cache = (tw.zeros((2, 2, 1, 1), device=kernel_device) for _ in range(2))
    k = tw.asarray(np.ones((2, 1, 1, 1), np.float32), device=kernel_device)
    tw.write_kv(k, k, k_cache, v_cache, tw.asarray([[2], [1]], device=kernel_device))
    with pytest.raises(IndexError, match="write_kv: a position, its page"):
        tw.synchronize(kernel_device)
    assert tw.to_numpy(k_cache).ravel().tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("positions", "block_table"), [([0, 4, -1, 3], None), ([0, -2, -1, 3], [[0]]), ([0, 5, 9, 3], [[0, 1, -1]])]
)
def test_a_bad_slot_gives_nan_for_that_token_alone(kernel_device, positions, block_table):
    """Token 1 is out of range, and token 2 is skipped. Half of each head passes through unrotated."""
    qkv, inv_freq = randn(1, 4, 4 * 16).numpy(), np.float32([1, 0.5, 0.1, 0.01])
    table = None if block_table is None else tw.asarray(block_table, device=kernel_device)
    caches = [tw.zeros((1, 4, 1, 16), device=kernel_device) for _ in range(2)]
    inputs = (tw.asarray(x, device=kernel_device) for x in (qkv, positions, inv_freq))
    q = tw.rope_and_cache(*inputs, *caches, block_table=table)
    with pytest.raises(IndexError, match="rope_and_cache: a position, its page"):
        tw.synchronize(kernel_device)
    expected = tw.reference.rope(qkv.reshape(1, 4, 4, 16)[:, :, :2], np.array(positions), inv_freq)
    expected[:, 1] = np.nan
    np.testing.assert_allclose(tw.to_numpy(q), expected, atol=1e-5)
    values = qkv[0, :, 48:] * np.float32([[1], [0], [0], [1]])
    np.testing.assert_array_equal(tw.to_numpy(caches[1])[0, :, 0], values)


def test_a_recorded_step_follows_its_position(device):
    qkv, inv_freq = randn(1, 1, 4 * 16).numpy(), np.linspace(1, 0.01, 8, dtype=np.float32)
    expected = np.zeros((2, 1, 5, 1, 16), np.float32)
    caches, position = tw.zeros(expected.shape, device=device), tw.asarray([0], "int32", device=device)
    inputs = tw.asarray(qkv, device=device), position, tw.asarray(inv_freq, device=device)
    replay = tw.record(tw.rope_and_cache, *inputs, caches[0], caches[1])
    for step in range(5):
        tw.copy(tw.asarray([step], "int32", device=device), position)
        q = tw.reference.rope_and_cache(qkv, np.array([step]), inv_freq, *expected)
        np.testing.assert_allclose(tw.to_numpy(replay()), q, atol=1e-6)
    np.testing.assert_allclose(tw.to_numpy(caches), expected, atol=1e-6)


def test_a_slot_past_2_to_the_31_elements(place):
    # The pages between are never touched, so on a CPU they take no memory.
    pool = torch.empty(2**19 + 1, 16, 2, 1, 128, dtype=torch.bfloat16, device=place)
    pool[-1] = 0
    k = torch.ones(1, 1, 1, 128, device=place)
    position, table = (torch.tensor([[value]], dtype=torch.int32, device=place) for value in (15, 2**19))
    tw.write_kv(k, 2 * k, pool[:, :, 0], pool[:, :, 1], position, block_table=table)
    assert pool[-1].sum((2, 3)).tolist() == [[0, 0]] * 15 + [[128, 256]]


@pytest.mark.parametrize(("position", "page"), [(2**32, 0), (0, 2**32)])
def test_an_int64_index_is_not_narrowed(place, position, page):
    k, k_cache, v_cache = torch.ones(3, 1, 1, 1, 4, device=place)
    positions, table = (torch.tensor([[value]], device=place) for value in (position, page))
    with pytest.raises(IndexError):
        tw.write_kv(k, k, k_cache, v_cache, positions, block_table=table)
        tw.to_numpy(k_cache)


def test_second_derivatives_are_true(place):
    x, inv_freq = randn(2, 5, 1, 8).to(place).requires_grad_(), torch.tensor([1.0, 0.1, 0.01], device=place)

    def second_derivative(rope):
        y = rope(x, POSITIONS.to(place), inv_freq, scale=1.2)
        (gradient,) = torch.autograd.grad(y.pow(3).sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)

    torch.testing.assert_close(second_derivative(tw.rope), second_derivative(tw.reference.rope), rtol=1e-4, atol=1e-4)


def test_missing_derivatives_raise(place):
    x, k_cache, v_cache = (torch.ones(1, 1, 1, 2, device=place) for _ in range(3))
    position, inv_freq = torch.tensor([0], device=place), torch.ones(1, device=place, requires_grad=True)
    with pytest.raises(tw.UnsupportedError, match="no derivative for inv_freq"):
        tw.rope(x, position, inv_freq).sum().backward()
    with pytest.raises(tw.UnsupportedError, match="write_kv writes in place"):
        tw.write_kv(x.requires_grad_(), x, k_cache, v_cache, position)


def test_shared_memory_is_refused(device):
    k, cache, other = (tw.zeros((1, 3, 1, 6), device=device) for _ in range(3))
    positions, inv_freq = tw.asarray([0, 1, 2], device=device), tw.zeros(1, device=device)
    with pytest.raises(ValueError, match="k_cache is written, so it cannot share memory with v_cache"):
        tw.write_kv(k, k, cache, cache, positions)
    with pytest.raises(ValueError, match=r"v_cache is written, so it cannot share memory with k$"):
        tw.write_kv(cache, k, other, cache, positions)
    caches = (each.reshape(1, 9, 1, 2) for each in (cache, other))
    with pytest.raises(ValueError, match="k_cache is written, so it cannot share memory with qkv"):
        tw.rope_and_cache(cache.reshape(1, 3, 6), positions, inv_freq, *caches)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "message"),
    [
        ("qkv", (2, 3, 32), "float32", r"\(heads \+ 2 \* 2\) \* 8 channels, with at least one query head, got 32"),
        ("qkv", (2, 3, 49), "float32", "got 49"),
        ("positions", (2,), "int32", r"positions must have shape \(2, 3\) or \(3,\), got \(2,\)"),
        ("positions", (3,), "float32", "positions must be int32 or int64"),
        ("inv_freq", (5,), "float32", "inv_freq rotates 10 channels, but a head has 8"),
        ("inv_freq", (4,), "bfloat16", "inv_freq must be float32, got bfloat16"),
        ("k_cache", (3, 5, 2, 8), "float32", r"k_cache must have shape \(2, 5, 2, 8\)"),
        ("k_cache", (2, 5, 0, 8), "float32", "at least one head"),
        ("v_cache", (2, 4, 2, 8), "float32", r"v_cache must have shape \(2, 5, 2, 8\)"),
        ("block_table", (1, 4), "int32", r"block_table must have shape \(2, 4\)"),
        ("slots", (3,), "int32", r"slots must have shape \(2, 3\)"),
        ("slots", (2, 3), "float32", "slots must be int32 or int64"),
        ("q_norm", (8,), "float32", r"q_norm must be a tw\.Norm"),
        ("v_norm", (8,), "float32", r"v_norm must be a tw\.Norm"),
    ],
)
def test_bad_arguments(device, name, shape, dtype, message):
    shapes = {"qkv": (2, 3, 48), "inv_freq": (4,), "k_cache": (2, 5, 2, 8), "v_cache": (2, 5, 2, 8)}
    arguments = {each: tw.zeros(size, device=device) for each, size in shapes.items()}
    arguments |= {"positions": tw.zeros(3, "int32", device=device), name: tw.zeros(shape, dtype, device=device)}
    with pytest.raises((ValueError, TypeError), match=message):
        tw.rope_and_cache(**arguments)


def test_webgpu_names_its_widest_head(webgpu):
    x, position = tw.zeros((1, 1, 1, 2050), device=webgpu), tw.zeros(1, "int32", device=webgpu)
    with pytest.raises(tw.UnsupportedError, match="limit is 2048 channels"):
        tw.rope(x, position, tw.zeros(4, device=webgpu))


@given(
    shape=st.tuples(st.integers(1, 2), st.integers(0, 3), st.integers(1, 3), st.integers(1, 2), st.integers(1, 50)),
    turning=st.floats(0, 1),
    dtype=st.sampled_from(KERNEL_FLOATS),
    layout=st.sampled_from(["contiguous", "shifted", "padded", "transposed", "swapped"]),
    page_size=st.none() | st.integers(1, 5),
    interleaved=st.booleans(),
)
def test_any_fused_call(device, shape, turning, dtype, layout, page_size, interleaved):
    arguments = fused(shape, int(shape[-1] * turning) // 2, dtype, layout, page_size, interleaved=interleaved)
    run_case(Case("rope_and_cache", "drawn", arguments, drawn=True), device)
