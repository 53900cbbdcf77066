"""A GGUF's tensors under transformers' names, with the converter's changes undone."""

import re
from collections.abc import Iterator, Mapping

from tilewright.errors import FileFormatError
from tilewright.llm.loading.file_tensor import FileTensor
from tilewright.llm.loading.gguf.hparams import Architecture
from tilewright.llm.models.config import Config
from tilewright.spec import Shape

# Ollama keeps the vision tower and its projector in the same file.
VISION_TENSORS = ("v.", "mm.")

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
}
_GEMMA_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_FUSED = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
# The layer, the tensor's role, its expert in older files, and "weight" or "bias".
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)(?:\.(\d+))?\.(weight|bias)")
_MAX_MATRICES = 1 << 16

_Named = Iterator[tuple[str, FileTensor]]


class GGUFCheckpoint:
    def __init__(self, config: Config, architecture: Architecture, stored: Mapping[str, FileTensor]) -> None:
        self.path = config.path
        self._settings, self._architecture = config.values, architecture
        self._in_layer = _IN_LAYER | (_GEMMA_NORMS if architecture.has_gemma_norms else {})
        self._in_layer |= _FUSED if architecture.is_fused else {}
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

    def _renamed(self, stored: FileTensor) -> _Named:
        """A tensor that no family has keeps its name, and is reported as unused."""
        found = _NAME.fullmatch(stored.name)
        layer, role, expert, kind = found.groups() if found else (None, "", None, "")
        if self._architecture.has_gemma_norms and role.endswith("norm"):
            stored = stored._replace(added=1.0)
        prefix = f"model.layers.{layer}"
        if layer is None:
            yield f"{_OUTER[role]}.{kind}" if role in _OUTER else stored.name, stored
        elif expert and role in ("ffn_gate", "ffn_up", "ffn_down"):
            yield f"{prefix}.mlp.experts.{expert}.{role[4:]}_proj.{kind}", stored
        elif role in ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps", "ffn_gate_up_exps") and len(stored.shape) == 3:
            yield from _unstacked(stored, f"{prefix}.mlp.experts", role.split("_")[1:-1])
        else:
            is_split = role == "attn_qkv" and not self._architecture.is_fused
            for own, part in self._split_qkv(stored) if is_split else [(role, stored)]:
                if self._architecture.interleaves_heads and own in ("attn_q", "attn_k"):
                    part = part._replace(interleaved=self._settings["head_dim"])
                yield f"{prefix}.{self._in_layer.get(own, own)}.{kind}", part

    def _split_qkv(self, stored: FileTensor) -> _Named:
        q, k = (self._settings[f"num_{each}_heads"] * self._settings["head_dim"] for each in ("attention", "key_value"))
        if stored.shape[0] != q + 2 * k:
            raise FileFormatError(stored.path, f"{stored.name} has shape {stored.shape}, and needs {q + 2 * k} rows")
        for letter, first, rows in (("q", 0, q), ("k", q, k), ("v", q + k, k)):
            yield f"attn_{letter}", stored.from_row(first, (rows, *stored.shape[1:]))

    def _file_name(self, name: str) -> str:
        stem, _, kind = name.rpartition(".")
        if found := re.fullmatch(r"model\.layers\.(\d+)\.mlp\.experts\.(\d+)\.(\w+)_proj", stem):
            return f"blk.{found[1]}.ffn_{found[3]}_exps.{kind} (expert {found[2]})"
        found = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", stem)
        prefix, table, own = (f"blk.{found[1]}.", self._in_layer, found[2]) if found else ("", _OUTER, stem)
        return next((f"{prefix}{role}.{kind}" for role, theirs in table.items() if theirs == own), name)


def _unstacked(stored: FileTensor, prefix: str, roles: list[str]) -> _Named:
    count, rows, width = stored.shape
    if rows % len(roles):
        raise FileFormatError(stored.path, f"{stored.name} has shape {stored.shape}, which has no equal gate and up")
    rows //= len(roles)
    for index in range(count * len(roles)):
        expert, role = divmod(index, len(roles))
        yield f"{prefix}.{expert}.{roles[role]}_proj.weight", stored.from_row(index * rows, (rows, width))
