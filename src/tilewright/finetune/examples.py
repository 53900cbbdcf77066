"""Reads a file of JSON Lines into examples. Every line is checked before training starts."""

import io
import json
import reprlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.errors import ContextLengthError, FileFormatError
from tilewright.finetune.batches import Example
from tilewright.finetune.scoring import Scorer
from tilewright.reading import read_start

_FORMS = "'messages', or 'prompt' and 'completion', or 'text'"
_CHAT_OPTIONS = ("tools", "chat_template_kwargs")
_LINES_LISTED = 10


class Data(NamedTuple):
    examples: list[Example]
    # The numbers of the lines that were left out.
    too_long: list[int]
    unused_keys: list[str]
    # The numbers of those with reasoning that is not learnt.
    lost_reasoning: list[int]


def read_examples(path: Path, scorer: Scorer, progress: Callable[[int, int], None]) -> Data:
    if not path.exists() or path.is_dir() or path.is_file():
        read_start(path, 64)
    raw = path.read_bytes()
    try:
        lines, is_damaged = _lines(raw, "strict"), False
    except UnicodeDecodeError:
        lines, is_damaged = _lines(raw, "replace"), True
    examples, too_long, unused, bad = list[Example](), list[int](), set[str](), dict[int, str]()
    lost = list[int]()
    for number, line in enumerate(lines, 1):
        progress(number, len(lines))
        if not line.strip():
            continue
        try:
            if is_damaged and "\ufffd" in line:
                raise ValueError("this is not UTF-8 text; save the file as UTF-8")
            record, lost_before = _record(line), scorer.lost_reasonings
            examples.append(_example(record, scorer))
            unused.update(record)
            if scorer.lost_reasonings > lost_before:
                lost.append(number)
        except ContextLengthError:
            too_long.append(number)
        except (ValueError, TypeError) as error:
            bad[number] = str(error)
    if bad:
        first, *others = bad
        more = f" ({listed(others)} {'are' if len(others) > 1 else 'is'} bad too)" if others else ""
        raise FileFormatError(path, f"line {first}: {bad[first]}{more}")
    if not examples:
        cause = f"every example has over {scorer.length:,} tokens; raise --length"
        raise FileFormatError(path, cause if too_long else "the file has no examples")
    return Data(examples, too_long, sorted(unused), lost)


def listed(numbers: list[int]) -> str:
    more = f" and {len(numbers) - _LINES_LISTED:,} more" if len(numbers) > _LINES_LISTED else ""
    return f"line{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_LINES_LISTED]))}{more}"


def _lines(raw: bytes, errors: str) -> list[str]:
    # Not str.splitlines, which also splits at characters that a JSON string may hold.
    return list(io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw), errors))


def _record(line: str) -> dict[str, Any]:
    try:
        # Files that were joined each bring their byte order mark.
        record = json.loads(line.lstrip("\ufeff"), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {min(error.pos, len(line.rstrip())) + 1}"
        raise ValueError(f"this is not JSON ({cause}); each line must be one whole object") from None
    except RecursionError:
        raise ValueError("this is nested too deeply") from None
    if not isinstance(record, dict):
        raise ValueError(f"each line must be one JSON object with {_FORMS}, and this is {reprlib.repr(record)}")
    # A table that was exported has every column in every row.
    return {key: value for key, value in record.items() if value is not None}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise ValueError(f"the key {reprlib.repr(key)} has two values")
    return found


def _example(record: dict[str, Any], scorer: Scorer) -> Example:
    """Takes the keys that it uses out of `record`."""
    if "messages" in record:
        if "completion" in record:
            raise ValueError("this has both 'messages' and 'completion'; make the completion the last message")
        if not isinstance(messages := record.pop("messages"), list) or not messages:
            raise ValueError(f"'messages' must be a list of messages, and is {reprlib.repr(messages)}")
        return scorer.chat(messages, 0, *(record.pop(key, None) for key in _CHAT_OPTIONS))
    if "prompt" in record and "completion" in record:
        match record.pop("prompt"), record.pop("completion"):
            case str(prompt), str(completion):
                return scorer.completion(prompt, completion)
            case list(prompt), list(completion):
                return scorer.chat(prompt + completion, len(prompt), *(record.pop(key, None) for key in _CHAT_OPTIONS))
        raise ValueError("'prompt' and 'completion' must both be text, or both be lists of messages")
    if "text" in record and not record.keys() & {"prompt", "completion"}:
        if not isinstance(text := record.pop("text"), str) or not text.strip():
            raise ValueError(f"'text' must be text that is not empty, and is {reprlib.repr(text)}")
        return scorer.text(text)
    raise ValueError(f"an example has {_FORMS}, and this one's keys are {reprlib.repr(list(record))}")
