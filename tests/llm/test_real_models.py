"""Real checkpoints against transformers, in float32."""

import json

import numpy as np
import pytest
import torch
import transformers
from checkpoints import their_logits
from real_checkpoints import GRANITE, SMOLLM

import tilewright as tw

pytestmark = pytest.mark.network

HAS_CUDA = torch.cuda.is_available()


def assert_matches(name, device, prompt, new_tokens):
    """One pass of transformers over the prompt and our reply gives the logits, and its own choice at every step."""
    ids = transformers.AutoTokenizer.from_pretrained(name)(prompt).input_ids
    model = tw.load(name, device=device, dtype="float32")
    assert model.tokenize(prompt) == ids
    logits, reply = model.logits(ids), model.generate(prompt, max_tokens=new_tokens, ignore_eos=True).tokens
    del model
    theirs = their_logits(name, ids + reply)
    np.testing.assert_allclose(logits, theirs[: len(ids)], atol=1e-3)
    assert len(reply) == new_tokens and reply == theirs[len(ids) - 1 : -1].argmax(-1).tolist()


@pytest.mark.parametrize("device", ["cpu", "webgpu"])
def test_smollm_logits_and_greedy_tokens(device):
    if device == "webgpu" and not HAS_CUDA:
        # In software, each token takes seconds.
        assert_matches(SMOLLM, device, "The sky is", 3)
    else:
        assert_matches(SMOLLM, device, "The sky is blue, said the café's owner, because", 64)


def test_granite_logits_and_greedy_tokens():
    """One test for both devices, so that two copies of this model are never in memory at once."""
    for device in ("cpu", "webgpu") if HAS_CUDA else ("cpu",):
        assert_matches(GRANITE, device, "The capital of France is", 4)


def test_smollm_chat_template_and_schema():
    messages = [{"role": "user", "content": "Hi 🙂"}, {"role": "assistant", "content": "Hello"}] * 2
    model, theirs = tw.load(SMOLLM, device="cpu"), transformers.AutoTokenizer.from_pretrained(SMOLLM)
    expected = theirs.apply_chat_template(messages[:3], add_generation_prompt=True, return_dict=False)
    assert model.chat_tokens(messages[:3]) == expected
    expected = theirs.apply_chat_template(messages, continue_final_message=True, return_dict=False)
    assert model.chat_tokens(messages) == expected

    schema = {"type": "object", "properties": {"capital": {"type": "string"}}, "required": ["capital"]}
    question = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    reply = model.generate(question, schema=schema | {"additionalProperties": False})
    assert json.loads(reply.text) == {"capital": "Paris"}


@pytest.mark.gpu
def test_granite_calls_a_tool_and_reads_its_result():
    model = tw.load(GRANITE, dtype="float32")
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "Get the current weather in a city", "parameters": city}
    options = {"tools": [{"type": "function", "function": function}], "max_tokens": 48}
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    reply = model.generate(messages, **options)
    assert (reply.tool_calls, reply.finish_reason) == ([tw.ToolCall("", "get_weather", {"city": "Oslo"})], "tool_calls")
    messages += [
        {"role": "assistant", "content": reply.text, "tool_calls": reply.tool_calls},
        {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": '{"celsius": 17, "sky": "clear"}'},
    ]
    answer = model.generate(messages, **options)
    assert "17" in answer.text and not answer.tool_calls
