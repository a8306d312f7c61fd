"""Stops training in good order when the process is asked to end."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from typing import Any

from tpu_compat import log
from tpu_compat.modern.controller import Callback, LoopCall


class Signals(Callback):
    """Turns SIGTERM and Ctrl-C into: finish this call, save, exit non-zero. List it last."""

    def __init__(self, save: Callable[[int], None] | None) -> None:
        self._save = save
        self._received: int | None = None
        self._previous: dict[int, Any] = {}

    def start(self, step: int) -> None:
        if threading.current_thread() is not threading.main_thread() or self._previous:
            return
        for number in (signal.SIGINT, signal.SIGTERM):
            # A handler that the script installed is its own way of stopping.
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                self._previous[number] = signal.signal(number, self._note)

    def after(self, call: LoopCall) -> None:
        self.end(call.step)

    def end(self, step: int) -> None:
        if self._received is None:
            return
        if self._save:
            self._save(step)
        name = signal.Signals(self._received).name
        outcome = (
            "is saved" if self._save else "is not saved, since this task writes no checkpoints"
        )
        log.logger.warning(f"stopped by {name}; step {step} {outcome}.")
        raise KeyboardInterrupt if name == "SIGINT" else SystemExit(128 + self._received)

    def close(self) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())

    def _note(self, number: int, frame: object) -> None:
        self._received = number
        self.close()  # a second signal acts at once
