"""Runs a case on a device and compares it with the reference. `tilewright check` and the tests both call this."""

from tilewright.check.compare import CheckError
from tilewright.check.runner import run_case

__all__ = ["CheckError", "run_case"]
