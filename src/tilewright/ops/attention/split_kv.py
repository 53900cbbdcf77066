"""How many ways to split the keys (split-KV, as in flash-decoding), on any back end."""

from tilewright.spec import ceil_div, clamp


def count_splits(requested: int | None, programs: int, tiles: int, full_wave: int) -> int:
    """`programs` is the count with no splitting, and `full_wave` the count that fills the device.

    Splits beyond one for each key tile would be empty, so they are left out even if they were requested.
    """
    if requested is not None:
        return clamp(requested, 1, max(tiles, 1))
    most = clamp(full_wave // max(programs, 1), 1, max(tiles, 1))
    return max(ceil_div(tiles, max(ceil_div(tiles, most), 1)), 1)
