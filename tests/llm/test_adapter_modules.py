"""A projection's modules, against the linear layers of transformers' own model."""

import numpy as np
import pytest
import torch
import transformers
from families import MODELS

import tilewright as tw
from tilewright.llm.loading.adapter import modules_of
from tilewright.llm.models.layers import Projection
from tilewright.llm.models.rewrite import parts_of
from tilewright.runtime.arrays import to_numpy


@pytest.mark.parametrize("name", MODELS)
def test_modules_have_transformers_names_rows_and_columns(name, tmp_path):
    tiny = MODELS[name]
    folder = tiny.save(tmp_path / "saved")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    linears = {
        key: module.weight.detach().numpy()
        for key, module in theirs.named_modules()
        if type(module) is torch.nn.Linear and not any(word in key for word in ("lm_head", "kv_b", "vision", "audio"))
    }
    for source in [folder, *([tiny.convert(folder, tmp_path / "m.gguf")] if tiny.gguf else [])]:
        model, covered = tw.load(source, device="cpu"), {}
        if source != folder:
            # Only the published sizes tell that a GGUF came from beside a tower.
            linears = {key.replace("language_model.", ""): x for key, x in linears.items()}
        for projection in parts_of(model._decoder, Projection):
            for module in modules_of(projection, model._config):
                weight = linears[module.name]
                assert weight.shape == module.shape
                ours = to_numpy(projection.weight)[module.places]
                np.testing.assert_array_equal(ours, weight[module.rows][:, module.columns], module.name)
                covered.setdefault(module.name, []).extend(module.rows)
        assert {key: sorted(rows) for key, rows in covered.items()} == {k: [*range(len(x))] for k, x in linears.items()}
