"""A GGUF's tokenizer against the tokenizer.json that it was converted from."""

import re
import shutil

import pytest
import tokenizers
import transformers
from checkpoints import save_model
from gguf import TokenType
from gguf_files import convert, vocabulary
from gguf_vocabularies import DECOMPOSED, KINDS, PATTERNS, SIZE, TEXTS, UNSEEN, save_vocabulary

import tilewright as tw
from tilewright.llm.loading.gguf.tokenizer import read_gguf_tokenizer
from tilewright.llm.models.config import Config

CHAT = [
    {"role": "user", "content": "café  🙂"},
    {"role": "assistant", "content": " 123"},
    {"role": "user", "content": "a"},
]
BYTES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("weights"), vocab_size=SIZE, num_hidden_layers=1)


def sentencepiece(pieces, types=(), **keys):
    """`pieces` gives each one's score."""
    fixed = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL, *[TokenType.BYTE] * 256]
    keys = {
        "model": "llama",
        "tokens": [*BYTES, *pieces],
        "scores": [0.0] * len(BYTES) + list(pieces.values()),
        "token_type": fixed + [dict(types).get(piece, TokenType.NORMAL) for piece in pieces],
        "add_space_prefix": False,
        "add_bos_token": False,
    } | keys
    tokenizer, ends = read_gguf_tokenizer(Config("m.gguf", {f"tokenizer.ggml.{key}": x for key, x in keys.items()}))
    return tokenizer, lambda text: [keys["tokens"][id_] for id_ in tokenizer.encode(text)], ends


@pytest.mark.parametrize(("architecture", "after"), [("phi3", ["▁a"]), ("llama", ["▁", "<0x0A>", "a"])])
def test_phi_3s_markers_swallow_the_whitespace_after_them(architecture, after):
    tokens = [*BYTES, "▁", "a", "▁a", "<|user|>"]
    types = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256, *[TokenType.NORMAL] * 3]
    keys = {"model": "llama", "tokens": tokens, "token_type": [*types, TokenType.CONTROL], "add_bos_token": False}
    values = {f"tokenizer.ggml.{key}": x for key, x in keys.items()} | {"general.architecture": architecture}
    tokenizer, _ = read_gguf_tokenizer(Config("m.gguf", values))
    assert [tokens[id_] for id_ in tokenizer.encode("<|user|>\na")] == ["<|user|>", *after]
    assert [tokens[id_] for id_ in tokenizer.encode("<s>\na")] == ["<s>", "▁", "<0x0A>", "a"]


@pytest.mark.parametrize(("architecture", "ids"), [("smollm3", [4]), ("llama", [3, 2])])
def test_smollm3_keeps_words_whole_under_smaugs_name(architecture, ids):
    keys = {"model": "gpt2", "pre": "smaug-bpe", "tokens": ["a", "b", "c", "ab", "abc"], "merges": ["a b"]}
    values = {f"tokenizer.ggml.{key}": x for key, x in keys.items()} | {"general.architecture": architecture}
    assert read_gguf_tokenizer(Config("m.gguf", values))[0].encode("abc") == ids


def test_mistral_3_cuts_as_tekken_whatever_pattern_it_was_published_with(tmp_path):
    theirs = save_vocabulary(save_model(tmp_path, "mistral3"), "tekken")
    theirs.add_special_tokens(["[INST]"])
    published = tokenizers.Tokenizer.from_str(theirs.to_str())
    published.pre_tokenizer[0] = tokenizers.pre_tokenizers.Split(tokenizers.Regex(PATTERNS["llama-bpe"]), "isolated")
    published.save(str(tmp_path / "tokenizer.json"))
    text = "".join(TEXTS)
    assert tw.load(tmp_path, device="cpu").tokenize(text) == theirs.encode(text).ids != published.encode(text).ids


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_ids_and_text(kind, weights, tmp_path):
    folder = shutil.copytree(weights, tmp_path / "model")
    theirs = save_vocabulary(folder, kind)
    ours = tw.load(convert(folder, tmp_path / "m.gguf", pre=kind), device="cpu")
    for text in (*TEXTS, *UNSEEN, DECOMPOSED, "".join(TEXTS)[::-1]):
        ids = theirs.encode(text).ids
        assert ours.tokenize(text) == ids
        assert ours.detokenize([*ids, SIZE - 1]) == theirs.decode(ids)

    start, turn = map(theirs.token_to_id, ("<s>", "<turn>"))
    prompt = ours.chat_tokens(CHAT)
    assert prompt == transformers.PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(
        CHAT, add_generation_prompt=True, return_dict=False
    )
    assert prompt.count(start) == 1
    assert ours.chat_tokens([{"role": "user", "content": "<turn>"}]).count(turn) == 2


def test_scores_choose_the_merges_and_ties_go_to_the_left():
    letters = {"a": -9.0, "b": -9.0, "c": -9.0, "▁": -9.0}
    assert sentencepiece(letters | {"ab": -2.0, "bc": -1.0})[1]("abc") == ["a", "bc"]
    assert sentencepiece(letters | {"ab": -1.0, "bc": -2.0})[1]("abc") == ["ab", "c"]
    # Llama 2 gives every run of spaces one score.
    assert sentencepiece(letters | {"▁" * count: -1e9 for count in (2, 4, 3)})[1](" " * 6) == ["▁▁▁▁", "▁▁"]
    # With no scores at all, the ids give the order.
    assert sentencepiece(dict.fromkeys([*letters, "bc", "ab"], -1000.0))[1]("abc") == ["a", "bc"]


def test_tokens_too_long_to_find_their_merges_are_refused():
    with pytest.raises(tw.FileFormatError, match="8,400,000 characters in all, past the limit"):
        sentencepiece({f"{index:500}": 0.0 for index in range(16_800)})


def test_gemmas_runs_of_spaces_and_turn_markers():
    pieces = {"a": -1.0, "▁": -2.0, "  ": 0.0, "   ": 0.0, "<end_of_turn>": 0.0}
    tokenizer, cut, ends = sentencepiece(pieces, dict.fromkeys(("  ", "   "), TokenType.USER_DEFINED), eot_token_id=5)
    assert cut("a    a<end_of_turn>") == ["a", "   ", "▁", "a", "<end_of_turn>"]
    assert tokenizer.decode(tokenizer.encode("a    a<end_of_turn>")) == "a    a"
    assert ends | tokenizer.eos_tokens() == {2, 5, len(BYTES) + 4}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pre": "chatglm-bpe"}, "unknown pre-tokenizer 'chatglm-bpe'"),
        ({"normalizer.lowercase": True}, "'tokenizer.ggml.normalizer.lowercase' is True"),
        ({"model": "bert"}, "unknown tokenizer 'bert'"),
        ({"tokens": [1, 2]}, "tokenizer.ggml.tokens must be a list of strings"),
        ({"tokens": ["a"] * 300}, "the token 'a' appears twice"),
        ({"tokens": ["a"] * 301}, "the count of tokens is 301, and token_embd.weight has 300 rows"),
        ({"token_type": [1] * 299}, "token_type has a count of 299, and there are 300 tokens"),
        ({"merges": None}, "tokenizer.ggml.merges is missing"),
        ({"merges": ["a b"]}, "the merge 'a b' does not join two tokens"),
        ({"eos_token_id": 300}, "eos_token_id is 300, and there are 300 tokens"),
        ({"bos_token_id": None}, "bos_token_id is missing"),
    ],
)
def test_bad_vocabularies(changes, cause, tiny_llama, tmp_path):
    path = convert(tiny_llama, tmp_path / "m.gguf", keys={f"tokenizer.ggml.{key}": x for key, x in changes.items()})
    with pytest.raises(tw.FileFormatError, match=re.escape(cause)):
        tw.load(path, device="cpu")


def test_a_file_from_before_pre_tokenizers_had_names_is_refused_unless_it_is_a_qwen(tmp_path):
    theirs, keys = save_vocabulary(tmp_path, "qwen2"), vocabulary(tmp_path, None, SIZE)
    del keys["tokenizer.ggml.pre"]
    with pytest.raises(tw.FileFormatError, match=r"names no pre-tokenizer.*gguf-new-metadata --pre-tokenizer"):
        read_gguf_tokenizer(Config("m.gguf", keys))
    tokenizer, _ = read_gguf_tokenizer(Config("m.gguf", keys | {"general.architecture": "qwen2"}))
    assert [tokenizer.encode(text) for text in TEXTS] == [theirs.encode(text).ids for text in TEXTS]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("deepseek-coder", ["It", "'", "s", " ", "1", "2", "3", "4", " ", "好", "\n", "\n", " ", "ა", "b", "!", "  "]),
        ("deepseek-llm", ["It", "'", "s", " ", "1234", " ", "好", "\n", "\n", " ", "ა", "b", "!", "  "]),
        ("falcon3", ["It", "'s", " ", "123", "4", " 好", "\n\n", " აb", "!", "  "]),
        ("megrez", ["It", "'s", " ", "1", "2", "3", "4", " 好", "\n\n", " აb", "!", "  "]),
        ("qwen35", ["It", "'s", " ", "1", "2", " नमस्ते", "!\n", "/OpenAI", "  "]),
        ("glm4", ["It", "'s", " ", "123", "4", " नमस", "्त", "े!\n", "/OpenAI好"]),
        ("lfm2", ["It", "'s", " ", "123", "4", " नमस", "्त", "े!\n", "/OpenAI好"]),
        ("kimi-k2", ["It's", " ", "123", "4", " नमस्ते", "!\n", "/Open", "AI", "好好", "あ"]),
        ("deepseek-v3", ["It", "'s", " ", "123", "4", " नमस्ते", "!\n", "/OpenAI", "好あア", " ~\n"]),
        ("granite-docling", ["It", "'s", " 1234", "!", "\n", "/", "OpenAI"]),
        ("pixtral", ["It", "'s", " ", "1", "2", "3", "4", " 好", "\n\n", " აb", "!", "  "]),
    ],
)
def test_how_a_pre_tokenizer_cuts_words(name, words, tiny_llama):
    core = read_gguf_tokenizer(Config("m.gguf", vocabulary(tiny_llama, name, 300)))[0]._core
    pieces = core.pre_tokenizer.pre_tokenize_str("".join(words))
    assert [core.decoder.decode([piece]) for piece, _ in pieces] == words


@pytest.mark.parametrize("name", ["</s>", "<EOT>", "[EOT]", "<|return|>", "<|file_sep|>"])
def test_a_reply_ends_at_a_token_that_llama_cpp_knows_by_name(name, tiny_llama, tmp_path):
    whole = tw.load(tiny_llama, device="cpu").generate([7, 8, 9], max_tokens=8).tokens
    end = next(at for at, token in enumerate(whole) if token != whole[0])
    tokens = [name if id_ == whole[end] else f"t{id_}" for id_ in range(300)]
    keys = {"model": "llama", "tokens": tokens, "token_type": None, "merges": None}
    path = convert(tiny_llama, tmp_path / "m.gguf", keys={f"tokenizer.ggml.{key}": x for key, x in keys.items()})
    reply = tw.load(path, device="cpu").generate([7, 8, 9], max_tokens=8)
    assert (reply.tokens, reply.finish_reason) == (whole[:end], "stop")


def test_gemmas_closing_tag_is_text_and_ollamas_list_of_eos_tokens_is_read():
    tokens = ["<unk>", "<bos>", "<eos>", *BYTES[3:], "</s>", "<end_of_turn>"]
    tokenizer, _, ends = sentencepiece({"a": 0.0, "b": 0.0}, tokens=tokens, eos_token_ids=[7])
    assert ends == {2, 7, len(tokens) - 1} and tokenizer.decode([len(tokens) - 2]) == "</s>"


def test_gemma_4_has_merges_and_always_a_bos_token():
    pieces = dict.fromkeys(["a", "b", "▁", "\n", "▁a", "ab", "\n\n", "<turn|>", "<|tool_response>", '<|"|>'], 0.0)
    keys = {"model": "gemma4", "merges": ["a b", "\n \n", "▁ a"], "bos_token_id": 1, "add_space_prefix": None}
    types = {"</s>": TokenType.NORMAL, '<|"|>': TokenType.USER_DEFINED, "<|tool_response>": TokenType.USER_DEFINED}
    tokenizer, cut, ends = sentencepiece(pieces, types, **keys)
    assert cut('a ab\n\né<|"|>') == ["<s>", "a", "▁", "ab", "\n\n", "<0xC3>", "<0xA9>", '<|"|>']
    assert tokenizer.decode(tokenizer.encode(' a<|"|>é')) == " aé"
    assert {b"<turn|>", b"<|tool_response>"} <= set(map(tokenizer.token_bytes, ends))


def test_a_ggufs_suppressed_tokens_are_never_written(tiny_llama, tmp_path):
    (first,) = tw.load(tiny_llama, device="cpu").generate([7, 8, 9], max_tokens=1).tokens
    path = convert(tiny_llama, tmp_path / "m.gguf", keys={"tokenizer.ggml.suppress_tokens": [first]})
    assert first not in tw.load(path, device="cpu").generate([7, 8, 9], max_tokens=4).tokens


def test_keys_that_change_a_prompts_ids():
    pieces = {"▁": -1.0, "a": -2.0, "é": -3.0}
    assert sentencepiece(pieces, add_bos_token=True, add_eos_token=True)[1]("a") == ["<s>", "a", "</s>"]
    assert sentencepiece(pieces, **{"normalizer.nfc": True})[1]("e\u0301") == ["é"]
    for scheme, expected in {"always": "▁ a </s> ▁ a", "first": "▁ a </s> a", "never": "a </s> a"}.items():
        _, cut, _ = sentencepiece(pieces, add_space_prefix=True, **{"metaspace.prepend_scheme": scheme})
        assert cut("a</s>a") == expected.split()
