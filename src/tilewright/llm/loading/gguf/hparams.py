"""Turns a GGUF's keys into the config.json that they came from. What llama.cpp builds in, and no key says, is here."""

import math
import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from tilewright.errors import FileFormatError
from tilewright.llm.loading.file_tensor import FileTensor
from tilewright.llm.loading.gguf.header import Metadata
from tilewright.llm.models.config import Config
from tilewright.ops.attention.contract import MAX_DIM

_ROTARY_FACTORS = "rope_freqs.weight"
_SHORT_FACTORS, _LONG_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"

# The starts of an architecture's keys that cannot change a result: the tensors' shapes settle them, or a key that is
# read, or they are about images, or llama.cpp and transformers both ignore them.
_HARMLESS = (
    "vocab_size", "tensor_data_layout", "attention.value_length", "expert_feed_forward_length",
    "expert_shared_feed_forward_length", "rope.scaling.original_context_length", "rope.scaling.finetuned",
    "rope.scale_linear", "vision.", "mm.", "attention.layer_norm_epsilon", "use_parallel_residual",
)  # fmt: skip
# An architecture's keys for which 1 is the plain case, as 0 is for the rest. A gating function of 1 is softmax.
_PLAIN_AT_ONE = ("expert_group_count", "expert_group_used_count", "expert_gating_func", "expert_weights_scale")
# The starts of other keys: a file's description and suggested sampling, its parts, and how it was trained and
# quantised. The tokenizer's keys are checked as it is read.
_ABOUT_THE_FILE = (
    "general.", "split.", "quantize.", "imatrix.", "training.", "optimizer.", "clip.", "vision.", "tokenizer.",
    "mradermacher.", "unsloth.",
)  # fmt: skip
# llama.cpp computes with these, so text under them is no mere note.
_ABOUT_ARITHMETIC = ("prism.", "adapter.", "xielu.", "diffusion.")

_Values = dict[str, Any]


def unsupported(keys: Config, key: str) -> FileFormatError:
    return keys.error(
        f"{key!r} is {reprlib.repr(keys.values[key])}, which Tilewright cannot apply, so it might run a different "
        "model; if the key does not change what the model computes, gguf-new-metadata --remove-metadata takes it out"
    )


class _Model:
    """As `Config`, with the architecture left off each key, and a note of those that have been asked for."""

    def __init__(self, keys: Config, architecture: str, tensors: Mapping[str, FileTensor]) -> None:
        self._keys, self._prefix, self.tensors = keys, f"{architecture}.", tensors
        self._asked: set[str] = set()

    def full(self, key: str) -> str:
        self._asked.add(key)
        return self._prefix + key

    def get(self, key: str) -> Any:
        return self._keys.values.get(self.full(key))

    def count(self, key: str, unset: int | None = None) -> int:
        return self._keys.count(self.full(key), unset)

    def uniform_count(self, key: str, layers: int, unset: int) -> int:
        """One for all layers, which a file may repeat for each."""
        value = self.get(key)
        is_repeated = isinstance(value, list) and len(value) == layers and len(set(value)) == 1
        return self._keys.with_values({self.full(key): value[0]} if is_repeated else {}).count(self.full(key), unset)

    def number(self, key: str, unset: float | None = None) -> float:
        return self._keys.number(self.full(key), unset)

    def optional(self, key: str, unset: float = 0) -> float | None:
        """Zero turns a setting off."""
        return self._keys.number(self.full(key), unset, may_be_zero=True) or None

    def flag(self, key: str, unset: bool = False) -> bool:
        return self._keys.flag(self.full(key), unset)

    def choice(self, key: str, choices: Collection[str], what: str, unset: str) -> str:
        return unset if self.get(key) is None else self._keys.choice(self.full(key), choices, what)

    def require(self, key: str, *plain: object) -> None:
        if self.get(key) not in (None, *plain):
            raise unsupported(self._keys, self.full(key))

    def error(self, cause: str) -> FileFormatError:
        return self._keys.error(cause)

    def refuse_unread(self) -> None:
        """Any key that nothing has asked for may describe a model that we have not built."""
        for key in self._keys.values:
            own = key.removeprefix(self._prefix)
            if own == key:
                is_harmless = key.startswith(_ABOUT_THE_FILE) or (
                    not key.startswith(_ABOUT_ARITHMETIC) and isinstance(self._keys.values[key], str)
                )
            else:
                plain = (0, 1) if own in _PLAIN_AT_ONE else (0,)
                is_harmless = own in self._asked or own.startswith(_HARMLESS) or self._keys.values[key] in plain
            if not is_harmless:
                raise unsupported(self._keys, key)


class Architecture(NamedTuple):
    model_type: str
    settings: Callable[[_Model, _Values], _Values] = lambda *_: {}
    # llama.cpp rotates neighbouring channels in these, so its converter reorders each head of q and k.
    interleaves_heads: bool = False
    # Four norms a layer, all stored with their 1 added.
    has_gemma_norms: bool = False
    # The family takes q, k and v as one matrix, and gate and up as another.
    is_fused: bool = False
    # It may rotate part of a head, and its only scaling is LongRoPE.
    has_phi3_rotary: bool = False

    @property
    def rotary_tensors(self) -> tuple[str, ...]:
        """Those that are read as settings."""
        return (_SHORT_FACTORS, _LONG_FACTORS) if self.has_phi3_rotary else (_ROTARY_FACTORS,)


def read_hparams(keys: Config, metadata: Metadata, tensors: Mapping[str, FileTensor]) -> tuple[Architecture, Config]:
    if metadata.get("general.type") == "adapter":
        raise keys.error("this is a LoRA adapter, and not a whole model; llama-export-lora merges it into one")
    name = keys.choice("general.architecture", ARCHITECTURES, "architecture")
    model, architecture = _Model(keys, name, tensors), ARCHITECTURES[name]
    if not model.flag("attention.causal", True):
        raise keys.error("attention is not causal, so this is an embedding model, which cannot generate text")
    values = _common(model, metadata.lengths.get("tokenizer.ggml.tokens", 0), architecture.has_gemma_norms)
    rotary = _phi3_rotary if architecture.has_phi3_rotary else _rotary_scaling
    values |= {"model_type": architecture.model_type, "rope_scaling": rotary(model, values["head_dim"])}
    values |= architecture.settings(model, values)
    model.refuse_unread()
    return architecture, Config(keys.path, values)


def _common(model: _Model, token_count: int, is_gemma: bool) -> _Values:
    layers, width, heads = map(model.count, ("block_count", "embedding_length", "attention.head_count"))
    if f"blk.{layers - 1}.attn_norm.weight" not in model.tensors or layers > len(model.tensors):
        raise model.error(f"{model.full('block_count')} is {layers}, and blk.{layers - 1} has no attn_norm.weight")
    head_dim = model.count("attention.key_length", width // heads)
    if head_dim > MAX_DIM:
        raise model.error(f"a head has {head_dim:,} channels, past the limit of {MAX_DIM}")
    if "token_embd.weight" not in model.tensors:
        raise model.error("the tensor token_embd.weight is missing")
    vocab_size = model.tensors["token_embd.weight"].shape[0]
    # Ollama's Gemma 3 lists an image token that has no embedding, and may leave out the norms' epsilon.
    if token_count > vocab_size + is_gemma:
        raise model.error(f"the count of tokens is {token_count}, and token_embd.weight has {vocab_size} rows")
    return {
        "vocab_size": vocab_size,
        "hidden_size": width,
        "intermediate_size": model.count("feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": model.uniform_count("attention.head_count_kv", layers, heads),
        "head_dim": head_dim,
        "max_position_embeddings": model.count("context_length"),
        "rms_norm_eps": model.number("attention.layer_norm_rms_epsilon", 1e-6 if is_gemma else None),
        "rope_theta": model.number("rope.freq_base", 1e4),
        "sliding_window": None,
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "attention_bias": "blk.0.attn_output.bias" in model.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in model.tensors,
    }


def _rotary_scaling(model: _Model, head_dim: int) -> _Values | None:
    if (rotated := model.count("rope.dimension_count", head_dim)) != head_dim or head_dim % 2:
        raise model.error(f"{rotated} of a head's {head_dim} channels are rotated; it must be all, and in pairs")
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
        return {"rope_type": "factors", "factors": _listed(stored)}
    if not is_scaled:
        return None
    if kind == "linear":
        return {"rope_type": kind, "factor": factor}
    # llama.cpp ignores this key. Its converter fills it from either attn_factor, which transformers ignores too, or
    # attention_factor, which transformers applies. So only the values that are known to mean YaRN's own factor pass.
    own = 1 + 0.1 * math.log(max(factor, 1))
    if not any(math.isclose(attention_factor, known, rel_tol=1e-3) for known in (1, own, 1 / own)):
        model.require("rope.scaling.yarn_attn_factor")
    return {"rope_type": kind, "factor": factor, "original_max_position_embeddings": _trained_length(model), **yarn}


def _phi3_rotary(model: _Model, head_dim: int) -> _Values:
    rotated = model.count("rope.dimension_count", head_dim)
    # Rounded up, since the family rounds its product with the head's size down.
    rope = {"partial_rotary_factor": math.nextafter(rotated / head_dim, math.inf)}
    if not model.tensors.keys() & {_SHORT_FACTORS, _LONG_FACTORS}:
        model.require("rope.scaling.attn_factor", 1)
        model.require("rope.scaling.type", "none")
        return rope
    model.require("rope.scaling.type", "longrope")
    if (short := model.tensors.get(_SHORT_FACTORS)) is None or short.shape != (rotated // 2,):
        raise model.error(f"{_SHORT_FACTORS} must hold {rotated // 2} factors")
    sharpness = model.number("rope.scaling.attn_factor", 1)
    return {**rope, "rope_type": "longrope", "short_factor": _listed(short), "attention_factor": sharpness}


def _listed(stored: FileTensor) -> Any:
    return stored.values(range(stored.rows)).astype(float).ravel().tolist()


def _trained_length(model: _Model) -> int:
    return model.count("rope.scaling.original_context_length", model.count("context_length"))


def _experts(model: _Model) -> _Values:
    count = model.count("expert_count")
    if count > 1 << 12:
        raise model.error(f"{model.full('expert_count')} is {count:,}, past the limit of {1 << 12:,}")
    return {"num_local_experts": count, "num_experts_per_tok": model.count("expert_used_count")}


def _llama(model: _Model, _: _Values) -> _Values:
    """Mistral and Mixtral go by this name too."""
    window = model.optional("attention.sliding_window")
    if model.optional("expert_count"):
        model.require("expert_weights_norm", True)
        return {"model_type": "mixtral", "sliding_window": window, **_experts(model)}
    return {"model_type": "mistral", "sliding_window": window} if window else {}


def _mistral3(model: _Model, values: _Values) -> _Values:
    """Mistral Small 3 goes by this name too, and is Ministral 3 with neither YaRN nor growing queries."""
    own = {
        "llama_4_scaling_beta": model.optional("attention.temperature_scale"),
        "original_max_position_embeddings": _trained_length(model),
        # The converter drops mscale, which llama.cpp takes for 1.
        "mscale": 1,
        "mscale_all_dim": model.optional("rope.scaling.yarn_log_multiplier"),
    }
    window = model.optional("attention.sliding_window")
    return {"rope_scaling": own | (values["rope_scaling"] or {}), "sliding_window": window}


def _phi3(model: _Model, _: _Values) -> _Values:
    """llama.cpp ignores the window, which the model was trained with."""
    window = model.optional("attention.sliding_window")
    return {"sliding_window": window, "original_max_position_embeddings": _trained_length(model)}


def _smollm3(model: _Model, values: _Values) -> _Values:
    """In a file with no pattern every fourth layer skips RoPE, which is the family's default too."""
    key, layers = "attention.rope_pattern", values["num_hidden_layers"]
    if (rotates := model.get(key)) is None:
        return {}
    if not isinstance(rotates, list) or len(rotates) != layers or any(each not in (0, 1) for each in rotates):
        raise model.error(f"{model.full(key)} must be true or false for each of the {layers} layers")
    return {"no_rope_layers": list(map(int, rotates))}


def _qwen3_vl(model: _Model, _: _Values) -> _Values:
    # Only images reach these.
    model.get("rope.dimension_sections")
    model.get("n_deepstack_layers")
    return {}


def _qwen3_moe(model: _Model, values: _Values) -> _Values:
    layers = range(values["num_hidden_layers"])
    return {
        **_experts(model),
        "norm_topk_prob": model.flag("expert_weights_norm", True),
        "moe_intermediate_size": model.count("expert_feed_forward_length"),
        "mlp_only_layers": [index for index in layers if f"blk.{index}.ffn_down.weight" in model.tensors],
    }


def _olmoe(model: _Model, _: _Values) -> _Values:
    return {
        **_experts(model),
        "norm_topk_prob": model.flag("expert_weights_norm"),
        "clip_qkv": model.optional("attention.clamp_kqv"),
    }


def _granite_moe(model: _Model, values: _Values) -> _Values:
    return _granite(model, values) | _experts(model)


def _granite(model: _Model, values: _Values) -> _Values:
    # A Granite 4 with no Mamba layer still states their sizes. One that had any would leave its tensors unused.
    for size in ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank"):
        model.get(f"ssm.{size}")
    # For Granite, llama.cpp takes this key to say whether positions are rotated at all.
    if not model.flag("rope.scaling.finetuned", True):
        raise model.error(
            f"{model.full('rope.scaling.finetuned')} is false, and a model with no rotation is not supported"
        )
    return {
        "attention_multiplier": model.optional("attention.scale") or values["head_dim"] ** -0.5,
        "embedding_multiplier": model.optional("embedding_scale"),
        "residual_multiplier": model.optional("residual_scale"),
        "logits_scaling": model.optional("logit_scale"),
    }


def _gemma2(model: _Model, values: _Values) -> _Values:
    model.require("rope.freq_base_swa", values["rope_theta"])
    return {
        **_gemma(model, values, model.optional("attention.sliding_window", 4096), period=2, layers_of_27b=46),
        "attn_logit_softcapping": model.optional("attn_logit_softcapping", 50),
        "final_logit_softcapping": model.optional("final_logit_softcapping", 30),
    }


def _gemma3(model: _Model, values: _Values) -> _Values:
    """Ollama's converter has names of its own for the two rotary bases, and left out the scaling of 4B, 12B and 27B."""
    is_large = values["num_hidden_layers"] in (34, 48, 62) or values["max_position_embeddings"] >= 131072
    is_ollamas = model.get("mm.tokens_per_image") or model.get("vision.block_count")
    is_stated = model.get("rope.scaling.type") or model.get("rope.scaling.factor")
    scaling = {"rope_type": "linear", "factor": 8} if is_large and is_ollamas and not is_stated else None
    # The head norms took this cap's place, and llama.cpp ignores the key.
    model.get("attn_logit_softcapping")
    return {
        **_gemma(model, values, model.optional("attention.sliding_window"), period=6, layers_of_27b=62),
        "rope_scaling": values["rope_scaling"] or scaling,
        "rope_theta": model.number("rope.freq_base", model.number("rope.global.freq_base", 1e6)),
        "rope_local_base_freq": model.number("rope.freq_base_swa", model.number("rope.local.freq_base", 1e4)),
        "final_logit_softcapping": model.optional("final_logit_softcapping"),
    }


def _gemma(model: _Model, values: _Values, window: float | None, period: int, layers_of_27b: int) -> _Values:
    layers, pattern = values["num_hidden_layers"], "attention.sliding_window_pattern"
    is_windowed = model.get(pattern)
    if not isinstance(is_windowed, list):
        period = model.count(pattern, period)
        is_windowed = [(index + 1) % period != 0 for index in range(layers)]
    if len(is_windowed) != layers:
        raise model.error(f"{model.full(pattern)} has {len(is_windowed)} entries, for {layers} layers")
    # The converter stores no query scale. The one size that differs is known by its depth.
    scalar = values["hidden_size"] / values["num_attention_heads"] if layers == layers_of_27b else values["head_dim"]
    scale = model.optional("attention.scale")
    return {
        "sliding_window": window,
        "layer_types": ["sliding_attention" if window and each else "full_attention" for each in is_windowed],
        "query_pre_attn_scalar": scale**-2 if scale else scalar,
    }


# By general.architecture.
ARCHITECTURES = {
    "gemma2": Architecture("gemma2", _gemma2, has_gemma_norms=True),
    "gemma3": Architecture("gemma3_text", _gemma3, has_gemma_norms=True),
    "granite": Architecture("granite", _granite, interleaves_heads=True),
    "granitemoe": Architecture("granitemoe", _granite_moe, interleaves_heads=True),
    "llama": Architecture("llama", _llama, interleaves_heads=True),
    "mistral3": Architecture("ministral3", _mistral3, interleaves_heads=True),
    "olmoe": Architecture("olmoe", _olmoe),
    "phi3": Architecture("phi3", _phi3, is_fused=True, has_phi3_rotary=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
    "qwen3vl": Architecture("qwen3_vl_text", _qwen3_vl),
    "smollm3": Architecture("smollm3", _smollm3, interleaves_heads=True),
}
