"""Padding, packing and caches, and the calls that go to the stock code."""

from functools import partial

import pytest
import torch
import transformers
from hf_models import assert_close, chosen, step, tiny, tokens, twins

import tilewright as tw
from tilewright.hf.masks import describe_mask

pytestmark = pytest.mark.filterwarnings("error:tilewright hands")

PADDINGS = {
    "left": [[0, 0, 0, 1, 1, 1, 1], [1] * 7],
    "right": [[1, 1, 1, 1, 0, 0, 0], [1] * 7],
    "right, longer than the window": [[1, 0, 0, 0, 0, 0, 0], [1, 1, 1, 1, 1, 1, 0]],
    "both, and an empty row": [[0, 0, 1, 1, 1, 0, 0], [0] * 7],
}
ANY_ENDS = [[0, 0, 1, 1, 1, 0, 0], [1, 1, 0, 0, 0, 0, 0]]
HOLES = [[1, 1, 0, 0, 1, 1, 1], [0, 1, 1, 1, 1, 1, 1]]
PACKED = [[0, 1, 0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 5, 0]]


def padded(rows, where):
    ids, mask = tokens(where), torch.tensor(rows, device=where)
    return {"input_ids": ids, "attention_mask": mask}


def at_every_position(model, **inputs):
    """The logits, and the loss and gradients with every position labelled, padding too."""
    with torch.no_grad():
        logits = model(**inputs).logits
    return step(model, **inputs) | {"logits": logits}


def ours_and_stock(way, family, where="cpu", **changes):
    if way == "patch":
        return twins(family, where, **changes)
    return chosen(family, **changes).to(where), tiny(family, where, **changes)


each_way = pytest.mark.parametrize("way", ["patch", "register"])


@each_way
@pytest.mark.parametrize("padding", PADDINGS)
def test_padding(padding, way, where):
    inputs = padded(PADDINGS[padding], where)
    assert_close(*(at_every_position(model, **inputs) for model in ours_and_stock(way, "qwen2", where)))


@pytest.mark.parametrize("family", ["mistral", "qwen2_moe", "gemma3_text"])
def test_the_last_hidden_state_of_a_right_padded_row(family, where):
    inputs = padded(PADDINGS["right"], where)
    assert_close(*(model.model(**inputs).last_hidden_state[:, -1] for model in twins(family, where)))


@pytest.mark.parametrize("cache", [transformers.DynamicCache, partial(transformers.StaticCache, max_cache_len=16)])
@pytest.mark.parametrize("first", [2, 5])
def test_padding_that_spans_two_calls(first, cache, where):
    ids, mask = padded([[0, 1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1, 0]], where).values()
    results = []
    for model in twins("gemma3_text", where):
        with torch.no_grad():
            held = cache(config=model.config)
            chunks = slice(first), slice(first, 6), slice(6, 7)
            results.append([model(ids[:, at], mask[:, : at.stop], past_key_values=held).logits for at in chunks])
    assert_close(*results)


@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_sequences_see_only_themselves(use_cache, where):
    patched, stock = twins("qwen2", where)
    inputs = {"input_ids": tokens(where), "position_ids": torch.tensor(PACKED, device=where)}
    assert_close(step(patched, **inputs, use_cache=use_cache), step(stock, **inputs, use_cache=False))
    assert_close(patched(**inputs, use_cache=use_cache).logits[:1, 2:], stock(tokens(where)[:1, 2:]).logits)


def flattened(where, **options):
    rows = [{"input_ids": row[:length]} for row, length in zip(tokens(batch=3), (3, 7, 1), strict=True)]
    batch = transformers.DataCollatorWithFlattening(**options)(rows)
    return {name: x.to(where) if isinstance(x, torch.Tensor) else x for name, x in batch.items()}


@pytest.mark.parametrize("marks", ["offsets", "offsets, with a mask of ones", "positions from 2"])
def test_every_way_to_mark_packed_sequences(marks, where):
    patched, stock = twins("qwen2", where)
    inputs = flattened(where, return_flash_attn_kwargs=True, return_position_ids="mask" in marks)
    if "mask" in marks:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    elif "positions" in marks:
        inputs = flattened(where)
        inputs["position_ids"] += 2
    assert_close(step(patched, **inputs), step(stock, **flattened(where), use_cache=False))


@pytest.mark.parametrize("offsets", [[0, 3], [3, 7]])
def test_tokens_outside_the_offsets_are_a_sequence(offsets, where):
    patched, stock = twins("qwen2", where)
    ids, bounds = tokens(where, batch=1), torch.tensor(offsets, dtype=torch.int32, device=where)
    expected = torch.cat([stock(ids[:, :3]).logits, stock(ids[:, 3:]).logits], dim=1)
    assert_close(patched(ids, cu_seq_lens_q=bounds).logits, expected)


def test_offsets_with_padding_or_a_filled_cache_are_refused(on_reference):
    patched, _ = twins()
    offsets, cache = torch.tensor([0, 3, 7, 14]), patched(tokens(), use_cache=True).past_key_values
    for inputs in padded(PADDINGS["left"], "cpu"), {"input_ids": tokens(), "past_key_values": cache}:
        with pytest.raises(tw.UnsupportedError, match="cu_seq_lens_q needs"):
            patched(**inputs, cu_seq_lens_q=offsets)


def test_positions_that_pass_zero_are_one_sequence(on_reference):
    assert_close(*(model(tokens(), position_ids=torch.arange(-3, 4)[None]).logits for model in twins()))


@each_way
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generating_from_right_padding(cache, way, where):
    settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    settings |= padded(PADDINGS["right"], where) | {"cache_implementation": cache}
    models = [model.eval() for model in ours_and_stock(way, "qwen2", where)]
    assert_close(*(model.generate(**settings, max_new_tokens=1).logits for model in models))
    # A new token follows the padding, which is then inside the row.
    with pytest.warns(UserWarning, match="padding only at the ends"):
        assert_close(*(model.generate(**settings, max_new_tokens=5).logits for model in models))


def test_a_mask_of_the_wrong_length(on_reference):
    with pytest.raises(ValueError, match="covers 7 tokens, and there are 5"):
        twins()[0](tokens(length=5), torch.tensor(PADDINGS["left"]), use_cache=False)


def test_a_mask_follows_a_layer_to_its_device():
    mask = describe_mask(
        batch_size=2,
        q_length=7,
        kv_length=7,
        mask_function=transformers.masking_utils.causal_mask_function,
        attention_mask=torch.tensor(PADDINGS["left"]),
    )
    moved = mask.on(torch.device("meta"))
    assert [x.is_meta for x in vars(moved).values() if isinstance(x, torch.Tensor)] == [True] * 4
    assert not mask.padding.is_meta


def test_packing_and_padding_on_the_kernels(place):
    patched, stock = twins("gemma3_text", place, num_hidden_layers=1, layer_types=["sliding_attention"])
    packed = {"input_ids": tokens(place), "position_ids": torch.tensor(PACKED, device=place), "use_cache": False}
    for inputs in packed, padded(ANY_ENDS, place):
        assert_close(at_every_position(patched, **inputs), at_every_position(stock, **inputs))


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
        assert_close(*(at_every_position(model, **padded(HOLES, where)) for model in (patched, stock)))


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
    for layer in patched.model.layers:
        layer.self_attn.is_causal = False
    assert_close(patched(tokens()).logits, expected)


def test_a_cleared_is_causal_counts_only_where_it_does_in_stock(on_reference):
    results = []
    for model in twins():
        for layer in model.model.layers:
            layer.self_attn.is_causal = False
        first = model(tokens(), position_ids=torch.tensor(PACKED), use_cache=True)
        results.append([first.logits, model(tokens(), past_key_values=first.past_key_values).logits])
    assert_close(*results)


@pytest.mark.parametrize("kind", ["packed", "padded"])
def test_dropout_goes_to_the_stock_code_in_training_only(kind, on_reference):
    patched, stock = twins("qwen2", attention_dropout=0.5)
    inputs = {"input_ids": tokens(), "position_ids": torch.tensor(PACKED), "use_cache": False}
    if kind == "padded":
        inputs = padded(ANY_ENDS, "cpu")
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


@pytest.mark.parametrize("kind", [pytest.param("plain", marks=pytest.mark.gpu), "padded", "packed"])
def test_compiles_whole(kind, place, fresh_compiler):
    patched, stock = twins("llama", place, num_hidden_layers=1)
    inputs = padded(ANY_ENDS, place) if kind == "padded" else {"input_ids": tokens(place)}
    inputs |= {"use_cache": False} | ({"position_ids": torch.tensor(PACKED, device=place)} if kind == "packed" else {})
    patched.compile(fullgraph=True, backend="inductor" if place == "cuda" and kind == "padded" else "aot_eager")
    assert_close(step(patched, **inputs), step(stock, **inputs))


def test_right_padding_compiles_whole_under_register(place, fresh_compiler):
    ours, stock = ours_and_stock("register", "qwen2", place, num_hidden_layers=1, layer_types=["sliding_attention"])
    ours.compile(fullgraph=True, backend="aot_eager")
    for rows in PADDINGS["right"], ANY_ENDS:
        inputs = padded(rows, place) | {"use_cache": False}
        assert_close(step(ours, **inputs), step(stock, **inputs))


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
