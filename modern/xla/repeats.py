"""Finds the blocks that a sequence repeats, such as the ops of a model's layers."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

# In ops. A shorter block would lose more by what its ends keep from fusing than it saves.
_SHORTEST = 24


class Span(NamedTuple):
    """The items of a sequence from `start` to before `stop`."""

    start: int
    stop: int
    is_repeated: bool


def spans(items: Sequence[Hashable], work: Sequence[int], least_work: int) -> list[Span]:
    """Cut `items` so that equal neighbouring blocks, each with enough `work`, are spans of their own."""
    found, todo = [], [(0, len(items))]
    while todo:
        first, last = todo.pop()
        start, length, count = _best_run(items[first:last], work[first:last], least_work)
        if count:
            start, stop = first + start, first + start + length * count
            found += [Span(at, at + length, True) for at in range(start, stop, length)]
            todo += [(first, start), (stop, last)]
        elif first < last:
            found.append(Span(first, last, False))
    return sorted(found)


def _best_run(
    items: Sequence[Hashable], work: Sequence[int], least_work: int
) -> tuple[int, int, int]:
    """The run of equal blocks that saves the most items: its start, a block's length, their count."""
    first: dict[Hashable, int] = {}
    last: dict[Hashable, int] = {}
    # An item that occurs once in a block comes again after the block's length.
    lengths = set()
    for at, item in enumerate(items):
        first.setdefault(item, at)
        lengths.add(at - last.get(item, at))
        last[item] = at
    numbers = np.array([first[item] for item in items])
    best, saved = (0, 0, 0), 0
    for length in sorted(each for each in lengths if each >= _SHORTEST):
        differs = np.flatnonzero(np.r_[True, numbers[length:] != numbers[:-length], True])
        widths = np.diff(differs) - 1
        start, repeats = int(differs[widths.argmax()]), int(widths.max()) // length
        if repeats * length > saved and sum(work[start : start + length]) >= least_work:
            best, saved = (start, length, repeats + 1), repeats * length
    return best
