from pathlib import Path

import torch
from torch.testing import assert_close


def test_whole_modules_and_optimizers_that_0_1_0_pickled_open_and_resume(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    saved = torch.load(Path(__file__).parent / "samples" / "modules_0.1.0.pt", weights_only=False)
    for table, optimizer in zip(saved["tables"], saved["optimizers"], strict=True):
        table(saved["ids"]).square().sum().backward()
        optimizer.step()
    assert_close([table.weight for table in saved["tables"]], saved["next_weights"])
    assert_close([layer(saved["x"]) for layer in saved["layers"]], saved["outputs"], rtol=1e-4, atol=1e-8)
