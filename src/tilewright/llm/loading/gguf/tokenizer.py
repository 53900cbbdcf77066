"""A GGUF's tokenizer, chat template and EOS tokens.

Byte-level BPE comes with its merges, but only the name of its pre-tokenizer. SentencePiece comes with a score for each
piece, from which the merges are worked out.
"""

import re
import reprlib
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from tilewright.llm.loading.gguf.hparams import unsupported
from tilewright.llm.models.config import Config
from tilewright.llm.text.chat_template import ChatTemplate
from tilewright.llm.text.tokenizer import Tokenizer

# The entries of tokenizer.ggml.token_type.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_TEMPLATE_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
# generation_config.json's EOS tokens are lost in conversion, so these are known by name, as they are in llama.cpp.
# Some end a fill-in-the-middle reply.
_END_NAMES = (
    "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>",
    "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<eos>", "</s>", "<EOT>", "_<EOT>", "▁<EOT>", "[EOT]", "[EOS]",
    "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>", "[e~[", "<\uff5cend▁of▁sentence\uff5c>",
    "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>",
    "<reponame>", "<|file_sep|>", "<|ifm|im_end|>",
)  # fmt: skip
_END_KEYS = ("eos_token_ids", *(f"{role}_token_id" for role in ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")))
# The keys that are read, and then those that cannot change a prompt's ids.
_KNOWN_KEYS = re.compile(
    r"tokenizer\.(ggml\.(model|pre|tokens|token_type|scores|merges|add_space_prefix|add_[be]os_token|normalizer\.nfc"
    r"|\w+_token_ids?|add_\w+_token|token_type_count|clean_spaces|added_tokens)|chat_template.*|huggingface\.json)"
)
_PREPEND_SCHEME = "tokenizer.ggml.metaspace.prepend_scheme"

_PHI3_PLAIN = ("<unk>", "<s>", "<|endoftext|>")
_SPACE, _SCHEMES = "▁", ("always", "first", "never")
_LONGEST_PIECE = 512  # SentencePiece's own limit
# In all pieces together. Each can make a merge, so this bounds the time and the memory that those take.
_MOST_CHARACTERS = 1 << 23

_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"

_GPT2 = rf"{_CONTRACTIONS}| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|{_SPACES}"
_LLAMA3, _QWEN2 = (
    rf"(?i:{_CONTRACTIONS})|{_LEAD}\p{{L}}+|\p{{N}}{digits}|{_SYMBOLS}[\r\n]*|\s*[\r\n]+|{_SPACES}"
    for digits in ("{1,3}", "")
)
TEKKEN, _GPT4O = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}|\p{{N}}{digits}|{_SYMBOLS}[\r\n/]*"
    rf"|\s*[\r\n]+|{_SPACES}"
    for ending, digits in (("", ""), (f"(?i:{_CONTRACTIONS})?", "{1,3}"))
)
# DeepSeek's classes. Its cased letters leave out some scripts, and the letters of later Unicode releases.
_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_PUNCTUATION = "[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]"
_CASED = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&"
    "[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\uab6f\U00010570-\U000105bc"
    "\U00010d50-\U00010d85\U00016e40-\U0001dfff]]"
)


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each cuts what the one before has left
    composes: bool = False  # Unicode's NFC, which the original tokenizer applies and llama.cpp leaves out
    keeps_words: bool = False  # a word that is a token is not built from merges
    adds_bos: bool = False


# By tokenizer.ggml.pre.
PRE_TOKENIZERS = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2": PreTokenizer((_GPT2,)),
    "gpt-4o": PreTokenizer((_GPT4O,)),
    "olmo": PreTokenizer((_GPT2,), composes=True),
    **dict.fromkeys(("refact", "smollm", "starcoder"), PreTokenizer((r"\p{N}", _GPT2))),
    **dict.fromkeys(("dbrx", "smaug-bpe"), PreTokenizer((_LLAMA3,))),
    **dict.fromkeys(
        ("llama-bpe", "llama-v3", "llama3", "falcon3"), PreTokenizer((_LLAMA3,), keeps_words=True, adds_bos=True)
    ),
    **dict.fromkeys(("deepseek-r1-qwen", "qwen2"), PreTokenizer((_QWEN2,), composes=True)),
    "megrez": PreTokenizer((_QWEN2,)),
    **dict.fromkeys(("tekken", "pixtral"), PreTokenizer((TEKKEN,), keeps_words=True, adds_bos=True)),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    "deepseek-llm": PreTokenizer((r"[\r\n]", rf"\s?{_CASED}+", rf"\s?{_PUNCTUATION}+", r"\s+\z", _CJK, r"\p{N}+")),
}


def read_gguf_tokenizer(keys: Config) -> tuple[Tokenizer, set[int]]:
    """The tokenizer, and the tokens that end a reply."""
    ends = {id_ for key in _END_KEYS for id_ in keys.integers(f"tokenizer.ggml.{key}")}
    if "tokenizer.ggml.tokens" not in keys.values or keys.values.get("tokenizer.ggml.model") in ("none", "no_vocab"):
        absence = keys.error("the file has no tokenizer, so this model takes and gives only token ids")
        return Tokenizer(absence, None, {}), ends
    kind = keys.choice("tokenizer.ggml.model", ("gpt2", "llama"), "tokenizer")
    for key in keys.values:
        is_known = _KNOWN_KEYS.fullmatch(key) or (key == _PREPEND_SCHEME and kind == "llama")
        if key.startswith("tokenizer.") and not is_known and keys.values[key] not in (0, [], "", "never"):
            raise unsupported(keys, key)
    tokens = _read_list(keys, "tokens", str)
    types = _read_list(keys, "token_type", int, len(tokens), unset=NORMAL)
    named = _named_ids(keys, len(tokens), _SENTENCEPIECE_IDS if kind == "llama" else {})
    ids = _numbered(keys, tokens, types)
    end_names = [name for name in _END_NAMES if name in ids]
    # To Gemma and Qwen, this is HTML.
    closing = types[ids["</s>"]] if "</s>" in ids else CONTROL
    if (closing != CONTROL and "<end_of_turn>" in ids) or (closing == NORMAL and "<|endoftext|>" in ids):
        end_names.remove("</s>")
    # Some files give these the type of ordinary text.
    for name in filter(ids.__contains__, (*end_names, "<start_of_turn>", "<|im_start|>")):
        types[ids[name]] = CONTROL

    core, adds_bos = _sentencepiece(keys, ids, types) if kind == "llama" else _byte_level(keys, ids)
    # No key says that Phi-3's markers swallow the whitespace after them.
    strips = kind == "llama" and keys.values.get("general.architecture") == "phi3"
    core.add_tokens([
        AddedToken(
            token, special=types[id_] != USER_DEFINED, normalized=False, rstrip=strips and token not in _PHI3_PLAIN
        )
        for token, id_ in ids.items()
        if types[id_] in (UNKNOWN, CONTROL, USER_DEFINED)
    ])  # fmt: skip
    added = [
        role for role in ("bos", "eos") if keys.flag(f"tokenizer.ggml.add_{role}_token", role == "bos" and adds_bos)
    ]
    if missing := [role for role in added if role not in named]:
        raise keys.error(f"the tokenizer adds a token, and tokenizer.ggml.{missing[0]}_token_id is missing")
    core.post_processor = processors.TemplateProcessing(
        [piece for piece in ("bos", "$A", "eos") if piece in (*added, "$A")],
        special_tokens=[{"id": role, "ids": [named[role]], "tokens": [tokens[named[role]]]} for role in added],
    )
    variables = {name: tokens[named[role]] for role, name in _TEMPLATE_NAMES.items() if role in named}
    return Tokenizer(core, _template(keys), variables), ends | {ids[name] for name in end_names}


def _read_list(keys: Config, name: str, kind: Any, count: int | None = None, unset: object = None) -> list[Any]:
    """With a `count`, the list has an entry for each token, which is `unset` if the file leaves the list out."""
    key = f"tokenizer.ggml.{name}"
    values = keys.values.get(key, None if count is None else [unset] * count)
    if values is None:
        raise keys.error(f"{key} is missing")
    # A GGUF array has one type.
    if not isinstance(values, list) or (values and not isinstance(values[0], kind)):
        raise keys.error(f"{key} must be a list of {'strings' if kind is str else 'numbers'}")
    if count is not None and len(values) != count:
        raise keys.error(f"{key} has a count of {len(values)}, and there are {count} tokens")
    return values


def _named_ids(keys: Config, count: int, defaults: dict[str, int]) -> dict[str, int]:
    named = {}
    for role in _TEMPLATE_NAMES:
        key = f"tokenizer.ggml.{role}_token_id"
        id_ = next(iter(keys.integers(key)), defaults.get(role))
        if id_ is not None and 0 <= id_ < count:
            named[role] = id_
        # Converters write -1 for a padding token that does not exist.
        elif id_ is not None and role in ("bos", "eos"):
            raise keys.error(f"{key} is {id_}, and there are {count} tokens")
    return named


def _numbered(keys: Config, tokens: list[str], types: list[int]) -> dict[str, int]:
    """Leaves out the filler at the end, which only matches the embedding's size."""
    count = len(tokens)
    while count and types[count - 1] == UNUSED:
        count -= 1
    ids = {token: id_ for id_, token in enumerate(tokens[:count])}
    if len(ids) < count:
        raise keys.error(f"the token {reprlib.repr(Counter(tokens[:count]).most_common(1)[0][0])} appears twice")
    return ids


def _template(keys: Config) -> ChatTemplate | None:
    source, for_tools = (keys.values.get(f"tokenizer.chat_template{name}", "") for name in ("", ".tool_use"))
    if not isinstance(source, str) or not isinstance(for_tools, str):
        raise keys.error("tokenizer.chat_template must be text")
    other = ChatTemplate(keys.path, for_tools) if for_tools else None
    return ChatTemplate(keys.path, source, other) if source else None


def _byte_level(keys: Config, ids: dict[str, int]) -> tuple[Any, bool]:
    """The tokenizer, and whether it adds a BOS token when the file does not say."""
    rule = _pre_tokenizer(keys)
    merges = [tuple(merge.split(" ")) for merge in _read_list(keys, "merges", str)]
    for pair in merges:
        if len(pair) != 2 or pair[0] not in ids or pair[1] not in ids or pair[0] + pair[1] not in ids:
            raise keys.error(f"the merge {' '.join(pair)[:80]!r} does not join two tokens into a third")
    core = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=rule.keeps_words))
    if keys.flag("tokenizer.ggml.normalizer.nfc", rule.composes):
        core.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    core.decoder = decoders.ByteLevel()
    return core, rule.adds_bos


def _pre_tokenizer(keys: Config) -> PreTokenizer:
    architecture = keys.values.get("general.architecture")
    if "tokenizer.ggml.pre" in keys.values:
        name = keys.choice("tokenizer.ggml.pre", PRE_TOKENIZERS, "pre-tokenizer")
        # SmolLM3 has Llama 3's tokenizer. Since it adds no BOS token, the converter takes it for Smaug's.
        if (architecture, name) == ("smollm3", "smaug-bpe"):
            return PRE_TOKENIZERS["llama-bpe"]._replace(adds_bos=False)
        return PRE_TOKENIZERS[name]
    # Every Qwen from before the key had the same one.
    if architecture == "qwen2":
        return PRE_TOKENIZERS["qwen2"]
    raise keys.error(
        "this old file names no pre-tokenizer, so text cannot be cut as it was in training; find a newer file, "
        f"or name one with gguf-new-metadata --pre-tokenizer: {', '.join(sorted(PRE_TOKENIZERS))}"
    )


def _sentencepiece(keys: Config, ids: dict[str, int], types: list[int]) -> tuple[Any, bool]:
    """The tokenizer, and whether it adds a BOS token when the file does not say."""
    scores = _read_list(keys, "scores", int | float, len(types), unset=0)
    pieces = {token: float(scores[id_]) for token, id_ in ids.items() if token and types[id_] in (NORMAL, USER_DEFINED)}
    if (longest := max(map(len, pieces), default=0)) > _LONGEST_PIECE:
        raise keys.error(f"a token has a length of {longest}, past the limit of {_LONGEST_PIECE}")
    if (characters := sum(map(len, pieces))) > _MOST_CHARACTERS:
        raise keys.error(f"the tokens have {characters:,} characters in all, past the limit of {_MOST_CHARACTERS:,}")
    # A file that was made from tokenizer.json has no scores, and its ids are in the order of its merges.
    if len({scores[id_] for id_ in ids.values() if types[id_] == NORMAL}) == 1:
        pieces = {token: -ids[token] for token in pieces}
    unknown = next((token for token, id_ in ids.items() if types[id_] == UNKNOWN), None)
    core = tokenizers.Tokenizer(models.BPE(ids, _merges(pieces), unk_token=unknown, fuse_unk=True, byte_fallback=True))

    going_in: list[Any] = [normalizers.NFC()] * keys.flag("tokenizer.ggml.normalizer.nfc")
    going_in.append(normalizers.Replace(" ", _SPACE))
    coming_out = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    scheme = keys.choice(_PREPEND_SCHEME, _SCHEMES, "prepend scheme") if keys.is_set(_PREPEND_SCHEME) else "always"
    if keys.flag("tokenizer.ggml.add_space_prefix", True) and scheme != "never":
        if scheme == "first":
            core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        else:
            going_in.append(normalizers.Prepend(_SPACE))
        coming_out.append(decoders.Strip(" ", left=1))
    core.normalizer, core.decoder = normalizers.Sequence(going_in), decoders.Sequence(coming_out)
    return core, True


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """Every way to make each piece from two others, best first.

    SentencePiece breaks ties from the left. Putting the longer left half first does the same to a run of spaces.
    """
    pairs: list[tuple[str, str]] = []
    pair_scores, left_lengths = [], []
    # In sorted order, the pieces that one starts with are a stack, and only its endings need looking up.
    starts: list[str] = []
    for piece in sorted(scores):
        while starts and not piece.startswith(starts[-1]):
            starts.pop()
        score = scores[piece]
        for left in starts:
            if (right := piece[len(left) :]) in scores:
                pairs.append((left, right))
                pair_scores.append(score)
                left_lengths.append(len(left))
        starts.append(piece)
    order = np.lexsort((np.negative(left_lengths), np.negative(pair_scores)))
    return [pairs[index] for index in order.tolist()]
