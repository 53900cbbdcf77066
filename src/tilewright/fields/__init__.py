"""Neural fields: `Field`, its configuration and its file, and the fitting of images and meshes."""

import sys

from tilewright.fields import config
from tilewright.fields.field import Field
from tilewright.ops.field_training import contract

# The modules that a field pickled by 0.1.0 names.
sys.modules.update({f"{__name__}.optimizer": config, "tilewright.ops.training.contract": contract})

__all__ = ["Field"]
