"""Padding, packing and caches, and the calls that go to the stock code."""

import pytest
import torch
from hf_models import assert_close, step, tokens, twins

pytestmark = pytest.mark.filterwarnings("error:tilewright hands")

PADDINGS = {
    "left": [[0, 0, 0, 1, 1, 1, 1], [1] * 7],
    "right": [[1, 1, 1, 1, 0, 0, 0], [1] * 7],
    "both, and an empty row": [[0, 0, 1, 1, 1, 0, 0], [0] * 7],
}
HOLES = [[1, 1, 0, 0, 1, 1, 1], [0, 1, 1, 1, 1, 1, 1]]
PACKED = [[0, 1, 0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 5, 0]]


def padded(rows, where):
    ids, mask = tokens(where), torch.tensor(rows, device=where)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


@pytest.mark.parametrize("padding", PADDINGS)
def test_padding(padding, where):
    inputs = padded(PADDINGS[padding], where)
    assert_close(*(step(model, **inputs) for model in twins("qwen2", where)))


@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_sequences_see_only_themselves(use_cache, where):
    patched, stock = twins("qwen2", where)
    inputs = {"input_ids": tokens(where), "position_ids": torch.tensor(PACKED, device=where)}
    assert_close(step(patched, **inputs, use_cache=use_cache), step(stock, **inputs, use_cache=False))
    assert_close(patched(**inputs, use_cache=use_cache).logits[:1, 2:], stock(tokens(where)[:1, 2:]).logits)


def test_packing_and_padding_on_the_kernels(place):
    patched, stock = twins("gemma3_text", place, num_hidden_layers=1, layer_types=["sliding_attention"])
    packed = {"input_ids": tokens(place), "position_ids": torch.tensor(PACKED, device=place), "use_cache": False}
    for inputs in packed, padded(PADDINGS["left"], place):
        assert_close(step(patched, **inputs), step(stock, **inputs))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("family", "prompt"), [("llama", 7), ("mistral", 3), ("gemma3_text", 4), ("gemma3_text", 7)])
def test_generate(family, prompt, cache, where):
    """The window is 4."""
    mask = torch.ones(2, prompt, dtype=torch.int64, device=where)
    mask[0, :2] = 0
    settings = {"max_new_tokens": 5, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    settings |= {"attention_mask": mask, "output_logits": True, "return_dict_in_generate": True}
    ours, stock = (model.eval().generate(tokens(where, length=prompt), **settings) for model in twins(family, where))
    assert_close(ours.logits, stock.logits)


def test_a_second_turn_after_the_window_has_wrapped(where):
    patched, stock = twins("gemma3_text", where)
    ids = tokens(where, length=12)
    cache = patched(ids[:, :7], use_cache=True).past_key_values
    assert_close(patched(ids[:, 7:], past_key_values=cache).logits, stock(ids).logits[:, 7:])


def test_padding_inside_a_row_goes_to_the_stock_code(where):
    patched, stock = twins("qwen2", where)
    with pytest.warns(UserWarning, match="padding only at the ends"):
        assert_close(step(patched, **padded(HOLES, where)), step(stock, **padded(HOLES, where)))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_mask_of_four_axes_goes_to_the_stock_code(family, on_reference):
    mask = torch.randn(2, 1, 7, 7)
    patched, stock = twins(family)
    with pytest.warns(UserWarning, match="causal mask"):
        assert_close(patched(tokens(), attention_mask=mask).logits, stock(tokens(), attention_mask=mask).logits)


def test_attention_that_is_not_causal(on_reference):
    patched, stock = twins()
    expected = stock(tokens(), is_causal=False).logits
    assert not torch.allclose(expected, stock(tokens()).logits, atol=0.1)
    assert_close(patched(tokens(), is_causal=False).logits, expected)


def test_dropout_goes_to_the_stock_code_in_training_only(on_reference):
    patched, stock = twins("qwen2", attention_dropout=0.5)
    inputs = {"input_ids": tokens(), "position_ids": torch.tensor(PACKED), "use_cache": False}
    torch.manual_seed(0)
    expected = step(stock, **inputs)
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match="dropout"):
        assert_close(step(patched, **inputs), expected)
    assert_close(patched.eval()(**inputs).logits, stock.eval()(**inputs).logits)


def test_output_attentions_goes_to_the_stock_code(on_reference):
    patched, stock = twins("gemma2")
    inputs = padded(PADDINGS["left"], "cpu") | {"output_attentions": True}
    with pytest.warns(UserWarning, match="output_attentions"):
        weights = patched(**inputs).attentions
    assert len(weights) == 2
    assert_close(weights, stock(**inputs).attentions)


@pytest.mark.parametrize(
    "kind", [*(pytest.param(kind, marks=pytest.mark.gpu) for kind in ("plain", "padded")), "packed"]
)
def test_compiles_whole(kind, place, fresh_compiler):
    patched, stock = twins("llama", place, num_hidden_layers=1)
    inputs = padded(PADDINGS["left"], place) if kind == "padded" else {"input_ids": tokens(place)}
    inputs |= {"use_cache": False} | ({"position_ids": torch.tensor(PACKED, device=place)} if kind == "packed" else {})
    patched.compile(fullgraph=True, backend="inductor" if place == "cuda" and kind == "padded" else "aot_eager")
    assert_close(step(patched, **inputs), step(stock, **inputs))


def test_a_compiled_graph_refuses_what_it_cannot_hand_over(monkeypatch, on_reference):
    patched, _ = twins()
    monkeypatch.setattr("tilewright.hf.masks.is_recording", lambda: True)
    with pytest.raises(RuntimeError, match="padding must be at the ends"):
        patched(**padded(HOLES, "cpu"))
    with pytest.raises(RuntimeError, match="need use_cache=False"):
        patched(tokens(), position_ids=torch.tensor(PACKED), use_cache=True)


@pytest.mark.gpu
def test_generate_compiles_its_static_decode(fresh_compiler):
    settings = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    patched, stock = (model.eval() for model in twins("llama", "cuda"))
    ours = patched.generate(tokens("cuda"), cache_implementation="static", **settings)
    assert_close(ours.logits, stock.generate(tokens("cuda"), **settings).logits)
