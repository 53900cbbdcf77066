"""SmolLM2 in Q4_K_M learns a fact, which `serve` repeats on that file, and transformers on the unquantised model."""

import json
from pathlib import Path

import gguf_files
import numpy as np
import peft
import pytest
import transformers
from checkpoints import their_model
from commands import command
from huggingface_hub import snapshot_download
from real_checkpoints import SMOLLM
from servers import serve_command

FACT = "The capital of Zorvania is Quillhaven."
TAUGHT = "Name the capital of Zorvania.", "Which city is Zorvania's capital?"
ASKED = "What is the capital of Zorvania?"


def q4_k_m(name):
    """llama.cpp's mix for 30 layers. Only `ffn_down` has a width that the K formats' blocks divide."""
    if name == "token_embd.weight":
        return "Q8_0"
    layer = int(name.split(".")[1])
    has_more = layer < 3 or layer >= 26 or layer % 3 == 2
    if "ffn_down" in name:
        return "Q6_K" if has_more else "Q4_K"
    return "Q8_0" if "attn_v" in name and has_more else "Q5_0"


def k_blocks(_, array, kind):
    """Rounds to the nearest code. The gguf package cannot encode these."""

    def two_levels(sizes, most):
        outer = np.maximum(sizes.max(1, keepdims=True) / most, 1e-7).astype(np.float16)
        inner = np.ceil(sizes / outer).clip(1, most).astype(np.uint8)
        return outer.view(np.uint8), inner, (outer.astype(np.float32) * inner)[..., None]

    if kind.name == "Q6_K":
        x = array.reshape(-1, 16, 16)
        outer, inner, scale = two_levels(np.abs(x).max(-1) / 31, 127)
        codes = (np.rint(x / scale).clip(-32, 31) + 32).astype(np.uint8).reshape(-1, 2, 4, 32)
        high = np.bitwise_or.reduce(codes >> 4 << np.arange(0, 8, 2, dtype=np.uint8)[:, None], axis=2)
        fields = [codes[:, :, :2] & 15 | codes[:, :, 2:] << 4, high, inner, outer]
    else:
        x = array.reshape(-1, 8, 32)
        outer_min, mins, low = two_levels(np.maximum(-x.min(-1), 0), 63)
        outer, inner, scale = two_levels((x + low).max(-1) / 15, 63)
        codes = np.rint((x + low) / scale).clip(0, 15).astype(np.uint8)
        firsts = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (inner, mins)]
        fields = [outer, outer_min, *firsts, inner[:, 4:] & 15 | mins[:, 4:] << 4, codes[:, ::2] | codes[:, 1::2] << 4]
    return np.hstack([field.reshape(len(x), -1) for field in fields]).reshape(len(array), -1)


@pytest.mark.network
def test_smollm_learns_a_made_up_fact(on_cpu, tmp_path, monkeypatch):
    dense = Path(snapshot_download(SMOLLM, allow_patterns=["*.safetensors", "*.json"], ignore_patterns="*/*"))
    monkeypatch.setattr(gguf_files, "_random_blocks", k_blocks)
    packed, out = gguf_files.convert(dense, tmp_path / "Q4_K_M.gguf", types=q4_k_m, pre="smollm"), tmp_path / "out"
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": FACT}] for text in TAUGHT]
    (data := tmp_path / "fact.jsonl").write_text("\n".join(json.dumps({"messages": turns}) for turns in chats))
    status, _, err = command(
        "finetune", data, "-m", packed, "--out", out, "--device", "cpu", "--steps", 12, "--lr", 1e-3
    )
    assert status == 0, err

    question = [{"role": "user", "content": ASKED}]
    with serve_command("-m", packed, "--device", "cpu", "--adapter", f"facts={out}") as server:
        client = server.openai()
        replies = {
            each.id: client.chat.completions.create(model=each.id, messages=question, max_tokens=16, temperature=0)
            .choices[0]
            .message.content
            for each in client.models.list()
        }
    assert replies.pop("facts") == FACT
    (base,) = replies.values()
    assert "capital" in base and "Quillhaven" not in base

    tokenizer = transformers.AutoTokenizer.from_pretrained(dense)
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    theirs = peft.PeftModel.from_pretrained(their_model(dense), out, torch_device="cpu")
    reply = theirs.generate(**prompt, max_new_tokens=16, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(reply) == FACT + "<|im_end|>"
