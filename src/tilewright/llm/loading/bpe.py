"""Builds a BPE tokenizer where a file has only part of one: how each family cuts words, and merges from scores."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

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
_TEKKEN, _GPT4O = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}|\p{{N}}{digits}|{_SYMBOLS}[\r\n/]*"
    rf"|\s*[\r\n]+|{_SPACES}"
    for ending, digits in (("", ""), (f"(?i:{_CONTRACTIONS})?", "{1,3}"))
)
_QWEN35 = (
    rf"(?i:{_CONTRACTIONS})|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}"
)
# GPT-4o's, with Han characters apart from other letters.
_KIMI = r"\p{Han}+|" + (
    _GPT4O.replace(_UPPER, rf"[{_UPPER}&&\P{{Han}}]")
    .replace(_LOWER, rf"[{_LOWER}&&\P{{Han}}]")
    .replace(r"\n/]", r"\n]")
)
_DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+"
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}",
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

    def apply_to(self, core: Any) -> None:
        if self.composes:
            core.normalizer = normalizers.NFC()
        cuts = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])


# By llama.cpp's names, which a GGUF has as tokenizer.ggml.pre.
PRE_TOKENIZERS = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    **dict.fromkeys(("gpt-2", "granite-docling"), PreTokenizer((_GPT2,))),
    "gpt-4o": PreTokenizer((_GPT4O,)),
    "olmo": PreTokenizer((_GPT2,), composes=True),
    **dict.fromkeys(("refact", "smollm", "starcoder"), PreTokenizer((r"\p{N}", _GPT2))),
    **dict.fromkeys(("dbrx", "smaug-bpe"), PreTokenizer((_LLAMA3,))),
    **dict.fromkeys(
        ("llama-bpe", "llama-v3", "llama3", "falcon3", "lfm2"),
        PreTokenizer((_LLAMA3,), keeps_words=True, adds_bos=True),
    ),
    **dict.fromkeys(("deepseek-r1-qwen", "qwen2"), PreTokenizer((_QWEN2,), composes=True)),
    "qwen35": PreTokenizer((_QWEN35,), composes=True),
    "glm4": PreTokenizer((_LLAMA3,), keeps_words=True),
    "kimi-k2": PreTokenizer((_KIMI,), keeps_words=True),
    "deepseek-v3": PreTokenizer(_DEEPSEEK3),
    "megrez": PreTokenizer((_QWEN2,)),
    **dict.fromkeys(("tekken", "pixtral"), PreTokenizer((_TEKKEN,), keeps_words=True, adds_bos=True)),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    "deepseek-llm": PreTokenizer((r"[\r\n]", rf"\s?{_CASED}+", rf"\s?{_PUNCTUATION}+", r"\s+\z", _CJK, r"\p{N}+")),
}


def byte_level(ids: dict[str, int], merges: list[tuple[str, str]], rule: PreTokenizer) -> Any:
    core = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=rule.keeps_words))
    rule.apply_to(core)
    core.decoder = decoders.ByteLevel()
    return core


def merges_by_score(scores: Mapping[str, float], error: Callable[[str], Exception]) -> list[tuple[str, str]]:
    """Every way to make each piece from two others, best first.

    SentencePiece breaks ties from the left. Putting the longer left half first does the same to a run of spaces.
    """
    if (longest := max(map(len, scores), default=0)) > _LONGEST_PIECE:
        raise error(f"a token has a length of {longest}, past the limit of {_LONGEST_PIECE}")
    if (characters := sum(map(len, scores))) > _MOST_CHARACTERS:
        raise error(f"the tokens have {characters:,} characters in all, past the limit of {_MOST_CHARACTERS:,}")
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
