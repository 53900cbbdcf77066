"""The options that `generate`, `stream`, `generate_batch` and `prepare` share, and their checks."""

import difflib
import math
import reprlib
import secrets
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Literal, TypedDict, cast

from tilewright.llm.engine.request import Sampling
from tilewright.ops._common.operands import require_count, require_number
from tilewright.ops.decoding.contract import MAX_LOGPROBS
from tilewright.ops.sampling.contract import check_seed

MAX_STOPS, MAX_STOP_LENGTH = 256, 4096
# Far past any use, and far from overflowing a float32 logit.
_LARGEST = 1e6


class Options(TypedDict, total=False):
    """None is the same as leaving one out, except that `max_tokens=None` goes as far as the context."""

    max_tokens: int | None
    max_reasoning_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    prompt_logprobs: int | None
    stop: str | Iterable[str] | None
    ignore_eos: bool | None
    schema: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    adapter: str | Literal[False] | None


def checked(options: Mapping[str, Any], vocab_size: int) -> Options:
    """Those that are set, with `stop` as a list. Tools and schemas are checked where they are read."""
    for name in options:
        if name not in Options.__annotations__:
            close = difflib.get_close_matches(name, Options.__annotations__, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"the options are {', '.join(Options.__annotations__)}"
            raise TypeError(f"generate: unknown option {name!r}; {hint}")
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        _check(name, value)
    if "stop" in given:
        given["stop"] = _stops(given["stop"])
    if "logit_bias" in given:
        given["logit_bias"] = _bias(given["logit_bias"], vocab_size)
    if "max_tokens" in options:
        given["max_tokens"] = options["max_tokens"]
    return cast(Options, given)


def sampling(options: Options) -> Sampling:
    seed, logprobs = options.get("seed"), options.get("logprobs")
    numbers: dict[str, Any] = {name: float(cast(float, x)) for name, x in options.items() if name in _RANGES}
    return Sampling(
        top_k=int(options.get("top_k") or 0),
        seed=secrets.randbits(64) if seed is None else int(seed) % 2**64,
        logit_bias=options.get("logit_bias") or {},
        logprobs=None if logprobs is None else int(logprobs),
        **numbers,
    )


_RANGES = {
    "temperature": (0, 1e38),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1 / _LARGEST, _LARGEST),
    "presence_penalty": (-_LARGEST, _LARGEST),
    "frequency_penalty": (-_LARGEST, _LARGEST),
}


def _check(name: str, value: Any) -> None:
    if name in _RANGES:
        require_number("generate", name, value, least=_RANGES[name][0], most=_RANGES[name][1])
    elif name in ("max_tokens", "max_reasoning_tokens", "top_k", "logprobs", "prompt_logprobs"):
        require_count("generate", name, value, least=0)
        if name.endswith("logprobs") and value > MAX_LOGPROBS:
            raise ValueError(f"generate: {name} must be at most {MAX_LOGPROBS}, got {value}")
    elif name == "seed":
        check_seed("generate", value)
    elif name in ("ignore_eos", "parallel_tool_calls") and value not in (False, True):
        raise TypeError(f"generate: {name} must be True or False, got {reprlib.repr(value)}")


def _stops(stop: Any) -> list[str]:
    stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(text, str) and text for text in stops):
        raise ValueError(f"generate: each stop must be a string that is not empty, got {reprlib.repr(stops)}")
    if len(stops) > MAX_STOPS or any(len(text) > MAX_STOP_LENGTH for text in stops):
        raise ValueError(f"generate: stop takes at most {MAX_STOPS} strings, of {MAX_STOP_LENGTH} characters each")
    return stops


def _bias(given: Any, vocab_size: int) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise TypeError(f"generate: logit_bias must map token ids to numbers, got {type(given).__name__}")
    bias = {}
    for key, value in given.items():
        # JSON's keys are text.
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
        if not _is_integer(token) or isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"generate: logit_bias must map token ids to numbers, got {reprlib.repr({key: value})}")
        if not 0 <= token < vocab_size:
            raise IndexError(f"generate: logit_bias names token {token}, outside the vocabulary of {vocab_size}")
        if value != -math.inf and not -_LARGEST <= cast(float, value) <= _LARGEST:
            raise ValueError(f"generate: a logit_bias must be -inf or within {_LARGEST:g} of 0, got {value}")
        bias[int(token)] = float(value)
    return bias


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
