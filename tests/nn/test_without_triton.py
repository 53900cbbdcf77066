"""Triton exists only for Linux. Elsewhere, torch tensors run the reference."""

import os
import subprocess
import sys

_PROGRAM = """
import sys

sys.modules["triton"] = None
import torch
import tilewright as tw
import tilewright.tcnn as tcnn

torch.manual_seed(0)
table = tw.nn.SparseEmbedding(9, 4)
network = tcnn.Network(4, 4, {"otype": "MLP", "n_hidden_layers": 0}).cpu()
layers = [tw.nn.RMSNorm(4), tw.nn.MLP((4, 4)), tw.nn.MoE(4, 4, 2, 1), tw.nn.HashGrid(4, levels=2, log2_size=3), network]
torch.nn.Sequential(table, *layers)(torch.tensor([1, 2])).sum().backward()
print(table.weight.grad.to_dense().any(1).nonzero().flatten().tolist())
"""


def test_every_module_passes_a_gradient_on_a_cpu():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    run = subprocess.run([sys.executable, "-c", _PROGRAM], env=environment, capture_output=True, text=True)
    assert run.stdout == "[1, 2]\n", run.stderr
