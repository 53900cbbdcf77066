"""The RoPE frequencies that a configuration asks for."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tilewright.llm.models.config import Config
from tilewright.spec import clamp

Scaled = tuple[np.ndarray, float]

# The last two come from YaRN's own code, and transformers and llama.cpp ignore them.
_KEYS = (
    "rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "factors", "original_max_position_embeddings",
    "low_freq_factor", "high_freq_factor", "attention_factor", "beta_fast", "beta_slow", "truncate", "mscale",
    "mscale_all_dim", "attn_factor", "finetuned",
)  # fmt: skip
_LIMIT = "exact_context"
_PARTIAL, _ROTATED = "partial_rotary_factor", "rotated_fraction"


class ContextLimit(NamedTuple):
    tokens: int
    # What Tilewright cannot follow past them. With none, the limit is the checkpoint's own.
    cause: str | None = None


def frequencies(config: Config, head_dim: int) -> Scaled:
    """`inv_freq` and `scale`, as `tw.rope` takes them."""
    rope = _settings(config)
    if rope.number("partial_rotary_factor", 1.0) != 1 and rope.values["rope_type"] != "proportional":
        raise config.error("partial_rotary_factor is not 1, and this architecture rotates the whole of a head")
    if head_dim % 2:
        raise config.error(f"a head must have an even size to be rotated, and has {head_dim}")
    # The exponent and the power are rounded to float32, as they were in training.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    inv_freq = 1 / (rope.number("rope_theta") ** exponents.astype(np.float64)).astype(np.float32)
    scaled, scale = _SCALINGS[rope.values["rope_type"]](rope, inv_freq)
    return scaled.astype(np.float32), scale


def allow_partial(config: Config) -> Config:
    """For a family that may rotate only the start of a head."""
    fraction = stated_rotary(config).number(_PARTIAL, config.number(_PARTIAL, 1))
    return replace_rotary(config.with_values({_PARTIAL: None, _ROTATED: fraction}), {_PARTIAL: None})


def rotated_channels(config: Config, head_dim: int) -> int:
    rotated = int(head_dim * config.number(_ROTATED, 1))
    if config.is_set(_ROTATED) and (rotated % 2 or not 0 < rotated <= head_dim):
        raise config.error(f"{_PARTIAL} rotates {rotated} of a head's {head_dim} channels; it must be pairs")
    return rotated


def score_growth(config: Config) -> float:
    """What DeepSeek's YaRN multiplies whole scores by, beside the `scale` of their rotated channels."""
    rope = _settings(config)
    strength = 0 if rope.values["rope_type"] == "default" else rope.number("mscale_all_dim", 0, may_be_zero=True)
    return (1 + 0.1 * strength * math.log(max(_yarn_factor(rope), 1))) ** 2 if strength else 1.0


def check_rotary(config: Config) -> None:
    """Refuses settings that no head size could make right."""
    rope = _settings(config)
    pairs = len(rope.numbers("factors")) if rope.values["rope_type"] == "factors" else 1
    frequencies(config, head_dim=2 * pairs)


def stated_rotary(config: Config) -> Config:
    """`rope_parameters`, or the older `rope_scaling`, unchecked."""
    rope = config.section(_section_name(config))
    return rope.with_defaults({"rope_type": rope.values.get("type", "default")})


def replace_rotary(config: Config, changes: Mapping[str, Any]) -> Config:
    """For a family with settings of its own. None takes one out."""
    name = _section_name(config)
    return config.with_values({name: {**config.section(name).values, **changes}})


def without_mrope(config: Config) -> Config:
    """M-RoPE shares the frequencies among time, height and width. Text has one position for all three."""
    return replace_rotary(config, dict.fromkeys(("mrope_section", "mrope_interleaved")))


def limit_context(config: Config, tokens: int, cause: str) -> Config:
    return config.with_values({_LIMIT: ContextLimit(tokens, cause)})


def context_limit(config: Config) -> ContextLimit:
    own, exact = ContextLimit(_trained_context(config)), config.values.get(_LIMIT)
    return exact if isinstance(exact, ContextLimit) and exact.tokens < own.tokens else own


def _trained_context(config: Config) -> int:
    """YaRN is often switched on by adding its settings alone, which leaves the stated limit at the old length."""
    rope, stated = _settings(config), config.count("max_position_embeddings")
    if rope.values["rope_type"] != "yarn":
        return stated
    stretched = int(_yarn_factor(rope) * rope.count("original_max_position_embeddings"))
    # Positions are int32.
    return clamp(stretched, stated, 2**31 - 1)


def _section_name(config: Config) -> str:
    return "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"


def _settings(config: Config) -> Config:
    """The stated settings, with what older files keep beside them."""
    name, rope, length = _section_name(config), stated_rotary(config), config.count("max_position_embeddings")
    if nested := [key for key, value in rope.values.items() if isinstance(value, dict)]:
        raise config.error(f"rotary settings for each type of layer ({nested[0]}) do not suit this architecture")
    outer = {key: config.values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope = rope.with_defaults(outer)
    rope.choice("rope_type", _SCALINGS, "rotary type")
    for key, value in rope.values.items():
        if key not in _KEYS and value is not None and (key, value) != ("extrapolation_factor", 1):
            raise config.unsupported(f"{name}.{key}", value)
    # transformers would drop this base without a word, and use its default.
    if config.section("rope_parameters").values.get("rope_theta") not in (None, rope.values["rope_theta"]):
        raise config.error("rope_scaling hides the rope_theta of rope_parameters; move its settings there")
    # As in transformers, this one is taken from outside first.
    trained = "original_max_position_embeddings"
    return rope.with_values(
        {"max_position_embeddings": length, trained: config.optional_count(trained) or rope.count(trained, length)}
    )


def _linear(rope: Config, inv_freq: np.ndarray) -> Scaled:
    return inv_freq / rope.number("factor"), 1.0


def _proportional(rope: Config, inv_freq: np.ndarray) -> Scaled:
    """Only the first pairs turn. Unlike a partial rotation, they keep the whole head's frequencies and channels."""
    if (fraction := rope.number("partial_rotary_factor", 1)) > 1:
        raise rope.error(f"partial_rotary_factor is {fraction}, which is more than a head")
    is_turning = np.arange(len(inv_freq)) < int(fraction * len(inv_freq))
    return inv_freq * is_turning / rope.number("factor", 1), 1.0


def _factors(rope: Config, inv_freq: np.ndarray) -> Scaled:
    """A divisor for each pair, which is how GGUF stores llama3's scaling, and what LongRoPE is to a short text."""
    factors = rope.numbers("factors")
    if len(factors) != len(inv_freq):
        raise rope.error(f"there are {len(factors)} rotary frequency factors, and a head has {len(inv_freq)} pairs")
    return inv_freq / np.array(factors), rope.number("attention_factor", 1)


def _llama3(rope: Config, inv_freq: np.ndarray) -> Scaled:
    """Pairs that turn often within the trained length stay, those that turn rarely slow down, and the rest blend."""
    few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = rope.count("original_max_position_embeddings") * inv_freq.astype(np.float64) / math.tau
    kept = np.clip((turns - few) / max(many - few, 1e-9), 0, 1)
    return inv_freq * (kept + (1 - kept) / rope.number("factor")), 1.0


def _yarn(rope: Config, inv_freq: np.ndarray) -> Scaled:
    """As llama3, but blended by the pair's index, and with sharper attention (arXiv:2309.00071)."""
    factor, pairs, trained = _yarn_factor(rope), len(inv_freq), rope.count("original_max_position_embeddings")
    if rope.number("rope_theta") <= 1:
        raise rope.error("yarn needs a rope_theta above 1")
    first, last = (
        pairs * math.log(trained / (math.tau * turns), rope.number("rope_theta"))
        for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
    )
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)

    growth = 0.1 * math.log(max(factor, 1))
    above, below = (rope.number(key, 0, may_be_zero=True) for key in ("mscale", "mscale_all_dim"))
    sharpness = (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
    return inv_freq * (1 - slowed + slowed / factor), rope.number("attention_factor", sharpness)


def _yarn_factor(rope: Config) -> float:
    return rope.number("factor", rope.count("max_position_embeddings") / rope.count("original_max_position_embeddings"))


_SCALINGS: dict[str, Callable[[Config, np.ndarray], Scaled]] = {
    "default": lambda _, inv_freq: (inv_freq, 1.0),
    # It scales only past max_position_embeddings, where the context ends.
    "dynamic": lambda _, inv_freq: (inv_freq, 1.0),
    "factors": _factors,
    "linear": _linear,
    "llama3": _llama3,
    "proportional": _proportional,
    "yarn": _yarn,
}
