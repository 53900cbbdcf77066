"""A tiny random model of a family, as a folder that transformers saves and as a GGUF."""

from collections.abc import Callable
from typing import NamedTuple

import transformers
from checkpoints import SIZES, save_random
from gguf_files import saved_tensors, write_gguf


class Tiny(NamedTuple):
    model_type: str
    # Beside checkpoints.SIZES.
    settings: dict
    # From the text model's settings and arrays, the architecture, keys and tensors that llama.cpp's converter gives.
    gguf: Callable | None = None
    # A multimodal model's other settings, beside its text_config.
    outer: dict | None = None
    # Whether it also runs on the kernels where there is no GPU.
    in_software: bool = False

    def save(self, folder, *options, **changes):
        text = SIZES | self.settings | changes
        return save_random(
            folder, self.model_type, {"text_config": text, **self.outer} if self.outer else text, *options
        )

    def convert(self, folder, path, **options):
        config = transformers.AutoConfig.from_pretrained(folder).to_dict()
        config |= config.get("text_config", {})
        return write_gguf(folder, path, config["vocab_size"], *self.gguf(config, saved_tensors(folder)), **options)
