import re

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.ops._common.case import map_data
from tilewright.ops._common.dispatch import kernels
from tilewright.ops._common.operands import common_backend
from tilewright.ops.latent import cache_latent, forms, latent_attention, reference
from tilewright.ops.latent.testing.cases import CASES, REAL, SMALL, dense, packed
from tilewright.runtime.rules import forced


def arrays_of(arguments, device="cpu"):
    rng = np.random.default_rng(0)
    return map_data(lambda data: tw.asarray(data.values(rng), device=device), arguments)


ON_THE_HOST = {"reference": reference.latent_attention, "cpu": latent_attention}


@pytest.mark.parametrize("backend", ON_THE_HOST)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("form", [{"expands": False}, {"expands": True}, {"expands": True, "heads_per_pass": 1}])
def test_each_form_is_attention_over_the_expanded_heads(form, interleaved, backend):
    given = arrays_of(dense(5, [21], SMALL, "float32", page=8, interleaved=interleaved))
    with forced({f"{backend}.latent.{name}": value for name, value in form.items()}):
        actual = ON_THE_HOST[backend](**given)

    key, latent = (
        torch.tensor(given[name][given["block_table"][0]]).flatten(0, 2)[:21] for name in ("k_cache", "v_cache")
    )
    k, v = torch.einsum("tc,hdc->htd", latent, torch.tensor(given["up"])).split([SMALL.nope, SMALL.value], -1)
    q, (inv_freq, _, scale) = given["q"].copy(), given["rotation"]
    q[..., SMALL.nope :] = tw.rope(
        q[..., SMALL.nope :], given["positions"], inv_freq, interleaved=interleaved, scale=scale
    )
    expected = torch.nn.functional.scaled_dot_product_attention(
        torch.tensor(q[0]).transpose(0, 1),
        torch.cat([k, key.expand(SMALL.heads, -1, -1)], -1),
        v,
        torch.ones(5, 21, dtype=torch.bool).tril(16),
    )
    np.testing.assert_allclose(actual[0], expected.transpose(0, 1), atol=1e-5)


@pytest.mark.parametrize("sizes", REAL.values(), ids=REAL)
@pytest.mark.parametrize("is_packed", [False, True])
def test_long_chunks_expand_within_their_scratch(sizes, is_packed):
    def form(queries, keys):
        q, up = (1, queries, sizes.heads, sizes.nope + 64), (sizes.heads, sizes.nope + sizes.value, 512)
        return forms.choose_form(q, up, 64, keys, 2, is_packed)

    for keys in 4096, 131072:
        assert [form(queries, keys).expands for queries in (1, 128, 512, 2048)] == [False, False, True, True]
        heads = form(2048, keys).heads_per_pass
        assert sizes.heads % heads == 0 and 2 * heads * keys * (sizes.nope + 64 + sizes.value) <= 256 << 20


@pytest.mark.parametrize("q_len", [1, 70])
def test_a_recording_follows_the_length(device, q_len):
    if q_len > 1 and device == "interpreter":
        pytest.skip("needs a GPU: the interpreter's recording is a plain call")
    host, given = (arrays_of(dense(q_len, [150], SMALL), each) for each in ("cpu", device))
    kv_len = given.pop("kv_len")
    tw.copy(tw.asarray([70], "int32", device=device), kv_len)
    replay = tw.record(lambda lengths: latent_attention(**given, kv_len=lengths), kv_len)
    tw.copy(tw.asarray([150], "int32", device=device), kv_len)
    actual, expected = (x.astype(np.float32) for x in (tw.to_numpy(replay()), reference.latent_attention(**host)))
    np.testing.assert_allclose(actual, expected, atol=0.02)


@pytest.mark.parametrize("backend", ON_THE_HOST)
def test_a_chunk_set_apart_changes_no_result(backend):
    given = arrays_of(packed([1, 70, 0, 60], [150, 130, 9, 64], SMALL, "float32"))
    with forced({f"{backend}.latent.expands": True}):
        actual = ON_THE_HOST[backend](**given)
    np.testing.assert_allclose(actual, reference.latent_attention(**given), atol=1e-5)


@pytest.mark.parametrize(("break_even", "chosen"), [(20.0, 290), (70.0, None)])
def test_the_sequence_that_gains_most_is_set_apart(device, break_even, chosen):
    queries, lengths, table = np.ones(300, int), np.full(300, 500), np.arange(300 * 260).reshape(300, 260)
    # The third is past the capacity.
    queries[[7, 290, 291]], lengths[[7, 290, 291]] = (70, 60, 500), (80, 900, 1001)
    given = [tw.asarray(x, "int32", device=device) for x in (np.cumsum([0, *queries]), np.cumsum([0, *lengths]), table)]
    steps = kernels("latent", common_backend("set_apart", *given))
    others, own_queries, own_keys, row = map(tw.to_numpy, steps.set_apart(*given, 1000, break_even))
    if chosen is None:
        assert own_queries[0] == own_queries[1] and not own_keys.any() and (row == -1).all()
    else:
        assert own_queries.tolist() == [359, 419] and own_keys.tolist() == [0, 900] and (row == table[chosen]).all()
        lengths[chosen] = 0
    assert np.diff(others).tolist() == lengths.tolist()


def zeros(*shape, dtype="bfloat16"):
    return tw.zeros(shape, dtype, device="cpu")


@pytest.mark.parametrize(
    ("op", "changes", "cause"),
    [
        (latent_attention, {"kv_len": None}, "needs one of kv_len and offsets"),
        (latent_attention, {"up": zeros(4, 16, 64)}, "a value must have from 1 to 512 channels, got 0"),
        (latent_attention, {"up": zeros(4, 40, 32)}, "up must have shape (4, 40, 64)"),
        (latent_attention, {"k_cache": zeros(5, 64, 1, 16)}, "k_cache must have shape (5, 64, 1, 8)"),
        (latent_attention, {"v_cache": zeros(5, 64, 1, 513)}, "a latent must have from 1 to 512 channels"),
        (cache_latent, {"block_table": None}, "needs one of block_table and slots"),
        (cache_latent, {"projected": zeros(2, 3, 576)}, "more channels than a latent and a key"),
    ],
)
def test_a_mistake(op, changes, cause):
    arguments = arrays_of(next(case.arguments for case in CASES if case.op == op.__name__))
    with pytest.raises(ValueError, match=re.escape(cause)):
        op(**arguments | changes)
