from tilewright.ops._common.case import Case

CASES: list[Case] = []
