"""Optimizers for row-sparse tables. A step costs in proportion to the rows that it touches."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("tw.optim needs torch: pip install 'tilewright[torch]'", name="torch")

from tilewright.optim.clipping import clip_grad_norm_
from tilewright.optim.methods import RowwiseAdagrad, RowwiseAdam, SparseAdamW

__all__ = ["RowwiseAdagrad", "RowwiseAdam", "SparseAdamW", "clip_grad_norm_"]
