"""Samples a learning-rate schedule over a whole run, finely where it bends or jumps.

This module also runs on Python 3.7, for the recorder.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

_GRID = 128
_BUDGET = 2000
_STRAIGHT = 1e-5
_RELATIVE, _OF_PEAK = 1e-4, 1e-6

if TYPE_CHECKING:
    from tpu_compat.parity.reference.messages import Curve


class Parting(NamedTuple):
    """The first global step at which two schedules differ, and their rates there."""

    step: int
    reference: float
    candidate: float


def sample(rate: Callable[[int], float], first: int, last: int) -> Curve:
    span = max(last - first, 1)
    offsets = np.concatenate([np.linspace(0, span, _GRID), np.geomspace(1, span, _GRID)])
    steps = sorted({first + int(round(offset)) for offset in offsets})
    known = {step: rate(step) for step in steps}
    floor = _OF_PEAK * max(map(abs, known.values()))
    # Earliest first: the first difference is the one to place exactly.
    todo = collections.deque(zip(steps, steps[1:]))
    while todo and len(known) < _BUDGET:
        low, high = todo.popleft()
        if high - low > 1:
            middle = (low + high) // 2
            known[middle] = rate(middle)
            straight = np.interp(middle, [low, high], [known[low], known[high]])
            if abs(known[middle] - straight) > _STRAIGHT * abs(straight) + floor:
                todo.extendleft([(middle, high), (low, middle)])
    return [[step, known[step]] for step in sorted(known)]


def first_parting(reference: Curve, rate: Callable[[int], float]) -> Parting | None:
    steps, rates = np.array(reference).T
    floor = _OF_PEAK * np.abs(rates).max()

    def parted(step: int) -> bool:
        expected = np.interp(step, steps, rates)
        return not abs(rate(step) - expected) <= _RELATIVE * abs(expected) + floor

    low = int(steps[0]) - 1
    for high in map(int, steps):
        if parted(high):
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (low, middle) if parted(middle) else (middle, high)
            return Parting(high, float(np.interp(high, steps, rates)), rate(high))
        low = high
    return None
