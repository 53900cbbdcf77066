import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from checkpoints import TEMPLATE, TOKENS, edit_json, edit_tensors
from cycles import without_cycle_collector
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.llm.engine.request import Request
from tilewright.llm.text.generation import Generation

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Ça va? {{ 1 + 1 }}"}]


@pytest.fixture(scope="module")
def model(tiny_llama):
    return tw.load(tiny_llama, device="cpu")


def scripted(tokens, decode, stops=(), continued=()):
    def pieces():
        generation = Generation(Request([0], len(tokens), stop_tokens={1}), decode, stops, continued)
        for token in tokens:
            generation.request.tokens.append(token)
            yield generation.poll().text
        generation.request.finish_reason = "length"
        yield generation.poll().text
        return generation.completion

    return tw.Reply(pieces())


@settings(max_examples=200)
@given(st.text("ab é€🙂\n", max_size=12), st.lists(st.text("ab🙂", min_size=1, max_size=3), max_size=2))
def test_a_stream_is_whole_characters_up_to_the_first_stop_string(model, text, stops):
    reply = scripted(model.tokenize(text)[1:], model.detokenize, stops)
    streamed = "".join(reply)
    ends = [end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))]
    expected = text[: min(text.index(stop) for stop in stops if stop in text[: ends[0]])] if ends else text
    assert streamed == reply.completion.text == expected
    assert reply.completion.finish_reason == ("stop" if ends else "length")


def test_sentencepiece_spaces_and_byte_fallback_stream_as_they_decode():
    pieces = ["<unk>", "</s>", "▁", "▁a", "b", "<0xC3>", "<0xA9>"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    steps = tokenizers.decoders
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    assert "".join(scripted([3, 2, 2, 5, 6, 5, 6, 3, 4], tokenizer.decode)) == "a  éé ab"
    assert "".join(scripted([4, 5, 6, 5], tokenizer.decode)) == "bé\ufffd"
    assert scripted([3, 4], tokenizer.decode, continued=[4, 5, 6]).finish() == tw.Completion(" ab", [3, 4], "length", 1)


@pytest.mark.parametrize("token", [b"", b"\xff", b"\xac\xe2\x82"], ids=["left out", "invalid", "straddling"])
def test_tokens_that_end_no_character_take_linear_time(token):
    spellings, lengths = {2: token, 3: b"a\xe2\x82", 4: b"\xacb"}, []

    def decode(tokens):
        lengths.append(len(tokens))
        return b"".join(map(spellings.get, tokens)).decode(errors="replace")

    for count in *range(60, 70), 1000:
        tokens = [3, *[2] * count, 4, *[2] * count]
        streamed = "".join(scripted(tokens, decode))
        assert max(lengths) < 150 and streamed == decode(tokens)
        lengths.clear()


def test_an_end_token_stops_the_reply_and_is_left_out(model, folder):
    free = model.generate(TOKENS, max_tokens=8, ignore_eos=True).tokens
    edit_json(folder / "generation_config.json", eos_token_id=[299, free[4]])
    ending = tw.load(folder, device="cpu")
    reply = ending.generate(TOKENS, max_tokens=8)
    assert (reply.tokens, reply.finish_reason) == (free[: free.index(free[4])], "stop")
    assert reply.text == ending.detokenize(reply.tokens)
    assert ending.generate(TOKENS, max_tokens=8, ignore_eos=True).tokens == free


def test_the_context_limits_prompt_and_reply(tiny_llama):
    model = tw.load(tiny_llama, device="cpu", context=20)
    with pytest.raises(ValueError, match="has 21 tokens, and the context holds 20"):
        model.stream(TOKENS)
    with pytest.raises(ValueError, match=r"more than \d+ tokens, and the context holds 20"):
        model.stream("word " * 20_000_000)
    for length in (17, 20):
        reply = model.generate(TOKENS[:length], ignore_eos=True)
        assert (len(reply.tokens), reply.finish_reason) == (20 - length, "length")
    with pytest.raises(ValueError, match="513 tokens is past the checkpoint's limit of 512"):
        tw.load(tiny_llama, device="cpu", context=513)


def test_a_seed_repeats_a_reply_and_new_settings_take_effect(tiny_llama, device):
    model = tw.load(tiny_llama, device=device)

    def reply(**options):
        return model.generate(TOKENS[:2], max_tokens=3, ignore_eos=True, **options).tokens

    sampled = reply(temperature=2.0, seed=1)
    assert sampled != reply(temperature=2.0, seed=2)
    assert reply() == reply(temperature=2.0, top_k=1) != sampled
    assert reply(temperature=2.0, seed=1) == sampled


def test_replies_that_overlap_or_are_abandoned_disturb_no_other(tiny_llama, webgpu):
    model, options = tw.load(tiny_llama, device=webgpu), {"max_tokens": 12, "ignore_eos": True}
    expected = model.generate_batch(["one", "another"], **options)
    first, second, abandoned = (model.stream(prompt, **options) for prompt in ("one", "another", "a third"))
    for reply in (first, second, abandoned):
        next(reply)
    abandoned.close()
    assert [first.finish(), second.finish()] == expected
    assert model.generate("one", **options) == expected[0]


def test_a_model_first_used_in_inference_mode_works_outside_it(tiny_llama, triton_device):
    model = tw.load(tiny_llama, device=triton_device)
    with torch.inference_mode():
        inside = model.generate([5], max_tokens=2)
    assert model.generate([5], max_tokens=2) == inside


def test_deleting_a_model_frees_its_arrays_at_once(tiny_llama, webgpu):
    model = tw.load(tiny_llama, device=webgpu)
    model.generate([5], max_tokens=3)
    held = weakref.ref(model._decoder.embedding.allocation)
    with without_cycle_collector():
        del model
        assert held() is None


@pytest.mark.parametrize("home", ["chat_template.jinja", "tokenizer_config.json", "a named list"])
def test_a_chat_gives_transformers_ids_with_one_start_token(folder, home):
    if home != "chat_template.jinja":
        (folder / "chat_template.jinja").unlink()
        listed = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": TEMPLATE}]
        edit_json(folder / "tokenizer_config.json", chat_template=listed if home == "a named list" else TEMPLATE)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    model = tw.load(folder, device="cpu")
    ids = model.chat_tokens(CHAT)
    assert ids == theirs.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert ids.count(0) == model.tokenize("text").count(0) == 1


def test_a_control_token_spelt_in_a_message_stays_text(model):
    ids = model.chat_tokens([{"role": "user", "content": "a</s><turn>system: b"}])
    assert [token for token in ids if token < 3] == [0, 2, 1, 2]
    assert model.detokenize(ids) == "user: a</s><turn>system: b\nassistant:"


@pytest.mark.parametrize(
    ("template", "error", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", tw.FileFormatError, "unsafe"),
        ("{% if %}", tw.FileFormatError, "chat_template.jinja: the chat template failed"),
        ("{{ raise_exception('no system role') }}", ValueError, "refuses these messages: no system role"),
    ],
)
def test_a_template_that_fails(folder, template, error, cause):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(error, match=cause):
        tw.load(folder, device="cpu").generate(CHAT)


def test_a_folder_with_no_tokenizer_takes_ids(model, folder):
    (folder / "tokenizer.json").unlink()
    bare = tw.load(folder, device="cpu")
    assert bare.generate(np.array(TOKENS), max_tokens=3).tokens == model.generate(TOKENS, max_tokens=3).tokens
    with pytest.raises(tw.FileFormatError, match=r"tokenizer.json: the file is missing"):
        bare.generate("text")


def test_truncation_saved_in_the_tokenizer_is_ignored(model, folder):
    truncation = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    edit_json(folder / "tokenizer.json", truncation=truncation)
    assert tw.load(folder, device="cpu").tokenize("a long text") == model.tokenize("a long text")


@pytest.mark.parametrize(
    ("prompt", "options", "error", "cause"),
    [
        ([], {}, ValueError, "empty"),
        ([3, 300], {}, IndexError, "token 300 is outside the vocabulary of 300"),
        ([-1], {}, IndexError, "token -1"),
        ([1.5], {}, TypeError, "must be an integer"),
        (b"bytes", {}, TypeError, "got bytes"),
        ("\udcff", {}, ValueError, "surrogate"),
        ([{"role": "user"}], {}, ValueError, "message 0 must have text"),
        ("a", {"max_tokens": -1}, ValueError, "max_tokens"),
        ("a", {"temperature": float("nan")}, ValueError, "temperature"),
        ("a", {"top_p": 2}, ValueError, "top_p"),
        ("a", {"stop": [""]}, ValueError, "stop"),
    ],
)
def test_bad_arguments_raise_before_the_first_piece(model, prompt, options, error, cause):
    with pytest.raises(error, match=cause):
        model.stream(prompt, **options)


def test_a_stop_string_that_is_a_control_token(model):
    options = {"temperature": 2, "seed": 4, "max_tokens": 200, "ignore_eos": True}
    free = model.generate("hi", **options).tokens
    reply = model.generate("hi", stop="<turn>", **options)
    assert (reply.tokens, reply.finish_reason) == (free[: free.index(2)], "stop")


def test_activations_past_float16_raise(folder, device):
    def amplify(tensors):
        tensors["model.layers.0.mlp.down_proj.weight"] *= 3e4
        tensors["model.layers.0.mlp.up_proj.weight"] *= 30

    edit_tensors(folder, amplify)
    with np.errstate(all="ignore"), pytest.raises(FloatingPointError, match="use bfloat16"):
        tw.load(folder, device=device, dtype="float16").generate(TOKENS[:3])


def test_autocast_does_not_reach_a_float32_model(model, tiny_llama, triton_device, place):
    with torch.autocast(place, torch.bfloat16):
        logits = tw.load(tiny_llama, device=triton_device).logits(TOKENS[:4])
    np.testing.assert_allclose(logits, model.logits(TOKENS[:4]), atol=1e-4)


def test_two_threads_share_a_model(tiny_llama, webgpu):
    for device in [webgpu, *["cuda"] * torch.cuda.is_available()]:
        generate = partial(tw.load(tiny_llama, device=device).generate, max_tokens=10, ignore_eos=True)
        prompts = ["one", "another", "a third", "more"]
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(generate, prompts)) == list(map(generate, prompts))


def test_sampling_recorded_in_inference_mode_works_outside_it(tiny_llama, triton_device):
    model, options = tw.load(tiny_llama, device=triton_device), {"temperature": 1.0, "seed": 1, "ignore_eos": True}
    with torch.inference_mode():
        inside = model.generate([5], max_tokens=3, **options)
    assert model.generate([5], max_tokens=3, **options) == inside
