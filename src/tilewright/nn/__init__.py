"""torch modules built on the ops. They follow torch's default device and dtype."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("tw.nn needs torch: pip install 'tilewright[torch]'", name="torch")

import tilewright.nn.ddp  # noqa: F401  (it installs a hook)
from tilewright.nn.checkpoint import load_checkpoint, save_checkpoint
from tilewright.nn.embedding import SparseEmbedding
from tilewright.nn.grid import HashGrid
from tilewright.nn.mlp import MLP
from tilewright.nn.moe import MoE
from tilewright.nn.ngram import NGramEmbedding
from tilewright.nn.norm import RMSNorm
from tilewright.nn.sharded import ShardedEmbedding

__all__ = [
    "MLP",
    "HashGrid",
    "MoE",
    "NGramEmbedding",
    "RMSNorm",
    "ShardedEmbedding",
    "SparseEmbedding",
    "load_checkpoint",
    "save_checkpoint",
]
