"""Reads a checkpoint's settings for generation into `Model.defaults`. One that changes nothing is left out."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from tilewright.llm.models.config import Config
from tilewright.llm.text.options import checked

# By their names in generation_config.json, with the values that do nothing.
_OPTIONS: dict[str, tuple[Any, ...]] = {
    "top_k": (0, -1),
    "top_p": (1,),
    "min_p": (0,),
    "repetition_penalty": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
}
_REFUSED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        ("num_beams", "num_beam_groups", "typical_p", "guidance_scale", "encoder_repetition_penalty"), (1,)
    ),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "encoder_no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints"), ([],)),
    **dict.fromkeys(
        ("top_h", "max_time", "dola_layers", "exponential_decay_length_penalty", "watermarking_config"), ()
    ),
    "token_healing": (False,),
}
_GGUF_PREFIX = "general.sampling."
_GGUF_NAMES = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
# Each matters only beside another.
_GGUF_DEPENDENT = ("xtc_threshold", "mirostat_tau", "mirostat_eta", "penalty_last_n")


def read_defaults(file: Config, vocab_size: int) -> dict[str, Any]:
    """From generation_config.json, or from config.json where there is none. Other keys change no reply."""
    values = file.values
    options = _active(values, _OPTIONS)
    if file.flag("do_sample"):
        options["temperature"] = values["temperature"] if file.is_set("temperature") else 1.0
    if values.get("max_new_tokens"):
        options["max_tokens"] = file.count("max_new_tokens")
    if values.get("stop_strings"):
        options["stop"] = values["stop_strings"]

    counts = {
        key: file.count(key) for key in ("min_length", "min_new_tokens", "no_repeat_ngram_size") if values.get(key)
    }
    ends = file.integers("eos_token_id")
    # transformers never lets this list forbid an EOS token.
    words = [word for word in _runs(file, "bad_words_ids") if len(word) > 1 or word[0] not in ends]
    bans = {"begin_suppress_tokens": file.integers("begin_suppress_tokens"), "bad_words_ids": words}

    biases = _sequence_bias(file)
    bias = {run[0]: value for run, value in biases if len(run) == 1}
    options |= _logit_bias(bias, file.integers("suppress_tokens"), vocab_size)
    refused = _active(values, _REFUSED)
    if longer := [[run, value] for run, value in biases if len(run) > 1]:
        refused["sequence_bias"] = longer
    return _checked(file, options, vocab_size) | counts | {key: x for key, x in bans.items() if x} | refused


def read_gguf_defaults(keys: Config, vocab_size: int) -> dict[str, Any]:
    """A GGUF has no `do_sample`, so any setting of the sampler turns it on."""
    values = {key.removeprefix(_GGUF_PREFIX): x for key, x in keys.values.items() if key.startswith(_GGUF_PREFIX)}
    given = {name: values.pop(key) for key, name in _GGUF_NAMES.items() if key in values}
    options = {"temperature": given.get("temperature", 1.0)} if given else {}
    penalty, window = values.pop("penalty_repeat", 1), values.get("penalty_last_n", -1)
    options |= _active(given | {"repetition_penalty": penalty if window != 0 else 1}, _OPTIONS)
    options |= _logit_bias({}, keys.integers("tokenizer.ggml.suppress_tokens"), vocab_size)
    refused = {key: x for key, x in values.items() if x and key not in _GGUF_DEPENDENT}
    # Our penalty looks at the whole context, as transformers' does.
    if "repetition_penalty" in options and window != -1:
        refused["penalty_last_n"] = window
    return _checked(keys, options, vocab_size) | refused


def _logit_bias(given: dict[int, Any], suppressed: Iterable[int], vocab_size: int) -> dict[str, Any]:
    bias = given | dict.fromkeys(suppressed, -math.inf)
    bias = {token: value for token, value in bias.items() if 0 <= token < vocab_size}
    return {"logit_bias": bias} if bias else {}


def _active(values: Mapping[str, Any], idle: Mapping[str, tuple[Any, ...]]) -> dict[str, Any]:
    return {key: values[key] for key in idle if values.get(key) not in (None, *idle[key])}


def _checked(file: Config, options: dict[str, Any], vocab_size: int) -> dict[str, Any]:
    # Some tools write every number as a float.
    if isinstance(top_k := options.get("top_k"), float) and top_k.is_integer():
        options["top_k"] = int(top_k)
    try:
        return dict(checked(options, vocab_size))
    except (TypeError, ValueError) as error:
        raise file.error(str(error).removeprefix("generate: ")) from None


def _runs(file: Config, key: str) -> list[list[int]]:
    runs = file.values.get(key) or []
    if not isinstance(runs, list) or not all(map(_is_run, runs)):
        raise file.error(f"{key} must be a list of lists of token ids")
    return runs


def _sequence_bias(file: Config) -> list[Any]:
    pairs = file.values.get("sequence_bias") or []
    if not isinstance(pairs, list) or not all(isinstance(x, list) and len(x) == 2 and _is_run(x[0]) for x in pairs):
        raise file.error("sequence_bias must be a list of pairs, each of a list of token ids and a number")
    return pairs


def _is_run(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(token) is int for token in value)
