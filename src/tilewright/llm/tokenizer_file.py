"""Reads tokenizer.json, with the corrections that transformers makes to it from tokenizer_config.json."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from tilewright.errors import FileFormatError
from tilewright.llm.files import read_text

_TOKEN_FLAGS = ("special", "normalized", "lstrip", "rstrip", "single_word")


def read_tokenizer(path: Path, settings: Mapping[str, Any], model_type: str) -> Any:
    text = read_text(path)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    # The package raises a bare Exception.
    except Exception as error:
        raise FileFormatError(path, f"this is not a usable tokenizer: {error}") from None
    # Training leaves these settings in the file, and they would cut or pad a prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    is_sentencepiece = getattr(tokenizer.model, "byte_fallback", False)
    if model_type == "llama" and is_sentencepiece and str(settings.get("tokenizer_class")).startswith("LlamaTokenizer"):
        _place_spaces(tokenizer, settings)
    _add_listed_tokens(tokenizer, path.with_name("tokenizer_config.json"), settings.get("added_tokens_decoder", {}))
    return tokenizer


def _place_spaces(tokenizer: Any, settings: Mapping[str, Any]) -> None:
    """Older files put a space after every control token, whatever `legacy` says."""
    scheme = "never" if not settings.get("add_prefix_space", True) else "always" if settings.get("legacy") else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _add_listed_tokens(tokenizer: Any, path: Path, listed: Any) -> None:
    try:
        entries = sorted((int(number), str(entry["content"]), entry) for number, entry in listed.items())
    except (AttributeError, LookupError, TypeError, ValueError):
        raise FileFormatError(path, "added_tokens_decoder must give the content of each token, by its id") from None
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for number, content, entry in entries:
        if content not in known:
            flags = {flag: bool(entry[flag]) for flag in _TOKEN_FLAGS if flag in entry}
            tokenizer.add_tokens([tokenizers.AddedToken(content, **flags)])
            if tokenizer.token_to_id(content) != number:
                raise FileFormatError(path, f"{content!r} is listed as token {number}, and tokenizer.json disagrees")
