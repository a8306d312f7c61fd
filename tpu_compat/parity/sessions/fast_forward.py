"""Takes a script through a long loop of fed runs without making them, to reach the runs after it.

This module also runs on Python 3.7 with TF 1.15, for the recorder.
"""

from __future__ import annotations

import time
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tpu_compat.parity.sessions.runs import Run

SECONDS = 20


class FastForward:
    """Answers a run with the results of its last real call on feeds of the same shapes."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self.results: dict[int, list[Any]] = {}  # by number
        self._deadline: float | None = None
        self.has_skipped = False

    def goes_on(self, run: Run) -> bool:
        """Where the graph holds the input, a port writes the loop, and needs its true course."""
        self._deadline = self._deadline or time.monotonic() + SECONDS
        return time.monotonic() < self._deadline and (_can_skip(run) or not run.trains)

    def number_of(self, run: Run, key: str, fed: Sequence[np.ndarray]) -> int | None:
        """Equal for calls that may stand for each other. None for one that must be made."""
        if self._deadline is None or not _can_skip(run):
            return None
        return self._numbers.setdefault((key, *map(np.shape, fed)), len(self._numbers))


def _can_skip(run: Run) -> bool:
    return bool(run.request.feeds) and run.is_repeatable and not (run.pulls or run.set_up)
