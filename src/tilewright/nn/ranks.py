"""Lets the ranks of a job agree, and fail together instead of waiting for one that has raised."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist


def owners_of(group: dist.ProcessGroup | None) -> list[int]:
    """The ranks that hold a table. With no group, this one alone."""
    return [dist.get_rank()] if group is None else sorted(dist.get_process_group_ranks(group))


class Ranks:
    """Those of `group`. None is the default group, or this process alone if there is none."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.is_alone = not (dist.is_available() and dist.is_initialized())
        self.is_first = self.is_alone or dist.get_rank(group) == 0

    def members(self) -> list[int]:
        return owners_of(self.group or dist.group.WORLD)

    def gathered(self, value: Any) -> list[Any]:
        if self.is_alone:
            return [value]
        values = [None] * dist.get_world_size(self.group)
        dist.all_gather_object(values, value, group=self.group)
        return values

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Any other kind might not survive being sent.
            is_plain = type(error).__module__ in ("builtins", "tilewright.errors")
            self.gathered(error if is_plain else RuntimeError(f"{type(error).__name__}: {error}"))
            raise
        for rank, reported in enumerate(self.gathered(None)):
            if reported is not None:
                reported.add_note(f"This happened on rank {rank}.")
                raise reported
