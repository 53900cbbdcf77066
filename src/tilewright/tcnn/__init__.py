"""tinycudann's torch interface, on Tilewright's kernels: `import tilewright.tcnn as tcnn`."""

import gc
from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("tw.tcnn needs torch: pip install 'tilewright[torch]'", name="torch")

import torch

from tilewright.tcnn.modules import Encoding, Module, Network, NetworkWithInputEncoding

__all__ = ["Encoding", "Module", "Network", "NetworkWithInputEncoding", "free_temporary_memory", "supports_jit_fusion"]


def free_temporary_memory() -> None:
    """All temporary memory is torch's, so this empties torch's cache."""
    gc.collect()
    torch.cuda.empty_cache()


def supports_jit_fusion(device: object = None) -> bool:
    """There is one set of kernels, so a module's `jit_fusion` changes nothing."""
    return False
