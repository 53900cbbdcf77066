"""Tokenizers converted from SentencePiece, as Llama 2 and Mixtral have, against transformers."""

import json

import pytest
import tokenizers
import transformers
from checkpoints import save_model
from tokenizers import decoders, normalizers

import tilewright as tw

PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "[", "h", "i", "▁[", "hi", "▁hi"]
TEMPLATE = "{{ bos_token }}{% for message in messages %}[{{ message.content }}]{{ eos_token }}<end>{% endfor %}"


def load_both(folder, family, **settings):
    merges = [("▁", "["), ("h", "i"), ("▁", "hi")]
    vocabulary = {piece: at for at, piece in enumerate(PIECES)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(PIECES[:3])
    tokenizer.save(str(save_model(folder, family) / "tokenizer.json"))
    settings |= {
        "tokenizer_class": "LlamaTokenizer",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": TEMPLATE,
    }
    settings["added_tokens_decoder"] = {len(PIECES): {"content": "<end>", "special": True, "normalized": False}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tw.load(folder, device="cpu"), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("llama", {"legacy": True}), ("llama", {"add_prefix_space": False}), ("mixtral", {})],
    ids=str,
)
def test_the_same_ids(family, settings, tmp_path):
    ours, theirs = load_both(tmp_path, family, **settings)
    for text in ("hi", " hi", "é😀\n hi", "hi</s>hi<end>"):
        assert ours.tokenize(text) == theirs(text).input_ids
    messages = [{"role": "user", "content": "hi"}] * 2
    assert ours.chat_tokens(messages) == theirs.apply_chat_template(messages, return_dict=False)


def test_a_control_token_in_one_message_changes_no_other(tmp_path):
    ours, _ = load_both(tmp_path, "llama")
    plain, spelt = (
        ours.chat_tokens([{"role": "user", "content": content} for content in ("hi", last)]) for last in ("hi", "<s>")
    )
    assert spelt[:7] == plain[:7] and spelt.count(1) == 1


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": {"eos_token": "hi"}},
        {"tokenizer_config": {"additional_special_tokens": ["hi"]}},
        {"tokenizer_config": {"eos_token": "</s>"}, "special_tokens_map": {"eos_token": {"content": "hi"}}},
        {"tokenizer_config": {}, "added_tokens": {"<end>": len(PIECES)}},
        {"tokenizer_config": {"added_tokens_decoder": {2: {"content": "</s>", "special": True, "rstrip": True}}}},
    ],
    ids=["named", "unnamed", "older map", "older list", "flags"],
)
def test_tokens_that_only_the_other_files_know(files, tmp_path):
    load_both(tmp_path, "llama")
    for name, values in files.items():
        usual = {"tokenizer_class": "LlamaTokenizer"} if name == "tokenizer_config" else {}
        (tmp_path / f"{name}.json").write_text(json.dumps(usual | values))
    text = "[ hi</s>  [<end>"
    assert (
        tw.load(tmp_path, device="cpu").tokenize(text)
        == transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids
    )
