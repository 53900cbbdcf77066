"""torch modules built on the ops. They follow torch's default device and dtype."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("tw.nn needs torch: pip install 'tilewright[torch]'", name="torch")

from tilewright.nn.embedding import SparseEmbedding
from tilewright.nn.moe import MoE
from tilewright.nn.norm import RMSNorm

__all__ = ["MoE", "RMSNorm", "SparseEmbedding"]
