"""Neural fields: `Field`, its configuration and its file, and the fitting of images and meshes."""

from tilewright.fields.field import Field

__all__ = ["Field"]
