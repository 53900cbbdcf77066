"""How an architecture is described, and the readers that several share."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tilewright.llm.loading.file_tensor import FileTensor
from tilewright.llm.loading.gguf.keys import Keys

_ROTARY_FACTORS = "rope_freqs.weight"

# transformers' names within a Mamba-2 mixer, most of which Gated DeltaNet shares.
MAMBA_NAMES = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_dt.bias": "dt_bias",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}

# The keys and values of a config.json.
Values = dict[str, Any]
Named = Iterable[tuple[str, FileTensor]]


def rotary_scaling(model: Keys, head_dim: int) -> Values | None:
    if (rotated := model.count("rope.dimension_count", head_dim)) != head_dim or head_dim % 2:
        raise model.error(f"{rotated} of a head's {head_dim} channels are rotated; it must be all, and in pairs")
    return scaling(model, head_dim)


def scaling(model: Keys, head_dim: int) -> Values | None:
    kind = model.choice("rope.scaling.type", ("none", "linear", "yarn"), "rotary type", unset="linear")
    factor = model.optional("rope.scaling.factor") or model.optional("rope.scale_linear") or 1
    model.require("rope.scaling.attn_factor", 1)
    model.require("rope.scaling.yarn_ext_factor", 1, -1)
    yarn = {
        "beta_fast": model.optional("rope.scaling.yarn_beta_fast"),
        "beta_slow": model.optional("rope.scaling.yarn_beta_slow"),
        "truncate": model.flag("rope.scaling.yarn_truncate", True),
    }
    attention_factor = model.optional("rope.scaling.yarn_attn_factor") or 1
    is_scaled = kind != "none" and factor != 1

    # Llama 3's scaling arrives already worked out, as a divisor for each frequency.
    if stored := model.tensors.get(_ROTARY_FACTORS):
        if is_scaled or stored.shape != (head_dim // 2,):
            raise model.error(f"{stored.name} must hold {head_dim // 2} factors, and be the only rotary scaling")
        return {"rope_type": "factors", "factors": listed(stored)}
    if not is_scaled:
        return None
    if kind == "linear":
        return {"rope_type": kind, "factor": factor}
    # llama.cpp ignores this key. Its converter fills it from either attn_factor, which transformers ignores too, or
    # attention_factor, which transformers applies. So only the values that are known to mean YaRN's own factor pass.
    own = 1 + 0.1 * math.log(max(factor, 1))
    if not any(math.isclose(attention_factor, known, rel_tol=1e-3) for known in (1, own, 1 / own)):
        model.require("rope.scaling.yarn_attn_factor")
    return {"rope_type": kind, "factor": factor, "original_max_position_embeddings": trained_length(model), **yarn}


def listed(stored: FileTensor) -> Any:
    return stored.values(range(stored.rows)).astype(float).ravel().tolist()


def has_tensor(model: Keys, role: str) -> bool:
    """In any layer."""
    return any(name.endswith(f".{role}") for name in model.tensors)


def trained_length(model: Keys) -> int:
    return model.count("rope.scaling.original_context_length", model.count("context_length"))


def experts(model: Keys) -> Values:
    count = model.count("expert_count")
    if count > 1 << 12:
        raise model.error(f"{model.full('expert_count')} is {count:,}, past the limit of {1 << 12:,}")
    return {"num_local_experts": count, "num_experts_per_tok": model.count("expert_used_count")}


def partial_rotary(model: Keys, head_dim: int) -> Values:
    rotated = model.count("rope.dimension_count", head_dim)
    return {"partial_rotary_factor": rotated_fraction(rotated, head_dim), **(scaling(model, rotated) or {})}


def rotated_fraction(rotated: int, whole: int) -> float:
    """Rounded up, since the family rounds its product with the head's size down."""
    return 1.0 if rotated == whole else math.nextafter(rotated / whole, math.inf)


def interleaved_heads(name: str, stored: FileTensor, values: Values) -> Named:
    """llama.cpp rotates neighbouring channels in some architectures, so its converter reorders each head of q and k."""
    return [
        (name, stored._replace(interleaved=values["head_dim"]) if name.startswith(("attn_q.", "attn_k.")) else stored)
    ]


def plus_one(name: str, stored: FileTensor, _: Values) -> Named:
    """For a family whose norms add 1 to their weights, which the converter has done already."""
    return [(name, stored._replace(undo=lambda gain: gain - 1) if name.endswith("norm.weight") else stored)]


def recurrent_parts(name: str, stored: FileTensor, _: Values) -> Named:
    """The converter stores `-exp(A_log)`, and gives or takes axes of size 1."""
    if name in ("ssm_conv1d.weight", "shortconv.conv.weight"):
        stored = stored._replace(shape=(stored.shape[0], 1, stored.shape[-1]))
    elif name in ("ssm_a", "ssm_d", "ssm_norm.weight"):
        stored = stored._replace(shape=(stored.size,), undo=_log_of_rate if name == "ssm_a" else None)
    return [(name, stored)]


def _log_of_rate(rate: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(-rate)


class Architecture(NamedTuple):
    model_type: str
    # What it adds to the sizes that all architectures state, or changes in them.
    settings: Callable[[Keys, Values], Values] = lambda *_: {}
    # Undoes the converter's changes to a tensor, which is named without its "blk.N.". It may give several, or none.
    undo: Callable[[str, FileTensor, Values], Named] = lambda name, stored, _: [(name, stored)]
    # transformers' names where they are not Llama's, in a layer and outside. Both may leave off ".weight" and ".bias".
    names: Mapping[str, str] = {}
    outer_names: Mapping[str, str] = {}
    rotary: Callable[[Keys, int], Values | None] = rotary_scaling
    # Those that are read as settings.
    rotary_tensors: tuple[str, ...] = (_ROTARY_FACTORS,)
    # `settings` reads each layer's counts of KV heads and of the MLP's units. Otherwise they must agree, or be 0.
    varies_by_layer: bool = False
    head_dim_key: str = "attention.key_length"


def mamba_or_llama(name: str, stored: FileTensor, values: Values) -> Named:
    return (recurrent_parts if name.startswith("ssm_") else interleaved_heads)(name, stored, values)
