"""Real models' shapes, written as checkpoints of random weights."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from tilewright.ops.case import normal
from tilewright.spec import NUMPY_DTYPES, Shape


class RandomModel(NamedTuple):
    """A bfloat16 model with tied embeddings."""

    name: str
    config: Mapping[str, Any]

    def shapes(self) -> dict[str, Shape]:
        width, inner = self.config["hidden_size"], self.config["intermediate_size"]
        layer: dict[str, Shape] = {
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
            **{f"self_attn.{letter}_proj": (width, width) for letter in "qo"},
            **{f"self_attn.{letter}_proj": (self._kv_width(), width) for letter in "kv"},
        }
        if experts := self.config.get("num_local_experts"):
            layer["block_sparse_moe.router.layer"] = experts, width
            layer["block_sparse_moe.input_linear"] = experts, 2 * inner, width
            layer["block_sparse_moe.output_linear"] = experts, width, inner
        else:
            layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
        indices = range(self.config["num_hidden_layers"])
        return {
            "model.embed_tokens.weight": (self.config["vocab_size"], width),
            "model.norm.weight": (width,),
            **{f"model.layers.{index}.{name}.weight": shape for index in indices for name, shape in layer.items()},
        }

    def bytes_per_token(self) -> int:
        """The weights that one decode step reads: all, less the experts that it does not choose."""
        chosen = self.config.get("num_experts_per_tok", 0)
        read = ((chosen, *shape[1:]) if len(shape) == 3 else shape for shape in self.shapes().values())
        return 2 * sum(map(math.prod, read))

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
        (folder / "config.json").write_text(json.dumps({**self.config, "tie_word_embeddings": True}))

    def _kv_width(self) -> int:
        return int(
            self.config["hidden_size"] // self.config["num_attention_heads"] * self.config["num_key_value_heads"]
        )


MODELS = [
    RandomModel(
        "decode, Llama 1B",
        {
            "model_type": "llama",
            "num_hidden_layers": 16,
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "vocab_size": 128256,
            "max_position_embeddings": 131072,
            "rope_theta": 5e5,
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
