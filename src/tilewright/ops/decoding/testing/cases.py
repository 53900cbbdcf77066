"""The decoding ops' cases."""

from tilewright.ops._common.case import Case, given

CASES = [
    Case("input_tokens", "mixed", {"given": given([5, -1, -3, -2]), "previous": given([7, 8])}, backends=("reference",))
]
