"""A folder's chat template and tokenizer: tokenizer.json, as transformers corrects it, or Kimi's tiktoken.model."""

import base64
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from tilewright.errors import FileFormatError
from tilewright.llm.loading.bpe import PRE_TOKENIZERS, byte_level, merges_by_score
from tilewright.llm.loading.text_files import is_present, read_optional_json, read_text
from tilewright.llm.text.chat_template import ChatTemplate
from tilewright.llm.text.tokenizer import BYTE_OF, Tokenizer

TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
TIKTOKEN_FILE = "tiktoken.model"
# The ids that follow those of the file, whether or not tokenizer_config.json names them.
_KIMI_RESERVED = 256
_TOKEN_FLAGS = ("special", "normalized", "lstrip", "rstrip", "single_word")


def read_tokenizer(folder: Path, model_type: str, is_tekken: bool = False) -> Tokenizer:
    path = folder / "tokenizer.json"
    older = read_optional_json(folder / "special_tokens_map.json")
    settings = {key: x for key, x in read_optional_json(folder / "tokenizer_config.json").items() if x is not None}
    # In files from before this list, transformers gives the older file the last word.
    settings = older | settings if "added_tokens_decoder" in settings else settings | older
    extra = settings.get("extra_special_tokens")
    named = {key: _content(x) for key, x in (settings | (extra if isinstance(extra, dict) else {})).items()}
    named_tokens = {key: x for key, x in named.items() if key.endswith("_token") and isinstance(x, str)}
    listed: Any = settings.get("added_tokens_decoder")
    if is_present(path):
        core = _read_core(path, settings, model_type)
        _mend_pattern(core, model_type, is_tekken)
    elif is_present(folder / TIKTOKEN_FILE) and _is_kimi(listed):
        core = _read_tiktoken(folder / TIKTOKEN_FILE)
        reserved = range(core.get_vocab_size(), core.get_vocab_size() + _KIMI_RESERVED)
        listed = {str(id_): {"content": f"<|reserved_token_{id_}|>", "special": True} for id_ in reserved} | listed
    else:
        return Tokenizer(_absence(path), read_template(folder), named_tokens)
    unnamed = extra or settings.get("additional_special_tokens")
    special = [*named_tokens.values(), *map(_content, unnamed if isinstance(unnamed, list) else ())]
    _add_tokens(core, folder, listed, [token for token in special if token and isinstance(token, str)])
    return Tokenizer(core, read_template(folder), named_tokens)


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _absence(path: Path) -> FileFormatError:
    cause = "the file is missing, so this model takes and gives only token ids"
    if path.with_suffix(".model").exists():
        cause += "; transformers' save_pretrained makes it from the tokenizer.model beside it"
    return FileFormatError(path, cause)


def _read_core(path: Path, settings: Mapping[str, Any], model_type: str) -> Any:
    text = read_text(path)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    # The package raises a bare Exception.
    except Exception as error:
        raise FileFormatError(path, f"this is not a usable tokenizer: {error}") from None
    # Training leaves these settings in the file, and they would cut, pad or scramble a prompt.
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    is_sentencepiece = getattr(tokenizer.model, "byte_fallback", False)
    if model_type == "llama" and is_sentencepiece and str(settings.get("tokenizer_class")).startswith("LlamaTokenizer"):
        _place_spaces(tokenizer, settings)
    return tokenizer


def _place_spaces(tokenizer: Any, settings: Mapping[str, Any]) -> None:
    """Older files put a space after every special token, whatever `legacy` says."""
    scheme = "never" if not settings.get("add_prefix_space", True) else "always" if settings.get("legacy") else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _mend_pattern(tokenizer: Any, model_type: str, is_tekken: bool) -> None:
    steps, kinds = tokenizer.pre_tokenizer, tokenizers.pre_tokenizers
    if not isinstance(steps, kinds.Sequence) or not isinstance(next(iter(steps), None), kinds.Split):
        return
    # Mistral Small 3.1 was published with Llama 3's pattern in place of its own. transformers warns of this.
    if is_tekken and tokenizer.token_to_id("[INST]") is not None:
        PRE_TOKENIZERS["tekken"].apply_to(tokenizer)
    # Qwen 3.5 names Qwen 2's class, so a copy that was saved through that has the wrong one. transformers ignores it.
    elif model_type.startswith("qwen3_5"):
        PRE_TOKENIZERS["qwen35"].apply_to(tokenizer)


def _is_kimi(listed: Any) -> bool:
    """Or Moonlight. A tiktoken.model has no pattern, which is in the checkpoint's code, so it is known by a token."""
    return isinstance(listed, dict) and "<|im_middle|>" in map(_content, listed.values())


def _read_tiktoken(path: Path) -> Any:
    """Each line has a token's bytes in base64, and its rank, which is its id."""
    error, characters = functools.partial(FileFormatError, path), {byte: x for x, byte in BYTE_OF.items()}
    ids = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if line.strip():
                token, rank = line.split()
                ids[base64.b64decode(token, validate=True).decode("latin-1").translate(characters)] = int(rank)
        except ValueError:
            raise error(f"line {number} is not a token in base64 and its rank") from None
    if sorted(ids.values()) != list(range(len(ids))) or not ids.keys() >= BYTE_OF.keys():
        raise error("the ranks must count up from 0, and each byte must be a token")
    merges = merges_by_score({token: -rank for token, rank in ids.items()}, error)
    return byte_level(ids, merges, PRE_TOKENIZERS["kimi-k2"])


def _add_tokens(tokenizer: Any, folder: Path, listed: Any, special: list[str]) -> None:
    """Those that the other files list or name as special, and tokenizer.json would cut into pieces."""
    known = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    path = folder / "tokenizer_config.json"
    try:
        if listed is None:
            path = folder / "added_tokens.json"
            listed = {
                number: {"content": content, "special": content in special, "normalized": content not in special}
                for content, number in read_optional_json(path).items()
                if content not in known
            }
        entries = sorted((int(number), str(entry["content"]), entry) for number, entry in listed.items())
    except FileFormatError:
        raise
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
        raise FileFormatError(path, "each added token must have an id and a content") from None
    for number, content, entry in entries:
        flags = {flag: bool(entry[flag]) for flag in _TOKEN_FLAGS if flag in entry}
        if content not in known or any(getattr(known[content], flag) != flags[flag] for flag in flags):
            is_new, known[content] = content not in known, tokenizers.AddedToken(content, **flags)
            tokenizer.add_tokens([known[content]])
            if is_new and tokenizer.token_to_id(content) != number:
                raise FileFormatError(path, f"{content!r} is listed as token {number}, and tokenizer.json disagrees")
    # One that is not in the vocabulary has no embedding, and stays text.
    tokenizer.add_special_tokens(
        [token for token in special if token not in known and tokenizer.token_to_id(token) is not None]
    )


def read_template(folder: Path) -> ChatTemplate | None:
    if is_present(path := folder / "chat_template.jinja"):
        other = folder / TOOL_TEMPLATE_FILE
        return ChatTemplate(path, read_text(path), ChatTemplate(other, read_text(other)) if is_present(other) else None)
    for path in (folder / "tokenizer_config.json", folder / "chat_template.json"):
        source, for_tools = read_optional_json(path).get("chat_template"), None
        if isinstance(source, list):
            named = {str(entry.get("name")): entry.get("template") for entry in source if isinstance(entry, dict)}
            source, for_tools = named.get("default", source), named.get("tool_use")
        if any(x and not isinstance(x, str) for x in (source, for_tools)):
            raise FileFormatError(path, "chat_template must be text, or a list with a template named 'default'")
        if source:
            return ChatTemplate(path, source, ChatTemplate(path, for_tools) if for_tools else None)
    return None
