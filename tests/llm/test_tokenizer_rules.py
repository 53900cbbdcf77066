"""What a family adds to its tokenizer's files: its pattern, Kimi's tiktoken.model, and the ends of its turns."""

import base64
import json

import pytest
import tokenizers
import transformers
from checkpoints import edit_json
from gguf_files import convert
from gguf_vocabularies import DECOMPOSED, TEXTS, save_vocabulary

import tilewright as tw
from tilewright.llm.loading.tokenizer_files import read_tokenizer


def test_qwen_3_5_cuts_by_its_own_pattern_whatever_it_was_saved_with(tmp_path):
    saved = save_vocabulary(tmp_path, "qwen2")
    transformers.AutoConfig.for_model("qwen3_5").save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    text, theirs = "".join(TEXTS) + DECOMPOSED, transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert read_tokenizer(tmp_path, "qwen3_5").encode(text) == theirs.encode(text) != saved.encode(text).ids


@pytest.fixture
def kimi(tmp_path):
    words = [*(bytes([byte]) for byte in range(256)), b"bc", b"ab", b"xyz", b"aB", "好".encode()[:2], "好".encode()]
    lines = (f"{base64.b64encode(word).decode()} {rank}\n" for rank, word in enumerate(words))
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    named = {262: "[EOS]", 264: "<|im_end|>", 279: "<|im_middle|>"}
    listed = {id_: {"content": name, "special": True} for id_, name in named.items()}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": listed, "eos_token": "[EOS]"}))
    return tmp_path


def test_kimis_tiktoken_file(kimi):
    tokenizer = read_tokenizer(kimi, "deepseek_v3")
    # The lower rank merges first, a word that is a token stays whole, and a capital starts a word.
    assert tokenizer.encode("abc\nxyz\naB好<|im_middle|>") == [97, 256, 10, 258, 10, 97, 66, 261, 279]
    assert tokenizer.decode([*tokenizer.encode("é 好"), 263]) == "é 好"
    assert tokenizer.eos_tokens() == {262, 264}
    edit_json(kimi / "tokenizer_config.json", added_tokens_decoder={})
    assert not read_tokenizer(kimi, "llama").is_present


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("AQ== 1\n", "AQ==\n", "line 2 is not a token"),
        ("AQ== 1\n", "A?== 1\n", "line 2 is not a token"),
        ("AQ== 1\n", "", "must count up"),
        ("AQ== 1\n", "AQEB 1\n", "each byte must be a token"),
    ],
)
def test_a_damaged_tiktoken_file_is_refused(old, new, cause, kimi):
    path = kimi / "tiktoken.model"
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(tw.FileFormatError, match=cause):
        read_tokenizer(kimi, "deepseek_v3")


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<|return|>", "<|call|>"], ["<|end|>"]),
        (["<turn|>", "<|tool_response>"], ["<tool_call|>"]),
        (["<|user|>", "<|observation|>"], ["<|assistant|>"]),
        (["<|im_end|>"], ["<|im_middle|>"]),
        (["<SPECIAL_12>"], ["<SPECIAL_11>"]),
        ([], ["<|user|>"]),
    ],
    ids=["gpt-oss", "gemma", "glm", "kimi", "nemotron", "no observation"],
)
def test_a_turn_ends_at_its_familys_tokens_in_both_kinds_of_file(ends, others, folder, tmp_path):
    core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    core.add_special_tokens([*ends, *others])
    core.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("".join([*ends, *others]))
    for path in folder, convert(folder, tmp_path / "m.gguf"):
        stops = tw.load(path, device="cpu").prepare("a").request.stop_tokens
        assert set(map(core.id_to_token, stops)) == {"</s>", *ends}
