"""Real models' shapes, and checkpoints of random weights in those shapes."""

import functools
import json
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from tilewright.llm.cache.specs import KVSpec, RecurrentSpec, StateSpec
from tilewright.llm.models import find_family
from tilewright.llm.models.config import Config
from tilewright.llm.models.llama import Part, Weights
from tilewright.ops._common.case import normal
from tilewright.quant.encoding import fitting_format
from tilewright.quant.formats import ALL_FORMATS, FORMATS, Format
from tilewright.spec import NUMPY_DTYPES, Shape

_ROUTER = re.compile(r"\.(gate|router(\.\w+)?|shared_expert_gate)\.weight")
_GIVEN_MORE_BITS = re.compile(r"layers\.(\d+)\..*\.(v_proj|in_proj_qkv|down_proj|output_linear)")


class _Shapes(Weights):
    """Notes what a family asks for."""

    def __init__(self, spellings: tuple[str, ...]) -> None:
        self._spellings = spellings
        self.shapes: dict[str, Shape] = {}
        self.states: list[StateSpec] = []

    def has(self, name: str) -> bool:
        return name.endswith(self._spellings)

    def joined(self, parts: Iterable[Part], shape: Shape, gated: bool = False) -> None:
        self.shapes |= {part[0]: part[1] for part in parts}

    def computed(self, name: str, shape: Shape, compute: object = None, dtype: str = "float32") -> None:
        self.shapes[name] = shape

    def constant(self, values: np.ndarray) -> None:
        return None


@functools.cache
def _asked(settings: str, spellings: tuple[str, ...]) -> _Shapes:
    family, config = find_family(Config(Path("config.json"), json.loads(settings)))
    asked = _Shapes(spellings)
    asked.states = family(config, asked).decoder().states
    return asked


class RandomModel(NamedTuple):
    """A bfloat16 model, with tied embeddings unless its `config` says otherwise."""

    name: str
    config: Mapping[str, Any]
    # A format, "q4_k_m" for llama.cpp's mix, "mxfp4" for the experts alone, or "fp8" for the layers and their inputs.
    quantize: str | None = None
    is_written: bool = True  # or else made on the device, since a file would take minutes
    long_context: int | None = None  # the prompt's tokens, where decode is timed after a long one
    spellings: tuple[str, ...] = ()  # the ends of its tensors' names, where a family knows several

    @property
    def settings(self) -> dict[str, Any]:
        return {"tie_word_embeddings": True, **self.config}

    def shapes(self) -> dict[str, Shape]:
        return _asked(json.dumps(self.settings), self.spellings).shapes

    def weight_bytes(self) -> int:
        return sum(self.file_bytes(*each) for each in self.shapes().items())

    def bytes_per_token(self) -> int:
        """What one decode step moves, KV cache aside: not an untied embedding, nor the experts that are not chosen."""
        weights = sum(self.file_bytes(name, shape) * self._share(name) for name, shape in self.shapes().items())
        return int(weights) + 2 * self._recurrent_bytes()

    def prefill_flops(self, tokens: int) -> int:
        """Of matrices and attention. The last layer needs its first projection of every token, and no more."""
        states, total = self._states(), 0.0
        for name, shape in self.shapes().items():
            is_last = f"layers.{len(states) - 1}." in name and not re.search(r"\.([qkv]|in)_proj", name)
            if len(shape) > 1:
                total += math.prod(shape) * self._share(name) * (1 if is_last or ".layers." not in name else tokens)
        for layer, state in enumerate(states):
            if isinstance(state, KVSpec):
                seen = np.minimum(np.arange(tokens) + 1, state.window or tokens)
                pairs = int(seen.sum() if layer < len(states) - 1 else seen[-1])
                total += pairs * self.config["num_attention_heads"] * sum(state.dims)
        return int(2 * total)

    def format(self, name: str, shape: Shape) -> Format | None:
        if not self.quantize or len(shape) == 1 or "conv" in name or "kv_b_proj" in name or _ROUTER.search(name):
            return None
        if self.quantize == "mxfp4":
            return FORMATS["mxfp4"] if ".experts." in name else None
        if self.quantize == "fp8":
            return ALL_FORMATS["fp8"] if ".layers." in name else None
        if self.quantize != "q4_k_m":
            return fitting_format(self.quantize, shape[-1])
        layers, found = self.config["num_hidden_layers"], _GIVEN_MORE_BITS.search(name)
        at = int(found[1]) if found else 0
        has_more = found and (at < layers // 8 or at >= 7 * layers // 8 or (at - layers // 8) % 3 == 2)
        if has_more or (".layers." not in name and self._share(name)):
            return FORMATS["q8_0" if shape[-1] % 256 else "q6_k"]
        return fitting_format("q4_k", shape[-1])

    def file_bytes(self, name: str, shape: Shape) -> int:
        """Of one tensor, as a GGUF would hold it if it is quantised."""
        format = self.format(name, shape)
        if format is None:
            return 2 * math.prod(shape)
        return math.prod(shape) // format.block * (format.file_bytes or format.block * format.bits // 8)

    def cache_bytes(self, tokens: int) -> int:
        paged = sum(state.token_bytes("bfloat16") for state in self._states() if isinstance(state, KVSpec))
        return tokens * paged + self._recurrent_bytes()

    def write(self, folder: Path) -> None:
        shapes = self.shapes()
        # Each matrix is a different window on one long draw.
        longest = max(map(math.prod, shapes.values())) + 4099 * len(shapes)
        draw = normal((longest,), "bfloat16", 0.02).values(np.random.default_rng(0))
        tensors = {
            name: draw[4099 * index :][: math.prod(shape)].reshape(shape)
            if len(shape) > 1
            else np.ones(shape, NUMPY_DTYPES["bfloat16"])
            for index, (name, shape) in enumerate(shapes.items())
        }
        safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(self.settings))

    def _states(self) -> list[StateSpec]:
        return _asked(json.dumps(self.settings), self.spellings).states

    def _recurrent_bytes(self) -> int:
        return sum(state.slot_bytes("bfloat16") for state in self._states() if isinstance(state, RecurrentSpec))

    def _share(self, name: str) -> float:
        """How much of a tensor one token uses."""
        if "embed_tokens" in name:
            return float(name.endswith("embed_tokens.weight") and self.settings["tie_word_embeddings"])
        if re.search(r"\.(experts\.|(in|out)put_linear)", name) and "shared" not in name:
            count = self.config.get("num_local_experts") or self.config["num_experts"]
            return float(self.config["num_experts_per_tok"] / count)
        return 1.0


_LLAMA_1B = {
    "model_type": "llama",
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rope_theta": 5e5,
}
_LLAMA_8B = {
    **_LLAMA_1B,
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "tie_word_embeddings": False,
}
SMALL_LLAMA = RandomModel(
    "a small Llama",
    {
        "model_type": "llama",
        "num_hidden_layers": 2,
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 8192,
        "max_position_embeddings": 4096,
    },
)
LLAMA_1B = RandomModel("decode, Llama 1B", _LLAMA_1B)
LLAMA_8B = RandomModel("decode, Llama 8B in bfloat16", _LLAMA_8B, is_written=False)
_QWEN3_30B = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
}
QWEN3_30B = RandomModel("Qwen3 30B-A3B", _QWEN3_30B)
# transformers' defaults are this size.
_QWEN3_5 = {"model_type": "qwen3_5_text", "num_attention_heads": 16, "vocab_size": 248320, "tie_word_embeddings": False}
QWEN3_5_9B = RandomModel("decode, Qwen3.5-9B in bfloat16", _QWEN3_5, is_written=False)
GRANITE_MOE = RandomModel(
    "decode, Granite-MoE 1B",
    {
        "model_type": "granitemoe",
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "intermediate_size": 512,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "vocab_size": 49155,
        "max_position_embeddings": 131072,
        "embedding_multiplier": 12.0,
        "attention_multiplier": 0.015625,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
    },
    spellings=("block_sparse_moe.router.layer.weight", "input_linear.weight"),
)
MODELS = [
    LLAMA_1B,
    RandomModel("decode, Llama 1B at 32,768 tokens of context", _LLAMA_1B, is_written=False, long_context=32768),
    RandomModel("decode, Llama 1B in Q4_K", _LLAMA_1B, quantize="q4_k"),
    LLAMA_8B,
    RandomModel("decode, Llama 8B in Q4_K", _LLAMA_8B, quantize="q4_k", is_written=False),
    *(
        RandomModel(f"decode, {name} in Q4_K_M", config, quantize="q4_k_m", is_written=False)
        for name, config in (("Llama 1B", _LLAMA_1B), ("Llama 8B", _LLAMA_8B), ("Qwen3 30B-A3B", _QWEN3_30B))
    ),
    RandomModel(
        "decode, Gemma 3 1B",
        {
            "model_type": "gemma3_text",
            "num_hidden_layers": 26,
            "hidden_size": 1152,
            "intermediate_size": 6912,
            "num_attention_heads": 4,
            "num_key_value_heads": 1,
            "head_dim": 256,
            "sliding_window": 512,
            "vocab_size": 262144,
            "max_position_embeddings": 32768,
        },
    ),
    GRANITE_MOE,
    RandomModel(
        "decode, gpt-oss-20b in MXFP4",
        # transformers' defaults are the 120b's, which differs only in these.
        {
            "model_type": "gpt_oss",
            "num_hidden_layers": 24,
            "num_local_experts": 32,
            "num_experts_per_tok": 4,
            "num_attention_heads": 64,
            "tie_word_embeddings": False,
        },
        quantize="mxfp4",
        is_written=False,
    ),
    RandomModel(
        "decode, GLM-4.7-Flash in Q4_K_M",
        # transformers' defaults are this size.
        {
            "model_type": "glm4_moe_lite",
            "num_hidden_layers": 47,
            "num_local_experts": 64,
            "num_experts_per_tok": 4,
            "num_attention_heads": 20,
            "tie_word_embeddings": False,
        },
        quantize="q4_k_m",
        is_written=False,
    ),
    QWEN3_5_9B,
    RandomModel(
        "decode, Qwen3.5-35B-A3B in Q4_K_M",
        {
            **_QWEN3_5,
            "model_type": "qwen3_5_moe_text",
            "num_hidden_layers": 40,
            "num_experts": 256,
            "num_experts_per_tok": 8,
        },
        quantize="q4_k_m",
        is_written=False,
    ),
    RandomModel(
        "decode, Gemma 4 12B in bfloat16",
        {
            "model_type": "gemma4_unified_text",
            "num_hidden_layers": 48,
            "hidden_size": 3840,
            "intermediate_size": 15360,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
            "final_logit_softcapping": 30.0,
        },
        is_written=False,
    ),
]
