"""Optimizers for row-sparse tables. A step costs in proportion to the rows that it touches."""

import sys
from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("tw.optim needs torch: pip install 'tilewright[torch]'", name="torch")

from tilewright.optim import optimizers
from tilewright.optim.clipping import clip_grad_norm_
from tilewright.optim.optimizers import RowwiseAdagrad, RowwiseAdam, SparseAdamW

# The modules that a file from 0.1.0's `torch.save(optimizer)` names.
sys.modules.update({f"{__name__}.{name}": optimizers for name in ("base", "methods")})

__all__ = ["RowwiseAdagrad", "RowwiseAdam", "SparseAdamW", "clip_grad_norm_"]
