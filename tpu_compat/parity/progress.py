"""Says how far a comparison or a recording has come."""

from __future__ import annotations

import time

from tpu_compat import log
from tpu_compat.parity.reference.late import Turn
from tpu_compat.parity.reference.messages import Message, Sink

_ACTIVITY_OF = {"train": "training", "eval": "evaluation", "infer": "prediction"}
_SECONDS_BETWEEN_LINES = 10


class Progress:
    """A sink that hands each message on. `steps` is how many the first phase is to take, if known."""

    def __init__(self, sink: Sink, steps: int | None = None, compares: bool = True) -> None:
        self._sink, self._planned = sink, steps
        self._doing, self._done = (
            ("comparing", "compared") if compares else ("recording", "recorded")
        )
        self._activity, self._steps = "", 0
        self._said_at = self._first_at = 0.0

    def __call__(self, message: Message) -> list[Turn] | None:
        if message["kind"] == "phase":
            self._planned = None if self._activity else self._planned
            self._activity, self._steps = _ACTIVITY_OF[message["mode"]], 0
            self._say(f"{self._doing} {self._activity}")
        answer = self._sink(message)
        if message["kind"] == "step":
            self._note_step(time.monotonic())
        return answer

    def _note_step(self, now: float) -> None:
        """The first step also builds the graphs, so it says nothing about the others."""
        self._steps += 1
        self._first_at = now if self._steps == 1 else self._first_at
        if now < self._said_at + _SECONDS_BETWEEN_LINES:
            return
        of = f" of {self._planned}" if self._planned else ""
        line = f"{self._done} {self._steps}{of} steps of {self._activity}"
        if self._planned and 1 < self._steps < self._planned:
            left = (now - self._first_at) / (self._steps - 1) * (self._planned - self._steps)
            line += f"; the others will take {log.about(left)}"
        self._say(line)

    def _say(self, line: str) -> None:
        log.logger.info(line)
        self._said_at = time.monotonic()
