"""A folder's chat template, and its tokenizer.json, as transformers corrects that from the files beside it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from tilewright.errors import FileFormatError
from tilewright.llm.loading.gguf.tokenizer import TEKKEN
from tilewright.llm.loading.text_files import is_present, read_optional_json, read_text
from tilewright.llm.text.chat_template import ChatTemplate
from tilewright.llm.text.tokenizer import Tokenizer

TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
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
    core: Any = _absence(path)
    if is_present(path):
        core = _read_core(path, settings, model_type)
        if is_tekken:
            _cut_as_tekken(core)
        unnamed = extra or settings.get("additional_special_tokens")
        special = [*named_tokens.values(), *map(_content, unnamed if isinstance(unnamed, list) else ())]
        _add_tokens(core, folder, settings, [token for token in special if token and isinstance(token, str)])
    return Tokenizer(core, _read_template(folder), named_tokens)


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


def _cut_as_tekken(tokenizer: Any) -> None:
    """Mistral Small 3.1 was published with Llama 3's pattern in place of its own. transformers warns of this."""
    steps, kinds = tokenizer.pre_tokenizer, tokenizers.pre_tokenizers
    has_pattern = isinstance(steps, kinds.Sequence) and isinstance(next(iter(steps), None), kinds.Split)
    if has_pattern and tokenizer.token_to_id("[INST]") is not None:
        steps[0] = kinds.Split(tokenizers.Regex(TEKKEN), "isolated")


def _add_tokens(tokenizer: Any, folder: Path, settings: Mapping[str, Any], special: list[str]) -> None:
    """Those that the other files list or name as special, and tokenizer.json would cut into pieces."""
    known = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    path, listed = folder / "tokenizer_config.json", settings.get("added_tokens_decoder")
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


def _read_template(folder: Path) -> ChatTemplate | None:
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
