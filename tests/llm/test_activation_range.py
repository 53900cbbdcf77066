"""A bfloat16 model whose activations are far past float16, in which WebGPU's GEMMs and attention multiply."""

import numpy as np
import pytest
import torch
from checkpoints import TOKENS, edit_tensors, save_model, their_logits, their_model

import tilewright as tw

# The residual stream, the values and the MLP's hidden units all grow. One layer's keys shrink as its queries grow.
POWERS = {
    "embed_tokens": 24,
    "v_proj": 24,
    "up_proj": 24,
    "w3": 24,
    "1.self_attn.q_proj": 20,
    "1.self_attn.k_proj": -20,
}


def magnify(tensors):
    for name, tensor in tensors.items():
        tensor *= 2.0 ** sum(power for part, power in POWERS.items() if part in name)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_logits_are_as_close_to_float32_as_in_transformers(family, webgpu, tmp_path):
    edit_tensors(save_model(tmp_path, family, torch.bfloat16, head_dim=64, tie_word_embeddings=False), magnify)
    states = their_model(tmp_path)(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states
    assert (states[1] - states[0]).abs().median() > 65504
    exact = their_logits(tmp_path, TOKENS)
    # The median over tokens, because rounding can flip a close choice of expert, for either side.
    ours, theirs = (
        np.median(np.abs(logits - exact).max(-1))
        for logits in (tw.load(tmp_path, device=webgpu).logits(TOKENS), their_logits(tmp_path, TOKENS, torch.bfloat16))
    )
    assert ours < 1.5 * theirs < exact.std() / 4
