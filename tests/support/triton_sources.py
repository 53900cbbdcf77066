"""The package's Triton files."""

from importlib import import_module
from pathlib import Path

import tilewright.ops
from tilewright.ops.attention.triton.config import HAS_KNOWN_GLUON


def kernel_files():
    """Those that this release of Triton uses."""
    paths = sorted(Path(tilewright.ops.__file__).parent.glob("*/triton/*.py"))
    return [path for path in paths if HAS_KNOWN_GLUON or not path.stem.startswith("hopper")]


def import_kernels():
    for path in kernel_files():
        import_module(f"tilewright.ops.{path.parents[1].name}.triton.{path.stem}")
