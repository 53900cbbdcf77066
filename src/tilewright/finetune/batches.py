"""Which examples a step takes, how ranks share them, and how they are packed. All follow from the seed and the step."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tilewright.spec import ceil_div


class Sequence(NamedTuple):
    """Token ids, and whether each is scored. The first never is, and the last is only a label."""

    tokens: np.ndarray
    is_scored: np.ndarray


# A conversation has several if its template rewrites earlier turns.
Example = list[Sequence]


class Pack(NamedTuple):
    """Sequences end to end. The output at each index in `scored` predicts its entry of `labels`."""

    tokens: np.ndarray
    positions: np.ndarray
    offsets: np.ndarray
    scored: np.ndarray
    labels: np.ndarray


def count_scored(examples: Iterable[Example]) -> int:
    return sum(int(sequence.is_scored.sum()) for example in examples for sequence in example)


def count_tokens(examples: Iterable[Example]) -> int:
    return sum(len(sequence.tokens) for example in examples for sequence in example)


def hold_out(examples: list[Example], share: float, seed: int) -> tuple[list[Example], list[Example]]:
    """Those to train on, and the rest."""
    held = set(_shuffled(len(examples), seed, 0)[: int(share * len(examples) + 1e-9)].tolist())
    return [x for at, x in enumerate(examples) if at not in held], [examples[at] for at in sorted(held)]


def batch_of(examples: list[Example], size: int, seed: int, step: int) -> list[Example]:
    """Each pass over the examples is shuffled anew, and cut into nearly equal batches of at most `size`."""
    count, batches = len(examples), ceil_div(len(examples), size)
    epoch, at = divmod(step, batches)
    chosen = _shuffled(count, seed, 1 + epoch)[at * count // batches : (at + 1) * count // batches]
    return [examples[index] for index in chosen]


@functools.lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, stream: int) -> np.ndarray:
    # NumPy promises that only this generator's numbers never change, and a run may resume under another release.
    return np.random.RandomState([seed, stream]).permutation(count)


def packs_of(examples: Iterable[Example], length: int, rank: int = 0, ranks: int = 1, multiple: int = 1) -> list[Pack]:
    """A rank's share. Longest first, a sequence goes to the rank with the least, and to the first pack with room.

    A sequence that is not scored pads each pack to a `multiple` of tokens.
    """
    loads, bins, rooms = [0] * ranks, list[list[Sequence]](), list[int]()
    for sequence in sorted((each for example in examples for each in example), key=lambda each: -len(each.tokens)):
        owner, size = loads.index(min(loads)), len(sequence.tokens) - 1
        loads[owner] += size
        if owner == rank:
            at = next((at for at, room in enumerate(rooms) if room >= size), len(rooms))
            if at == len(rooms):
                bins.append([])
                rooms.append(length)
            bins[at].append(sequence)
            rooms[at] -= size
    return [_packed(sequences, multiple) for sequences in bins]


def _packed(sequences: list[Sequence], multiple: int) -> Pack:
    if lacking := -sum(len(each.tokens) - 1 for each in sequences) % multiple:
        sequences = [*sequences, Sequence(np.zeros(lacking + 1, np.int32), np.zeros(lacking + 1, bool))]
    lengths = [len(each.tokens) - 1 for each in sequences]
    scored = np.flatnonzero(np.concatenate([each.is_scored[1:] for each in sequences]))
    arrays = (
        np.concatenate([each.tokens[:-1] for each in sequences]),
        np.concatenate(list(map(np.arange, lengths))),
        np.cumsum([0, *lengths]),
        scored,
        np.concatenate([each.tokens[1:] for each in sequences])[scored],
    )
    return Pack(*(array.astype(np.int32) for array in arrays))
