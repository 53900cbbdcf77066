"""How many ways to split the keys, on any back end."""

from tilewright.spec import ceil_div, clamp


def count_splits(asked: int | None, programs: int, tiles: int, room: int) -> int:
    """`programs` is the count with no splitting, and `room` the count that fills the device.

    Splits beyond one for each key tile would be empty, so they are left out even if they were asked for.
    """
    if asked is not None:
        return clamp(asked, 1, max(tiles, 1))
    most = clamp(room // max(programs, 1), 1, max(tiles, 1))
    return max(ceil_div(tiles, max(ceil_div(tiles, most), 1)), 1)
