"""Has processes run in turns of half a second, so that a slow spell of the machine falls on all.

A process writes an empty line to give up its turn, and reads one to get the next. Its last line is JSON.
"""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping

TURNS, SECONDS = 5, 0.4


def in_turn(processes: Mapping[str, subprocess.Popen[str]]) -> dict[str, dict[str, float]]:
    """Each one's figures, unless it fails."""
    results, waiting = {}, dict(processes)
    lines = {name: each.stdout.readline() for name, each in waiting.items() if each.stdout}
    while waiting:
        for name, each in [*waiting.items()]:
            assert each.stdin and each.stdout
            if lines[name] == "\n":
                print(file=each.stdin, flush=True)
                lines[name] = each.stdout.readline()
            if lines[name] != "\n":
                waiting.pop(name).wait()
                results.update({name: json.loads(lines[name])} if lines[name] else {})
    return results


def wait() -> float:
    """Returns the time at which the next turn begins."""
    print(file=sys.__stdout__, flush=True)
    sys.stdin.readline()
    return time.perf_counter()


class Stopwatch:
    """Of one activity. Its first turn lasts until it is past `warm_steps` and has run a little."""

    def __init__(self, warm_steps: int = 0) -> None:
        self._warm_steps, self._began = warm_steps, wait()
        self._first = self._warm = 0.0
        self._calls = self._step = 0
        self._rates: list[float] = []

    def is_done_at(self, step: int) -> bool:
        seconds = time.perf_counter() - self._began
        self._first = self._first or seconds
        if not self._warm:
            self._calls += step > self._warm_steps
            if self._calls < 3:
                return False
            self._warm, self._warm_steps = seconds, step
        elif seconds < SECONDS:
            return False
        else:
            self._rates.append((step - self._step) / seconds)
        self._began, self._step = wait(), step
        return len(self._rates) == TURNS

    def figures(self) -> dict[str, float]:
        """`start_up` is all the time that the steady rate does not account for."""
        rate = statistics.median(self._rates)
        lost = self._warm - self._warm_steps / rate
        return {"rate": rate, "first_step": self._first, "start_up": lost}
