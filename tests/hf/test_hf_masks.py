"""Padding, packing and caches, and the calls that go to the stock code."""

import pytest
import torch
import transformers
from hf_models import assert_close, step, tiny, tokens, twins

import tilewright as tw
from tilewright.hf.masks import Mask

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


def test_offsets_with_padding_or_a_filled_cache_are_refused(on_reference):
    patched, _ = twins()
    offsets, cache = torch.tensor([0, 3, 7, 14]), patched(tokens(), use_cache=True).past_key_values
    for inputs in padded(PADDINGS["left"], "cpu"), {"input_ids": tokens(), "past_key_values": cache}:
        with pytest.raises(tw.UnsupportedError, match="cu_seq_lens_q needs"):
            patched(**inputs, cu_seq_lens_q=offsets)


def test_positions_that_pass_zero_are_one_sequence(on_reference):
    assert_close(*(model(tokens(), position_ids=torch.arange(-3, 4)[None]).logits for model in twins()))


@pytest.mark.parametrize("fused_loss", [False, True])
@pytest.mark.parametrize("given", ["labels", "shift_labels"])
def test_labels_on_right_padding_go_to_the_stock_code(given, fused_loss, on_reference):
    patched, stock = tiny(), tiny()
    tw.hf.patch(patched, fused_loss=fused_loss)
    inputs = padded(PADDINGS["right"], "cpu")
    with pytest.warns(UserWarning, match="outputs at right padding"):
        assert_close(*(step(model, **inputs | {given: tokens()}) for model in (patched, stock)))
    # The first pad is predicted from the last token.
    inputs["labels"][0, 4] = 9
    assert_close(step(patched, **inputs), step(stock, **inputs))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generating_from_right_padding_goes_to_the_stock_code(cache, on_reference):
    settings = {"max_new_tokens": 1, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    settings |= {"attention_mask": torch.tensor(PADDINGS["right"]), "cache_implementation": cache}
    with pytest.warns(UserWarning, match="outputs at right padding"):
        assert_close(*(model.eval().generate(tokens(), **settings).logits for model in twins()))


def test_a_mask_of_the_wrong_length(on_reference):
    with pytest.raises(ValueError, match="covers 7 tokens, and there are 5"):
        twins()[0](tokens(length=5), torch.tensor(PADDINGS["left"]), use_cache=False)


def test_a_mask_follows_a_layer_to_its_device():
    mask = Mask(None, torch.tensor([7, 7]), torch.tensor(PADDINGS["left"]).bool())
    moved = mask.on(torch.device("meta"))
    assert [x.is_meta for x in (moved.kv_start, moved.kv_len, moved.padding, mask.padding)] == [True] * 3 + [False]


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
    for layer in patched.model.layers:
        layer.self_attn.is_causal = False
    assert_close(patched(tokens()).logits, expected)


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
