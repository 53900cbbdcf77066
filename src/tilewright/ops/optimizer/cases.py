"""A case is one call of a public op, and this family has none: tests/optim runs it through the optimizers."""

from tilewright.ops.case import Case

CASES: list[Case] = []
