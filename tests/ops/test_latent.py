import re

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.ops._common.case import map_data
from tilewright.ops.latent import cache_latent, forms, latent_attention
from tilewright.ops.latent.testing.cases import CASES, REAL, SMALL, dense
from tilewright.runtime.rules import forced


def arrays_of(arguments, device="cpu"):
    rng = np.random.default_rng(0)
    return map_data(lambda data: tw.asarray(data.values(rng), device=device), arguments)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("form", [{"expands": False}, {"expands": True}, {"expands": True, "heads_per_pass": 1}])
def test_each_form_is_attention_over_the_expanded_heads(form, interleaved):
    given = arrays_of(dense(5, [21], SMALL, "float32", page=8, interleaved=interleaved))
    with forced({f"reference.latent.{name}": value for name, value in form.items()}):
        actual = latent_attention(**given)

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
def test_long_chunks_expand_within_their_scratch(sizes):
    def form(queries, keys):
        q, up = (1, queries, sizes.heads, sizes.nope + 64), (sizes.heads, sizes.nope + sizes.value, 512)
        return forms._choose(q, up, 64, keys, 2)

    for keys in 4096, 131072:
        assert [form(queries, keys).expands for queries in (1, 128, 512, 2048)] == [False, False, True, True]
        heads = form(2048, keys).heads_per_pass
        assert sizes.heads % heads == 0 and 2 * heads * keys * (sizes.nope + 64 + sizes.value) <= 256 << 20


@pytest.mark.parametrize("q_len", [1, 70])
def test_a_recording_follows_the_length(kernel_device, q_len):
    if not torch.cuda.is_available() and q_len > 1 and kernel_device != "webgpu":
        pytest.skip("needs a GPU: the interpreter's recording is a plain call")
    host, given = (arrays_of(dense(q_len, [150], SMALL), device) for device in ("cpu", kernel_device))
    kv_len = given.pop("kv_len")
    tw.copy(tw.asarray([70], "int32", device=kernel_device), kv_len)
    replay = tw.record(lambda lengths: latent_attention(**given, kv_len=lengths), kv_len)
    tw.copy(tw.asarray([150], "int32", device=kernel_device), kv_len)
    actual, expected = (x.astype(np.float32) for x in (tw.to_numpy(replay()), latent_attention(**host)))
    np.testing.assert_allclose(actual, expected, atol=0.02)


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
