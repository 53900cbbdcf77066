"""Finds each family's ops, cases and workloads, so that adding a folder is enough to add them."""

import importlib
import pkgutil
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

import tilewright.ops
from tilewright.ops._common.case import Case, Workload


def _modules(name: str) -> list[ModuleType]:
    families = [found.name for found in pkgutil.iter_modules(tilewright.ops.__path__) if found.name != "_common"]
    return [importlib.import_module(f"tilewright.ops.{family}{name}") for family in families]


def find_op(op: str, *, reference: bool = False) -> Callable[..., Any]:
    return next(getattr(module, op) for module in _modules(".reference" if reference else "") if op in module.__all__)


def cases() -> list[Case]:
    return [case for module in _modules(".testing.cases") for case in module.CASES]


def workloads() -> list[Workload]:
    return [workload for module in _modules(".testing.cases") for workload in getattr(module, "WORKLOADS", ())]


def require_known(asked: Collection[str], known: Collection[str]) -> None:
    if unknown := [name for name in asked if name not in known]:
        raise ValueError(f"unknown op {unknown[0]!r}; choose from {', '.join(sorted(set(known)))}")
