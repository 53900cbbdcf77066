"""Real checkpoints against transformers, in float32."""

import functools

import numpy as np
import pytest
import torch
import transformers
from checkpoints import their_model
from real_checkpoints import GRANITE, SMOLLM

import tilewright as tw

pytestmark = pytest.mark.network

HAS_CUDA = torch.cuda.is_available()


@functools.cache
def theirs(name, prompt, new_tokens):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), their_model(name)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    with torch.no_grad():
        reply = model.generate(ids, max_new_tokens=new_tokens, do_sample=False, eos_token_id=None)[0, ids.shape[1] :]
        return ids[0].tolist(), model(ids).logits[0].numpy(), reply.tolist()


@pytest.mark.parametrize("device", ["cpu", "webgpu"])
def test_smollm_logits_and_greedy_tokens(device):
    prompt = "The sky is blue, said the café's owner, because"
    ids, logits, reply = theirs(SMOLLM, prompt, 64)
    model = tw.load(SMOLLM, device=device, dtype="float32")
    assert model.tokenize(prompt) == ids
    np.testing.assert_allclose(model.logits(ids), logits, atol=1e-3)
    count = 8 if device == "webgpu" and not HAS_CUDA else 64
    assert model.generate(prompt, max_tokens=count, ignore_eos=True).tokens == reply[:count]


def test_granite_logits_and_greedy_tokens():
    """One test for both devices, so that two copies of this model are never in memory at once."""
    ids, logits, reply = theirs(GRANITE, "The capital of France is", 4)
    for device in ("cpu", "webgpu") if HAS_CUDA else ("cpu",):
        model = tw.load(GRANITE, device=device, dtype="float32")
        np.testing.assert_allclose(model.logits(ids), logits, atol=1e-3)
        assert model.generate(ids, max_tokens=4, ignore_eos=True).tokens == reply
        del model


def test_smollm_chat_template():
    messages = [{"role": "user", "content": "Hi 🙂"}, {"role": "assistant", "content": "Hello"}] * 2
    expected = transformers.AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    assert tw.load(SMOLLM, device="cpu")._prompt_ids(messages) == expected
