"""Byte-level BPE. A GGUF holds the merges, but only the name of the rule that first cuts text into words."""

import warnings
from typing import Any, NamedTuple

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from tilewright.llm.config import Config
from tilewright.llm.gguf.tokens import read_list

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
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SYMBOLS}[\r\n/]*|\s*[\r\n]+|{_SPACES}"


class Rule(NamedTuple):
    patterns: tuple[str, ...]  # each cuts what the one before has left
    composes: bool = False  # Unicode's NFC, which the original tokenizer applies and llama.cpp leaves out
    keeps_words: bool = False  # a word that is a token is not built from merges
    adds_start: bool = False


# By tokenizer.ggml.pre.
RULES = {
    "default": Rule((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2": Rule((_GPT2,)),
    "olmo": Rule((_GPT2,), composes=True),
    **dict.fromkeys(("refact", "smollm", "starcoder"), Rule((r"\p{N}", _GPT2))),
    **dict.fromkeys(("dbrx", "smaug-bpe"), Rule((_LLAMA3,))),
    **dict.fromkeys(("llama-bpe", "llama-v3", "llama3"), Rule((_LLAMA3,), keeps_words=True, adds_start=True)),
    **dict.fromkeys(("deepseek-r1-qwen", "qwen2"), Rule((_QWEN2,), composes=True)),
    "tekken": Rule((_TEKKEN,), keeps_words=True, adds_start=True),
}


def byte_level_tokenizer(keys: Config, ids: dict[str, int], types: list[int]) -> tuple[Any, bool]:
    """The tokenizer, and whether it adds a start token when the file does not say."""
    rule = _rule(keys)
    merges = [tuple(merge.split(" ")) for merge in read_list(keys, "merges", str)]
    for pair in merges:
        if len(pair) != 2 or pair[0] not in ids or pair[1] not in ids or pair[0] + pair[1] not in ids:
            raise keys.error(f"the merge {' '.join(pair)[:80]!r} does not join two tokens into a third")
    core = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=rule.keeps_words))
    if rule.composes:
        core.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    core.decoder = decoders.ByteLevel()
    return core, rule.adds_start


def _rule(keys: Config) -> Rule:
    if "tokenizer.ggml.pre" in keys.values:
        return RULES[keys.choice("tokenizer.ggml.pre", RULES, "pre-tokenizer")]
    warnings.warn(
        f"{keys.path}: this old file names no pre-tokenizer, so text may be cut differently than in training",
        stacklevel=2,
    )
    return RULES["default"]
