"""What `patch` did."""

import re
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class PatchReport:
    """By a module's name, or by "attention", "experts", "loss" or "model": what now runs it, or why nothing does."""

    swapped: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = []
        for verb, entries in ("swapped", self.swapped), ("skipped", self.skipped):
            alike = Counter((re.sub(r"\.\d+\b", ".*", name), text) for name, text in entries.items())
            lines += [f"{verb} {name}{f' ({count})' * (count > 1)}: {text}" for (name, text), count in alike.items()]
        return "\n".join(lines)
