"""Real models' shapes, and checkpoints of random weights in those shapes."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from tilewright.ops._common.case import normal
from tilewright.quant.encoding import fitting_format
from tilewright.quant.formats import Format
from tilewright.spec import NUMPY_DTYPES, Shape


class RandomModel(NamedTuple):
    """A bfloat16 model, with tied embeddings unless its `config` says otherwise."""

    name: str
    config: Mapping[str, Any]
    quantize: str | None = None
    is_written: bool = True  # or else made on the device, since a file would take minutes
    long_context: int | None = None  # the prompt's tokens, where decode is timed after a long one

    @property
    def settings(self) -> dict[str, Any]:
        return {"tie_word_embeddings": True, **self.config}

    def shapes(self) -> dict[str, Shape]:
        width, inner = self.config["hidden_size"], self.config["intermediate_size"]
        head_dim, table = self._head_dim(), (self.config["vocab_size"], width)
        q_width = self.config["num_attention_heads"] * head_dim
        layer: dict[str, Shape] = {
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
            "self_attn.q_proj": (q_width, width),
            "self_attn.o_proj": (width, q_width),
            **{f"self_attn.{letter}_proj": (self._kv_width(), width) for letter in "kv"},
        }
        if self.config["model_type"] == "gemma3_text":
            layer |= {f"{side}_feedforward_layernorm": (width,) for side in ("pre", "post")}
            layer |= {f"self_attn.{letter}_norm": (head_dim,) for letter in "qk"}
        if experts := self.config.get("num_local_experts"):
            layer["block_sparse_moe.router.layer"] = experts, width
            layer["block_sparse_moe.input_linear"] = experts, 2 * inner, width
            layer["block_sparse_moe.output_linear"] = experts, width, inner
        else:
            layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
        indices = range(self.config["num_hidden_layers"])
        return {
            "model.embed_tokens.weight": table,
            **({} if self.settings["tie_word_embeddings"] else {"lm_head.weight": table}),
            "model.norm.weight": (width,),
            **{f"model.layers.{index}.{name}.weight": shape for index in indices for name, shape in layer.items()},
        }

    def weight_bytes(self) -> int:
        return sum(map(self.file_bytes, self.shapes().values()))

    def bytes_per_token(self) -> int:
        """The weights that one decode step reads: all, less an untied embedding and the experts not chosen."""
        chosen, shapes = self.config.get("num_experts_per_tok", 0), self.shapes()
        if "lm_head.weight" in shapes:
            del shapes["model.embed_tokens.weight"]
        return sum(self.file_bytes((chosen, *shape[1:]) if len(shape) == 3 else shape) for shape in shapes.values())

    def prefill_flops(self, tokens: int) -> int:
        """Of a dense model. The last layer needs one projection of every token, and the rest for the last."""
        layers, width = self.config["num_hidden_layers"], self.config["hidden_size"]
        weights = sum(math.prod(shape) for name, shape in self.shapes().items() if ".0." in name and len(shape) == 2)
        q_width = self.config["num_attention_heads"] * self._head_dim()
        whole_layer = tokens * weights + q_width * tokens * (tokens + 1)
        last_layer = weights + (tokens - 1) * (q_width + 2 * self._kv_width()) * width + 2 * q_width * tokens
        return int(2 * ((layers - 1) * whole_layer + last_layer + self.config["vocab_size"] * width))

    def format(self, shape: Shape) -> Format | None:
        return fitting_format(self.quantize, shape[-1]) if self.quantize and len(shape) > 1 else None

    def file_bytes(self, shape: Shape) -> int:
        """Of one tensor, as a GGUF would hold it if it is quantised."""
        format = self.format(shape)
        return math.prod(shape) // format.block * format.file_bytes if format else 2 * math.prod(shape)

    def cache_bytes(self, tokens: int) -> int:
        return 4 * tokens * self.config["num_hidden_layers"] * self._kv_width()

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

    def _kv_width(self) -> int:
        return int(self.config["num_key_value_heads"] * self._head_dim())

    def _head_dim(self) -> int:
        return int(self.config.get("head_dim", self.config["hidden_size"] // self.config["num_attention_heads"]))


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
MODELS = [
    LLAMA_1B,
    RandomModel("decode, Llama 1B at 32,768 tokens of context", _LLAMA_1B, is_written=False, long_context=32768),
    RandomModel("decode, Llama 1B in Q4_K", _LLAMA_1B, quantize="q4_k"),
    LLAMA_8B,
    RandomModel("decode, Llama 8B in Q4_K", _LLAMA_8B, quantize="q4_k", is_written=False),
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
    RandomModel(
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
    ),
]
