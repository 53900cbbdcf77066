"""One folder per op family. docs/architecture.md names the files that each one has."""

import sys

from tilewright.quant import formats, weight

# The modules that a `Quantized` pickled by 0.1.0 names.
_PICKLED = {"quantized": weight, "quantized.formats": formats, "quantized.weight": weight}
sys.modules.update({f"{__name__}.{name}": module for name, module in _PICKLED.items()})
