"""For tests that want a small case of each op."""

import math

from tilewright.ops._common.case import map_data


def sizes_of(case):
    sizes = []
    map_data(lambda data: sizes.append(math.prod(data.shape)), case.arguments)
    return sizes
