"""Which of transformers' linear modules a projection holds, and where. PEFT names an adapter's tensors after them."""

import re
from typing import NamedTuple

import numpy as np

from tilewright.llm.models.config import Config
from tilewright.llm.models.layers import Projection

_ROOT = re.compile(r"(?:model\.|language_model\.|backbone\.)*")
# Gemma 3 of 270M and 1B, which have no vision tower.
_TEXT_ONLY_GEMMA3_LAYERS = (18, 26)


class Module(NamedTuple):
    """A linear module of shape (out, in), whose rows `rows` are the projection's rows `places`.

    A projection may hold only some of a module's rows. Entry j of its input is entry `columns[j]` of the module's.
    That is the input as it is passed to the projection, so before any `Projection.order`.
    """

    name: str
    shape: tuple[int, int]
    rows: np.ndarray
    places: np.ndarray
    columns: np.ndarray


def modules_of(projection: Projection, config: Config) -> list[Module]:
    """As transformers names them in the unquantised model, whatever the file. `config` is the model's `_config`."""
    found: dict[str, Module] = {}
    first = 0
    for tensor, (count, width), *cut in projection.parts:
        name, own = tensor.removesuffix(".weight"), np.array(cut[0]) if cut else np.arange(count)
        path, count, rows, columns = _unconverted(without_root(name), config, count, width)
        name = path if path == "lm_head" else f"{_root(name, config)}.{path}"
        module = Module(name, (count, width), rows[own], first + np.arange(len(own)), columns)
        if earlier := found.get(path):
            module = module._replace(rows=np.r_[earlier.rows, module.rows], places=np.r_[earlier.places, module.places])
        found[path], first = module, first + len(own)
    return list(found.values())


def without_root(name: str) -> str:
    """Such as "layers.0.mlp.up_proj". The root depends on the class of the model, and on transformers' release."""
    return _ROOT.sub("", name, count=1)


def _root(name: str, config: Config) -> str:
    """That of the class which AutoModelForCausalLM gives, or failing that AutoModelForImageTextToText."""
    kind, vocab = config.values["model_type"], config.count("vocab_size")
    has_tower = "language_model" in name and not kind.startswith("qwen3_5")
    # A GGUF does not say whether its text model came from beside a tower. The published ones are known by their sizes.
    if config.is_set("is_gguf"):
        is_small = kind == "gemma3_text" and config.count("num_hidden_layers") in _TEXT_ONLY_GEMMA3_LAYERS
        has_tower = (kind.startswith("gemma") and vocab >= 262144 and not is_small) or (
            kind == "ministral3" and vocab == 131072
        )
    return "model.language_model" if has_tower or kind == "qwen3_vl_text" else "model"


def _unconverted(path: str, config: Config, count: int, width: int) -> tuple[str, int, np.ndarray, np.ndarray]:
    """Undoes what llama.cpp's converter did and the loader left. Gives the module's path, height, rows and columns."""
    rows, columns = np.arange(count), np.arange(width)
    kind, (block, _, leaf) = config.values["model_type"], path.rpartition(".")
    if kind == "nemotron_h":
        path = path.replace(".mlp.shared_expert.", ".mixer.shared_experts.").replace(".mlp.", ".mixer.")
    elif kind == "granitemoehybrid" and ".mlp" in block and _is_granite_4(config):
        shared = f"{block.partition('.mlp')[0]}.shared_mlp"
        if leaf == "down_proj":
            return f"{shared}.output_linear", count, rows, columns
        return f"{shared}.input_linear", 2 * count, rows + count * (leaf == "up_proj"), columns
    elif block.endswith("linear_attn"):
        heads, value_heads = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
        keys = heads * config.count("linear_key_head_dim")
        values = value_heads * config.count("linear_value_head_dim")
        if kind == "qwen3_next" and leaf in ("in_proj_qkv", "in_proj_z"):
            # Each head of the keys has its q, k, v and z together.
            by_head = np.arange(2 * keys + 2 * values).reshape(heads, -1)
            *qkv, z = (x.ravel() for x in np.split(by_head, np.cumsum([keys, keys, values]) // heads, axis=1))
            return f"{block}.in_proj_qkvz", by_head.size, z if leaf == "in_proj_z" else np.concatenate(qkv), columns
        if config.flag("tiled_value_heads"):
            start, own = 2 * keys * (leaf == "in_proj_qkv"), columns if leaf == "out_proj" else rows
            own[start:] = own[start:].reshape(heads, value_heads // heads, -1).swapaxes(0, 1).flatten()
    return path, count, rows, columns


def _is_granite_4(config: Config) -> bool:
    """Granite 3 has neither a shared MLP nor Mamba-2, and a GGUF of either is read as Granite 4."""
    return config.is_set("shared_intermediate_size") or config.is_set("mamba_n_heads")
