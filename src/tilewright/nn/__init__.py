"""torch modules built on the ops. They follow torch's default device and dtype."""

import sys
from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("tw.nn needs torch: pip install 'tilewright[torch]'", name="torch")

from tilewright.nn.grid import HashGrid
from tilewright.nn.mlp import MLP
from tilewright.nn.moe import MoE
from tilewright.nn.norm import RMSNorm
from tilewright.nn.ring import ring_attention
from tilewright.nn.tables import ddp, embedding, ngram, sharding  # noqa: F401  (ddp installs a hook)
from tilewright.nn.tables.bag import SparseEmbeddingBag
from tilewright.nn.tables.checkpoint import load_checkpoint, save_checkpoint
from tilewright.nn.tables.embedding import ShardedEmbedding, SparseEmbedding
from tilewright.nn.tables.ngram import NGramEmbedding

# The modules that a file from 0.1.0's `torch.save(model)` names.
_PICKLED = {"embedding": embedding, "sharded": embedding, "ngram": ngram, "ngram_hash": ngram, "shards": sharding}
sys.modules.update({f"{__name__}.{name}": module for name, module in _PICKLED.items()})

__all__ = [
    "MLP",
    "HashGrid",
    "MoE",
    "NGramEmbedding",
    "RMSNorm",
    "ShardedEmbedding",
    "SparseEmbedding",
    "SparseEmbeddingBag",
    "load_checkpoint",
    "ring_attention",
    "save_checkpoint",
]
