"""The states of recurrent layers, in transformers' caches."""

import pickle

import pytest
import torch
import transformers
from hf_models import assert_close, step, tokens, twins

import tilewright as tw

pytestmark = pytest.mark.filterwarnings("error:tilewright hands")
each_kind = pytest.mark.parametrize("family", ["qwen3_5_text", "granitemoehybrid", "lfm2"])
PACKED = torch.tensor([[0, 1, 0, 1, 2, 3, 4], [0, 1, 2, 3, 0, 1, 2]])


@each_kind
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_cache_passes_between_patched_and_stock_models(cache, family, where):
    patched, stock = (model.eval() for model in twins(family, where))
    ids, results = tokens(where, length=12), []
    for models in (patched, stock, patched, patched, stock), (stock,) * 5:
        sizes = {"max_cache_len": 16} if cache == "static" else {}
        held = getattr(transformers, f"{cache.title()}Cache")(config=stock.config, **sizes)
        with torch.no_grad():
            chunks = zip(models, ids.split([2, 1, 5, 1, 3], dim=1), strict=True)
            results.append([model(chunk, past_key_values=held).logits for model, chunk in chunks])
    assert_close(*results)


@each_kind
def test_a_rejected_draft_is_undone(family, on_reference):
    patched, stock = (model.eval() for model in twins(family))
    if not hasattr(transformers.DynamicCache, "get_recurrent_states_to_keep"):
        pytest.skip("this release of transformers cannot rewind a recurrent state")
    ids = tokens(batch=1, length=5).repeat(1, 2)
    settings = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    assert_close(*(model.generate(ids, prompt_lookup_num_tokens=3, **settings).logits for model in (patched, stock)))


@each_kind
def test_packing_by_seq_idx_or_by_positional_arguments(family, on_reference):
    patched, _ = twins(family)
    expected = patched.model(tokens(), position_ids=PACKED).last_hidden_state
    assert_close(patched.model(tokens(), None, PACKED).last_hidden_state, expected)
    assert_close(patched.model(tokens(), seq_idx=(PACKED == 0).cumsum(1)).last_hidden_state, expected)


def test_a_packed_row_leaves_the_state_of_its_last_sequence(on_reference):
    patched, stock = twins("qwen3_5_text")
    states = patched(tokens(), position_ids=PACKED, use_cache=True).past_key_values.layers[0].recurrent_states[0]
    for row, start in enumerate([2, 4]):
        cache = stock(tokens()[row, None, start:], use_cache=True).past_key_values
        assert_close(states[row], cache.layers[0].recurrent_states[0][0])


def test_offsets_after_a_filled_cache_are_refused(on_reference):
    patched, _ = twins("lfm2")
    cache = patched(tokens(), use_cache=True).past_key_values
    with pytest.raises(tw.UnsupportedError, match="cu_seq_lens_q needs"):
        patched(tokens(), past_key_values=cache, cu_seq_lens_q=torch.tensor([0, 3, 7, 14]))


def test_a_granite_with_no_recurrent_layer(on_reference):
    results = []
    for model in twins("granitemoehybrid", layer_types=["attention"] * 2, num_local_experts=0):
        cache = transformers.DynamicCache(config=model.config)
        results.append(step(model, input_ids=tokens(), position_ids=torch.arange(7)[None], past_key_values=cache))
    assert_close(*results)


def test_a_pickled_copy_is_patched(on_reference):
    patched, stock = twins("qwen3_5_text")
    assert_close(step(pickle.loads(pickle.dumps(patched)), input_ids=tokens()), step(stock, input_ids=tokens()))


def test_a_hybrid_compiles_whole(place, fresh_compiler):
    patched, stock = twins("qwen3_5_text", place)
    patched.compile(fullgraph=True, backend="aot_eager")
    assert_close(*(step(model, input_ids=tokens(place), use_cache=False) for model in (patched, stock)))
