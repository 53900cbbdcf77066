"""Runs a transformers model on Tilewright's kernels. docs/transformers.md is the manual."""

import sys
from importlib.util import find_spec

if find_spec("torch") is None or find_spec("transformers") is None:
    raise ModuleNotFoundError("tw.hf needs torch and transformers: pip install 'tilewright[hf]'", name="transformers")

from tilewright.hf import patching
from tilewright.hf.patching import PatchReport, patch, register, unpatch

# The modules that a file from 0.1.0's `torch.save(model)` names.
sys.modules.update({f"{__name__}.{name}": patching for name in ("configs", "swap")})

__all__ = ["PatchReport", "patch", "register", "unpatch"]
