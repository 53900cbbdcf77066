"""A GGUF's tokenizer, chat template and EOS tokens.

Byte-level BPE comes with its merges, but only the name of its pre-tokenizer. SentencePiece comes with a score for each
piece, from which the merges are worked out. Gemma 4's has SentencePiece's pieces, and their merges.
"""

import re
import reprlib
from collections import Counter
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from tilewright.llm.loading.bpe import PRE_TOKENIZERS, PreTokenizer, byte_level, merges_by_score
from tilewright.llm.loading.gguf.keys import unsupported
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
    r"|\w+_token_ids?|add_\w+_token|token_type_count|clean_spaces|added_tokens|suppress_tokens)|chat_template.*"
    r"|huggingface\.json)"
)
_PREPEND_SCHEME = "tokenizer.ggml.metaspace.prepend_scheme"

# Some files give these the type of ordinary text. Gemma 4's converter does so for llama.cpp to print them.
_CONTROL_NAMES = (
    "<start_of_turn>", "<|im_start|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>",
    '<|"|>',
)  # fmt: skip
_PHI3_PLAIN = ("<unk>", "<s>", "<|endoftext|>")
_SPACE, _SCHEMES = "▁", ("always", "first", "never")


def read_gguf_tokenizer(keys: Config) -> tuple[Tokenizer, set[int]]:
    """The tokenizer, and the tokens that end a reply."""
    ends = {id_ for key in _END_KEYS for id_ in keys.integers(f"tokenizer.ggml.{key}")}
    if "tokenizer.ggml.tokens" not in keys.values or keys.values.get("tokenizer.ggml.model") in ("none", "no_vocab"):
        absence = keys.error("the file has no tokenizer, so this model takes and gives only token ids")
        return Tokenizer(absence, None, {}), ends
    kind = keys.choice("tokenizer.ggml.model", ("gpt2", "llama", "gemma4"), "tokenizer")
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
    is_gemma = kind == "gemma4" or "<end_of_turn>" in ids
    if (closing != CONTROL and is_gemma) or (closing == NORMAL and "<|endoftext|>" in ids):
        end_names.remove("</s>")
    for name in filter(ids.__contains__, (*end_names, *_CONTROL_NAMES)):
        types[ids[name]] = CONTROL
    ends |= {ids[name] for name in end_names}
    # In gpt-oss's replies, this only ends one of several messages.
    if {"<|end|>", "<|return|>", "<|call|>"} <= ids.keys():
        ends.remove(ids["<|end|>"])

    core, adds_bos = _byte_level(keys, ids) if kind == "gpt2" else (_sentencepiece(keys, kind, ids, types), True)
    # No key says that Phi-3's markers swallow the whitespace after them.
    strips = kind == "llama" and keys.values.get("general.architecture") == "phi3"
    core.add_tokens([
        AddedToken(
            token, special=types[id_] != USER_DEFINED, normalized=False, rstrip=strips and token not in _PHI3_PLAIN
        )
        for token, id_ in ids.items()
        if types[id_] in (UNKNOWN, CONTROL, USER_DEFINED)
    ])  # fmt: skip
    # The first files of Gemma 4 wrongly say that it has no BOS token.
    adds_bos = kind == "gemma4" or keys.flag("tokenizer.ggml.add_bos_token", adds_bos)
    added = ["bos"] * adds_bos + ["eos"] * keys.flag("tokenizer.ggml.add_eos_token")
    if missing := [role for role in added if role not in named]:
        raise keys.error(f"the tokenizer adds a token, and tokenizer.ggml.{missing[0]}_token_id is missing")
    core.post_processor = processors.TemplateProcessing(
        [piece for piece in ("bos", "$A", "eos") if piece in (*added, "$A")],
        special_tokens=[{"id": role, "ids": [named[role]], "tokens": [tokens[named[role]]]} for role in added],
    )
    variables = {name: tokens[named[role]] for role, name in _TEMPLATE_NAMES.items() if role in named}
    return Tokenizer(core, _template(keys), variables), ends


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
    rule = rule._replace(composes=keys.flag("tokenizer.ggml.normalizer.nfc", rule.composes))
    return byte_level(ids, _read_merges(keys, ids), rule), rule.adds_bos


def _read_merges(keys: Config, ids: dict[str, int]) -> list[tuple[str, str]]:
    merges: list[Any] = [tuple(merge.split(" ")) for merge in _read_list(keys, "merges", str)]
    for pair in merges:
        if len(pair) != 2 or pair[0] not in ids or pair[1] not in ids or pair[0] + pair[1] not in ids:
            raise keys.error(f"the merge {' '.join(pair)[:80]!r} does not join two tokens into a third")
    return merges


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


def _scored_merges(keys: Config, ids: dict[str, int], types: list[int]) -> list[tuple[str, str]]:
    scores = _read_list(keys, "scores", int | float, len(types), unset=0)
    pieces = {token: float(scores[id_]) for token, id_ in ids.items() if token and types[id_] in (NORMAL, USER_DEFINED)}
    # A file that was made from tokenizer.json has no scores, and its ids are in the order of its merges.
    if len({scores[id_] for id_ in ids.values() if types[id_] == NORMAL}) == 1:
        pieces = {token: -ids[token] for token in pieces}
    return merges_by_score(pieces, keys.error)


def _sentencepiece(keys: Config, kind: str, ids: dict[str, int], types: list[int]) -> Any:
    merges = _read_merges(keys, ids) if kind == "gemma4" else _scored_merges(keys, ids, types)
    unknown = next((token for token, id_ in ids.items() if types[id_] == UNKNOWN), None)
    core = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))

    going_in: list[Any] = [normalizers.NFC()] * keys.flag("tokenizer.ggml.normalizer.nfc")
    going_in.append(normalizers.Replace(" ", _SPACE))
    coming_out = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    scheme = keys.choice(_PREPEND_SCHEME, _SCHEMES, "prepend scheme") if keys.is_set(_PREPEND_SCHEME) else "always"
    if keys.flag("tokenizer.ggml.add_space_prefix", kind == "llama") and scheme != "never":
        if scheme == "first":
            core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        else:
            going_in.append(normalizers.Prepend(_SPACE))
        coming_out.append(decoders.Strip(" ", left=1))
    core.normalizer, core.decoder = normalizers.Sequence(going_in), decoders.Sequence(coming_out)
    return core
