"""PEFT's adapter_config.json. Whatever is not a plain LoRA is refused."""

import math
import re
import reprlib
from pathlib import Path
from typing import Any

from tilewright.llm.loading.text_files import read_json
from tilewright.llm.models.config import Config

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MERGE_ADVICE = "save the model after PEFT's merge_and_unload(), and load that"

_READ = {
    "peft_type", "task_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "use_rslora", "rank_pattern",
    "alpha_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "init_lora_weights",
    "bias",
}  # fmt: skip
# Of training, or of a kind that another key turns on. PEFT itself turns fan_in_fan_out off for a linear layer.
_HARMLESS = {
    "auto_mapping", "peft_version", "inference_mode", "lora_dropout", "fan_in_fan_out", "megatron_core", "eva_config",
    "loftq_config", "corda_config", "qalora_group_size", "runtime_config", "ensure_weight_tying", "unsloth_fixed",
}  # fmt: skip
_KINDS = {
    "use_dora": "DoRA",
    "alora_invocation_tokens": "aLoRA",
    "use_qalora": "QA-LoRA",
    "lora_bias": "a bias on the update",
    "modules_to_save": "whole modules that were trained",
    "trainable_token_indices": "trained tokens",
    "target_parameters": "updates of experts or other bare parameters",
    "layer_replication": "repeated layers",
}
# The others subtract their first update from the base's weights.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class AdapterConfig(Config):
    def __init__(self, path: Path) -> None:
        super().__init__(path, {"r": 8, "lora_alpha": 8, **read_json(path)})
        self.choice("peft_type", ("LORA",), "kind of adapter")
        if self.is_set("task_type"):
            self.choice("task_type", ("CAUSAL_LM",), "task")
        for key, value in self.values.items():
            if key in _KINDS and value:
                self._refuse(key, _KINDS[key])
            # A later release's options are off unless they are set.
            if not (value is None or value is False or value == [] or key in _READ or key in _HARMLESS):
                raise self.unsupported(key, value)
        if self.values.get("bias") not in (None, "none"):
            self._refuse("bias", "trained biases")
        if self.values.get("init_lora_weights", True) not in _PLAIN_INITS:
            self._refuse("init_lora_weights", "a start that changes the base's weights")
        for key in "target_modules", "exclude_modules":
            value = self.values.get(key) or []
            if not isinstance(value, str | list) or not all(isinstance(each, str) for each in value):
                raise self._wrong(key, "a pattern or a list of names")

    def rank(self, module: str) -> int:
        return self._for(module, "r", "rank_pattern").count("r")

    def scale(self, module: str) -> float:
        alpha, rank = self._for(module, "lora_alpha", "alpha_pattern"), self.rank(module)
        return alpha.number("lora_alpha", may_be_zero=True) / (math.sqrt(rank) if self.flag("use_rslora") else rank)

    def targets(self, module: str) -> bool | None:
        """Whether PEFT adapts it. None where that is left to PEFT's table of defaults."""
        named, layers = self.values.get("target_modules"), self.integers("layers_to_transform")
        if self._names(self.values.get("exclude_modules") or [], module):
            return False
        if not named:
            return None
        if isinstance(named, str):
            return not module.endswith("lm_head") if named.lower() == "all-linear" else self._names(named, module)
        layer = re.search(r"\.(\d+)\.", module)
        is_in_layers = not layers or module in named or (layer is not None and int(layer[1]) in layers)
        return is_in_layers and self._names(named, module)

    def _for(self, module: str, key: str, patterns: str) -> Config:
        """With the value of `key` that the first matching pattern gives."""
        found = (x for each, x in self.section(patterns).values.items() if self._names(rf"(.*\.)?({each})", module))
        return self.with_values({key: next(found, self.values[key])})

    def _names(self, given: Any, module: str) -> bool:
        if not isinstance(given, str):
            return any(f".{module}".endswith(f".{each}") for each in given)
        try:
            return re.fullmatch(given, module) is not None
        except re.error as error:
            raise self.error(f"{reprlib.repr(given)} is not a regular expression: {error}") from None

    def _refuse(self, key: str, kind: str) -> None:
        value = reprlib.repr(self.values[key])
        raise self.error(f"{key} is {value}, and Tilewright has no adapters with {kind}; {MERGE_ADVICE}")
