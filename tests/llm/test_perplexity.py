import json
import math

import pytest
import torch
import transformers
from checkpoints import edit_json, their_model
from commands import command

import tilewright as tw
from tilewright.llm.perplexity import measure_perplexity
from tilewright.runtime.registry import get_device

TEXT = "The quick brown fox\njumps over the lazy dog in Köln.\n"


def their_perplexity(folder, context, stride):
    """Each token alone, behind what the first window that holds it has."""
    tokenizer, model = transformers.PreTrainedTokenizerFast.from_pretrained(folder), their_model(folder)
    ids, losses = tokenizer(TEXT).input_ids, []
    for at in range(1, len(ids)):
        stop = min(next(end for end in range(context, 10**6, stride) if end > at), len(ids))
        window = torch.tensor([ids[max(stop - context, 0) : at + 1]])
        if ids[0] == tokenizer.bos_token_id:
            window[0, 0] = ids[0]
        labels = torch.full_like(window, -100)
        labels[0, -1] = ids[at]
        with torch.no_grad():
            losses.append(model(window, labels=labels).loss.item())
    return pytest.approx(math.exp(sum(losses) / len(losses)), rel=1e-5), len(losses)


def test_on_each_device_no_logits_are_read_back(tiny_llama, device, monkeypatch):
    model = tw.load(tiny_llama, device=device)
    owner, sizes = type(get_device(device)), []
    start_read = owner.start_read
    monkeypatch.setattr(owner, "start_read", lambda self, x: sizes.append(math.prod(x.shape)) or start_read(self, x))
    result = measure_perplexity(model, TEXT, 40)
    assert (result.perplexity, result.tokens) == their_perplexity(tiny_llama, 40, 20)
    assert max(sizes) < model.vocab_size


@pytest.mark.parametrize(
    ("has_bos", "context", "stride"), [(True, 16, 15), (False, 16, 15), (False, 2, 1), (True, 55, 3)]
)
def test_windows(folder, has_bos, context, stride):
    if not has_bos:
        edit_json(folder / "tokenizer.json", post_processor=None)
    model, seen = tw.load(folder, device="cpu"), []
    result = measure_perplexity(model, TEXT, context, stride, lambda *counts: seen.append(counts))
    assert (result.perplexity, result.tokens) == their_perplexity(folder, context, stride)
    assert result.tokens == len(TEXT.encode()) - (not has_bos) and seen[-1] == (result.tokens, result.tokens)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_the_command_gives_transformers_loss(folder, tmp_path, encoding, newline):
    edit_json(folder / "generation_config.json", do_sample=True, temperature=2.0, repetition_penalty=2.0)
    (path := tmp_path / "text.txt").write_text(TEXT, encoding, newline=newline)
    ids = transformers.PreTrainedTokenizerFast.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    result = json.loads(command("perplexity", path, "-m", folder, "--device", "cpu", "--json")[1])
    assert result["perplexity"] == pytest.approx(their_model(folder)(ids, labels=ids).loss.exp().item(), rel=1e-5)
    assert (result["tokens"], result["context"], result["stride"]) == (ids.shape[1] - 1, 512, 256)


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        (b"", [], "there is no text to score"),
        (b"K\xf6ln", [], "byte 1 is not valid UTF-8"),
        (b"text", ["--context", 513], "past the checkpoint's limit of 512"),
        (b"text", ["--context", 8, "--stride", 8], "the stride must be from 1 to 7"),
    ],
)
def test_mistakes(tiny_llama, text, flags, cause):
    status, out, err = command("perplexity", "-", "-m", tiny_llama, "--device", "cpu", *flags, piped=text)
    assert (status, out) == (1, "") and cause in err
