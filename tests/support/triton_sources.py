"""The package's Triton files."""

from importlib import import_module
from pathlib import Path

import tilewright
from tilewright.runtime.triton.launch import HAS_KNOWN_GLUON

PACKAGE = Path(tilewright.__file__).parent


def kernel_files():
    """Those that this release of Triton uses."""
    paths = sorted([*PACKAGE.glob("ops/*/triton/*.py"), *PACKAGE.glob("quant/triton/*.py")])
    return [path for path in paths if HAS_KNOWN_GLUON or not path.stem.startswith("hopper")]


def import_kernels():
    for path in kernel_files():
        import_module(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
