"""A GGUF's tensors under transformers' names, with the converter's changes undone."""

import re
from collections.abc import Mapping

from tilewright.errors import FileFormatError
from tilewright.llm.loading.file_tensor import FileTensor
from tilewright.llm.loading.gguf.architectures.common import Architecture, Named
from tilewright.llm.models.config import Config
from tilewright.spec import Shape

# Ollama keeps the vision and audio towers and their projectors in the same file.
VISION_TENSORS = ("v.", "a.", "mm.")

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "experts": "mlp.experts",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{role}_shexp": f"mlp.shared_expert.{role}_proj" for role in ("gate", "up", "down")},
    "ffn_latent_down": "mlp.fc1_latent_proj",
    "ffn_latent_up": "mlp.fc2_latent_proj",
}
_BLOCK = re.compile(r"(?:blk\.(\d{1,9})\.)?(.*)", re.DOTALL)
# The tensor's role, its expert in older files, and "weight" or "bias".
_NAME = re.compile(r"(\w+)(?:\.(\d+))?\.(weight|bias)")
_STACKS = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps", "ffn_gate_up_exps")
_AXES = {"weight": 3, "bias": 2}
_MAX_MATRICES = 1 << 17


class GGUFCheckpoint:
    def __init__(self, config: Config, architecture: Architecture, stored: Mapping[str, FileTensor]) -> None:
        self.path = config.path
        self._settings, self._architecture = dict(config.values), architecture
        self._in_layer, self._outer = {**_IN_LAYER, **architecture.names}, {**_OUTER, **architecture.outer_names}
        self.tensors: dict[str, FileTensor] = {}
        for each in stored.values():
            for name, part in self._renamed(each) if each.name not in architecture.rotary_tensors else ():
                if (other := self.tensors.setdefault(name, part)) is not part:
                    raise config.error(f"{other.name} and {part.name} hold the same weights")
                if len(self.tensors) > _MAX_MATRICES:
                    raise config.error(f"the count of tensors and experts is past the limit of {_MAX_MATRICES:,}")

    def find(self, name: str, shape: Shape) -> FileTensor:
        if name not in self.tensors:
            raise FileFormatError(self.path, f"the tensor {self._file_name(name)} is missing")
        stored = self.tensors[name]
        if stored.shape != shape:
            raise FileFormatError(stored.path, f"{stored.name} has shape {stored.shape}, but the keys imply {shape}")
        return stored

    def _renamed(self, stored: FileTensor) -> Named:
        """A tensor that no family has keeps its name, and is reported as unused."""
        layer, own = _BLOCK.findall(stored.name)[0]
        if layer and 0 <= int(layer) - self._settings["num_hidden_layers"] < self._settings["num_nextn_predict_layers"]:
            return
        is_split = layer and own.startswith("attn_qkv.") and "attn_qkv" not in self._in_layer
        for whole_name, whole in self._split_qkv(stored, layer) if is_split else [(own, stored)]:
            for name, part in self._architecture.undo(whole_name, whole, self._settings):
                if layer:
                    yield from ((f"model.layers.{layer}.{each}", x) for each, x in self._within_layer(name, part))
                else:
                    yield _translated(name, self._outer), part

    def _within_layer(self, name: str, stored: FileTensor) -> Named:
        found, experts = _NAME.fullmatch(name), self._in_layer["experts"]
        if found and found[1] in _STACKS and found[1] not in self._in_layer and len(stored.shape) == _AXES[found[3]]:
            return _unstacked(stored, experts, found[1].split("_")[1:-1], found[3])
        if name == "ffn_gate_inp_shexp.weight" and len(stored.shape) == 1:
            stored = stored._replace(shape=(1, *stored.shape))
        if found and found[2] and found[1] in ("ffn_gate", "ffn_up", "ffn_down"):
            return [(f"{experts}.{found[2]}.{found[1][4:]}_proj.{found[3]}", stored)]
        return [(_translated(name, self._in_layer), stored)]

    def _split_qkv(self, stored: FileTensor, layer: str) -> Named:
        sizes = {**self._settings, **self._settings.get("per_layer_config", {}).get(layer, {})}
        q, k = (sizes[f"num_{each}_heads"] * sizes["head_dim"] for each in ("attention", "key_value"))
        if stored.shape[0] != q + 2 * k:
            raise FileFormatError(stored.path, f"{stored.name} has shape {stored.shape}, and needs {q + 2 * k} rows")
        for letter, first, rows in (("q", 0, q), ("k", q, k), ("v", q + k, k)):
            yield f"attn_{letter}.{stored.name.rpartition('.')[2]}", stored.from_row(first, (rows, *stored.shape[1:]))

    def _file_name(self, name: str) -> str:
        if found := re.fullmatch(r"model\.layers\.(\d+)\.[\w.]*experts\.(\d+)\.(\w+)_proj\.(\w+)", name):
            return f"blk.{found[1]}.ffn_{found[3]}_exps.{found[4]} (expert {found[2]})"
        found = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name)
        prefix, table, own = (f"blk.{found[1]}.", self._in_layer, found[2]) if found else ("", self._outer, name)
        return prefix + _translated(own, {theirs: role for role, theirs in table.items()})


def _translated(name: str, table: Mapping[str, str]) -> str:
    stem, _, kind = name.rpartition(".")
    return table.get(name, f"{table[stem]}.{kind}" if stem in table else name)


def _unstacked(stored: FileTensor, prefix: str, roles: list[str], kind: str) -> Named:
    count, rows, *width = stored.shape
    if rows % len(roles):
        raise FileFormatError(stored.path, f"{stored.name} has shape {stored.shape}, which has no equal gate and up")
    rows //= len(roles)
    stored = stored._replace(shape=(count * len(roles) * rows, *width))
    for index in range(count * len(roles)):
        expert, role = divmod(index, len(roles))
        yield f"{prefix}.{expert}.{roles[role]}_proj.{kind}", stored.from_row(index * rows, (rows, *width))
