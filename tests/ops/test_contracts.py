"""A bad argument raises before any launch, in the same words on every back end."""

import re

import pytest

import tilewright as tw

MISTAKES = [
    (lambda z: tw.rms_norm(z(2, 8), z(7)), ValueError, "rms_norm: weight must have shape (8,), got (7,)"),
    (lambda z: tw.rms_norm(z(2, 8), residual=z(8)), ValueError, "residual must have shape (2, 8), got (8,)"),
    (lambda z: tw.rms_norm(z(8, dtype="int32")), TypeError, "x must be float32, float16 or bfloat16, got int32"),
    (lambda z: tw.rms_norm(z(8), eps=-1.0), ValueError, "eps must be finite and at least 0, got -1.0"),
    (lambda z: tw.rms_norm(z(8), [1.0] * 8), TypeError, "got list; see tw.asarray"),
    (lambda z: tw.linear(z(2, 8), z(8, 4)), ValueError, "x has width 8, but the weight's shape (out, in) is (8, 4)"),
    (lambda z: tw.linear(z(8), z(3, 8), gated=True), ValueError, "its 3 rows must be even"),
    (lambda z: tw.linear(z(8), z(3, 8), norm=z(8)), TypeError, "norm must be a tw.Norm"),
    (lambda z: tw.gated(z(8), z(8), activation="swiglu"), ValueError, "unknown activation 'swiglu'"),
    (lambda z: tw.linear(z(8), None), TypeError, "a torch tensor or a tw.Array, got NoneType"),
    (lambda z: tw.moe_combine(z(2, 8), z(1, 2, dtype="int32"), None), TypeError, "got NoneType; see tw.asarray"),
    (lambda z: tw.scaled(z(8), "2"), TypeError, "factor must be a number, got str"),
    (lambda z: tw.copy(z(8), z(9)), ValueError, "copy: dst must have shape (8,), got (9,)"),
    (
        lambda z: tw.gated_delta_rule(*[z(1, 2, 2, 8)] * 2, z(1, 2, 3, 8), *[z(1, 2, 3)] * 2),
        ValueError,
        "the 3 value heads must be a multiple of the 2 heads",
    ),
    (
        lambda z: tw.gated_delta_rule(*[z(1, 2, 1, 257)] * 3, *[z(1, 2, 1)] * 2),
        ValueError,
        "from 1 to 256 channels, got 257",
    ),
    (lambda z: tw.attention(z(1, 2, 8), z(1, 2, 8), z(1, 2, 8)), ValueError, "q must have shape (batch,"),
    (lambda z: tw.attention(z(1, 1, 3, 8), *[z(1, 4, 2, 8)] * 2), ValueError, "heads"),
    (lambda z: tw.attention(z(1, 4, 2, 16), *[z(1, 4, 2, 8)] * 2), ValueError, "k must have shape (1, 4, 2, 16)"),
    (lambda z: tw.attention(*[z(1, 4, 2, 8)] * 2, z(1, 3, 2, 6)), ValueError, "v must have shape (1, 4, 2, 6)"),
    (lambda z: tw.attention(*[z(1, 4, 2, 8)] * 2, z(1, 4, 2, 513)), ValueError, "from 1 to 512, got 513"),
    (lambda z: tw.attention(*[z(1, 4, 2, 8)] * 3, window=2), ValueError, "causal"),
    (lambda z: tw.attention(*[z(1, 4, 2, 8)] * 3, splits=0), ValueError, "splits must be at least 1, got 0"),
    (lambda z: tw.attention(*[z(1, 4, 2, 8)] * 3, kv_len=z(1)), TypeError, "kv_len must be int32 or int64"),
    (lambda z: tw.attention(z(1, 4, 2, 8, dtype="float16"), *[z(1, 4, 2, 8)] * 2), TypeError, "must have one dtype"),
    (lambda z: tw.merge_attention(z(2, 3, 8), z(2, 4)), ValueError, "lses must have shape (2, 3), got (2, 4)"),
]


@pytest.mark.parametrize(("mistake", "error", "cause"), MISTAKES, ids=[cause for *_, cause in MISTAKES])
def test_mistake(mistake, error, cause, device):
    with pytest.raises(error, match=re.escape(cause)):
        mistake(lambda *shape, dtype="float32": tw.zeros(shape, dtype, device=device))
