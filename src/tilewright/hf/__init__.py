"""Runs a transformers model on Tilewright's kernels. docs/transformers.md is the manual."""

from importlib.util import find_spec

if find_spec("torch") is None or find_spec("transformers") is None:
    raise ModuleNotFoundError("tw.hf needs torch and transformers: pip install 'tilewright[hf]'", name="transformers")

from tilewright.hf.patching import PatchReport, patch, register, unpatch

__all__ = ["PatchReport", "patch", "register", "unpatch"]
