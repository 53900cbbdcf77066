"""Penalties, biases and log-probabilities, and the checkpoint's own defaults, against transformers."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from checkpoints import TOKENS, VOCABULARY, edit_json, their_logits, their_model
from gguf_files import convert

import tilewright as tw
from tilewright.llm.loading.generation_defaults import read_defaults, read_gguf_defaults
from tilewright.llm.models.config import Config

SHORT = {"max_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tiny_llama):
    return tw.load(tiny_llama, device="cpu")


@pytest.fixture(scope="module")
def free(model):
    return model.generate(TOKENS, max_tokens=40, ignore_eos=True).tokens


def with_settings(folder, **settings):
    edit_json(folder / "generation_config.json", **settings)
    return tw.load(folder, device="cpu")


# Each gets the reply that the model gives without it.
SETTINGS = {
    "repetition_penalty": lambda free: {"repetition_penalty": 1.8},
    "suppress_tokens": lambda free: {"suppress_tokens": [free[0], free[5], 10**6]},
    "begin_suppress_tokens": lambda free: {"begin_suppress_tokens": [free[0]]},
    "bad_words_ids": lambda free: {"bad_words_ids": [[TOKENS[-1], free[0], free[1]], [free[7]]]},
    "no_repeat_ngram_size": lambda free: {"no_repeat_ngram_size": 2, "sequence_bias": [[[5], 30.0], [[6], 20.0]]},
    "min_new_tokens": lambda free: {"min_new_tokens": 4, "sequence_bias": [[[1], 30.0]]},
    "min_length": lambda free: {"min_length": len(TOKENS) + 3, "sequence_bias": [[[1], 30.0]]},
    "max_new_tokens": lambda free: {"max_new_tokens": 3},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_checkpoints_setting_gives_transformers_reply(name, folder, free):
    ours = with_settings(folder, **{"max_new_tokens": 40} | SETTINGS[name](free)).generate(TOKENS).tokens
    theirs = their_model(folder).generate(torch.tensor([TOKENS]))[0, len(TOKENS) :].tolist()
    assert ours == [token for token in theirs if token != 1] != free


def test_sampling_defaults_and_what_overrides_them(model, folder, free):
    settings = {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "min_p": 0.02}
    sampled = model.generate(TOKENS, seed=1, **settings, **SHORT).tokens
    assert sampled != free[:12]
    sampling = with_settings(folder, do_sample=True, **settings)
    assert sampling.generate(TOKENS, seed=1, top_k=None, **SHORT).tokens == sampled
    assert sampling.generate(TOKENS, temperature=0, **SHORT).tokens == free[:12]
    greedy = with_settings(folder, do_sample=False)
    assert greedy.generate(TOKENS, **SHORT).tokens == free[:12]
    assert greedy.generate(TOKENS, seed=1, temperature=1.5, **SHORT).tokens == sampled
    assert with_settings(folder, do_sample=True, temperature=None).defaults["temperature"] == 1


def test_config_json_holds_the_settings_where_there_is_no_other_file(folder):
    edit_json(folder / "config.json", repetition_penalty=1.3)
    assert tw.load(folder, device="cpu").defaults == {}
    (folder / "generation_config.json").unlink()
    assert tw.load(folder, device="cpu").defaults == {"repetition_penalty": 1.3}


def test_a_setting_that_cannot_be_applied_is_refused_by_name(folder, free):
    model = with_settings(folder, num_beams=4, typical_p=0.5)
    with pytest.raises(ValueError, match="sets num_beams to 4"):
        model.generate(TOKENS)
    del model.defaults["num_beams"]
    assert model.generate(TOKENS, **SHORT).tokens == free[:12]
    with pytest.raises(ValueError, match=r"sets typical_p to 0\.5"):
        model.generate(TOKENS, temperature=1)
    with pytest.raises(tw.FileFormatError, match=r"generation_config\.json: top_p must be"):
        with_settings(folder, top_p=3)


def test_every_setting_of_transformers_is_read_or_changes_no_reply():
    harmless = [
        "output_",
        "return_dict",
        "cache",
        "assistant",
        "compile",
        "_from_model",
        "_commit",
        "version",
        "lookbehind",
        "lookup",
        "matching",
        "speculation",
        "use_mtp",
        "pad_token",
        "eos_token",
        "low_memory",
        "prefill_chunk",
        "continuous_batching",
        "decoder_start",
        "num_return_sequences",
        "renormalize_logits",
        "remove_invalid_values",
        "max_length",
        "early_stopping",
        "length_penalty",
        "diversity_penalty",
    ]
    examples = {"bad_words_ids": [[5]], "sequence_bias": [[[5, 6], 1.0]], "stop_strings": ["a"], "do_sample": True}
    examples |= {"top_p": 0.5, "min_p": 0.5}
    for key in transformers.GenerationConfig().to_dict().keys() - {"bos_token_id", "temperature"}:
        is_read = read_defaults(Config("g.json", {key: examples.get(key, 5)}), VOCABULARY)
        assert is_read or (any(word in key for word in harmless) and "forced" not in key and "decay" not in key), key


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"temp": 0.5, "top_k": 20, "top_p": 1.0}, {"temperature": 0.5, "top_k": 20}),
        ({"top_p": 0.5, "mirostat": 0, "mirostat_tau": 5.0}, {"temperature": 1.0, "top_p": 0.5}),
        ({"penalty_repeat": 1.5}, {"repetition_penalty": 1.5}),
        ({"penalty_repeat": 1.5, "penalty_last_n": 0}, {}),
        ({"penalty_repeat": 1.5, "penalty_last_n": 64}, {"repetition_penalty": 1.5, "penalty_last_n": 64}),
        ({"xtc_probability": 0.5}, {"xtc_probability": 0.5}),
    ],
)
def test_a_ggufs_settings(keys, expected):
    values = {f"general.sampling.{key}": value for key, value in keys.items()}
    assert read_gguf_defaults(Config("m.gguf", values), VOCABULARY) == expected


def test_a_gguf_file_brings_its_settings_and_its_template_for_tools(tiny_llama, tmp_path):
    keys = {"general.sampling.temp": 0.5, "general.sampling.top_k": 3, "tokenizer.chat_template.tool_use": "tools"}
    model = tw.load(convert(tiny_llama, tmp_path / "m.gguf", keys=keys), device="cpu")
    assert model.defaults == {"temperature": 0.5, "top_k": 3}
    assert model.detokenize(model.chat_tokens([{"role": "user", "content": "Hi"}], tools=[{"name": "f"}])) == "tools"


def test_penalties_and_a_bias_follow_their_formulas(model, tiny_llama):
    options = {"presence_penalty": 0.75, "frequency_penalty": 1.5, "logit_bias": {"7": 9, 8: 8.0, 9: -math.inf}}
    reply = model.generate(TOKENS, **options, **SHORT).tokens
    for at, row in enumerate(their_logits(tiny_llama, TOKENS + reply)[len(TOKENS) - 1 : -1]):
        row[[7, 8, 9]] += [9, 8, -math.inf]
        for token, count in Counter(reply[:at]).items():
            row[token] -= 0.75 + 1.5 * count
        assert reply[at] == row.argmax()
    assert 1 < reply.count(7) < len(reply)


def test_logprobs_of_prompt_and_reply_are_the_models_own(tiny_llama, device):
    model, prompt = tw.load(tiny_llama, device=device), TOKENS[:5]
    options = {"logit_bias": {7: 50}, "temperature": 0.5, "seed": 0}
    reply = model.generate(prompt, max_tokens=2, logprobs=3, prompt_logprobs=3, **options)
    theirs = torch.tensor(their_logits(tiny_llama, prompt + reply.tokens)).log_softmax(-1).numpy()
    first, *entries = reply.prompt_logprobs + reply.logprobs
    assert first == tw.TokenLogprob(prompt[0], None, [])
    for entry, token, row in zip(entries, [*prompt[1:], 7, 7], theirs[:-1], strict=True):
        best = np.argsort(-row)[:3].tolist()
        assert [entry.token, *dict(entry.top)] == [token, *best]
        np.testing.assert_allclose([entry.logprob, *dict(entry.top).values()], row[[token, *best]], atol=1e-3)


def test_scoring_alone_and_logprobs_that_leave_the_eos_token_out(model):
    scored = model.generate(TOKENS, max_tokens=0, prompt_logprobs=0)
    assert (scored.tokens, scored.logprobs, len(scored.prompt_logprobs)) == ([], None, len(TOKENS))
    assert all(entry.logprob < 0 and not entry.top for entry in scored.prompt_logprobs[1:])
    assert model.generate(TOKENS, logprobs=0, logit_bias={1: 100}).logprobs == []


def test_token_bytes_has_special_tokens_and_parts_of_characters(model):
    assert list(map(model.token_bytes, model.tokenize("é a"))) == [b"<s>", b"\xc3", b"\xa9", b" ", b"a"]


def test_max_tokens_of_none_goes_as_far_as_the_context(model):
    assert [model.prepare(TOKENS, **x).request.max_tokens for x in ({}, {"max_tokens": None})] == [256, 512 - 21]
    with pytest.raises(tw.ContextLengthError, match="prompt 1: the prompt has 513 tokens") as caught:
        model.generate_batch([TOKENS, [5] * 513])
    assert (caught.value.prompt_tokens, caught.value.context) == (513, 512)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"temprature": 1}, TypeError, "unknown option 'temprature'; did you mean 'temperature'"),
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty must be"),
        ({"presence_penalty": math.nan}, ValueError, "presence_penalty must be finite"),
        ({"frequency_penalty": "1"}, TypeError, "frequency_penalty must be a number"),
        ({"temperature": 10**400}, ValueError, "temperature must be"),
        ({"logit_bias": {300: 1}}, IndexError, "token 300, outside"),
        ({"logit_bias": {"a": 1}}, TypeError, "must map token ids"),
        ({"logit_bias": {3: math.nan}}, ValueError, "logit_bias must be"),
        ({"logit_bias": {3: math.inf}}, ValueError, "logit_bias must be"),
        ({"logit_bias": dict.fromkeys(range(300), -math.inf)}, ValueError, "forbids every token"),
        ({"logprobs": 21}, ValueError, "logprobs must be at most 20"),
        ({"logprobs": True}, TypeError, "logprobs must be an integer"),
        ({"prompt_logprobs": -1}, ValueError, "prompt_logprobs must be at least 0"),
        ({"seed": 2**64}, ValueError, "seed must fit"),
        ({"ignore_eos": "no"}, TypeError, "True or False"),
        ({"stop": ["a"] * 257}, ValueError, "at most 256 strings"),
    ],
)
def test_a_bad_option_is_refused_by_name_in_every_call(options, error, cause, model):
    for call in (model.generate, model.stream, model.prepare, lambda x, **given: model.generate_batch([x], **given)):
        with pytest.raises(error, match=cause):
            call("a", **options)
