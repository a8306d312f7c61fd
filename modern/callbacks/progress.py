"""Shows how training is going: a bar on a terminal, plain lines elsewhere, both on stderr."""

from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING

from tpu_compat import log
from tpu_compat.modern.callbacks.stopping import StopAtStep
from tpu_compat.modern.controller import Callback, LoopCall

if TYPE_CHECKING:
    import rich.progress

_SECONDS_BETWEEN_LINES = 10.0


class Progress(Callback):
    """Reports the step, the loss and the speed."""

    def __init__(self, stop: StopAtStep, batch_size: int | None) -> None:
        self._stop = stop
        self._batch_size = batch_size
        self._bar: rich.progress.Progress | None = None
        self._last: LoopCall | None = None
        self._last_time = 0.0
        self._mark: tuple[int, float] | None = None

    def start(self, step: int) -> None:
        self._mark = None
        if sys.stderr.isatty() and self._bar is None:
            from rich import console, progress

            self._bar = progress.Progress(
                progress.TextColumn("train"),
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TextColumn("{task.description}"),
                progress.TimeRemainingColumn(),
                console=console.Console(stderr=True),
                redirect_stdout=False,
            )
            self._task = self._bar.add_task("", total=self._stop.last, completed=step)
            self._bar.start()

    def after(self, call: LoopCall) -> None:
        self._last, self._last_time = call, time.monotonic()
        if self._bar is not None:
            self._bar.update(self._task, completed=call.step, description=f"loss {call.loss:.5g}")
        elif self._mark is None or self._last_time >= self._mark[1] + _SECONDS_BETWEEN_LINES:
            self._write_line(call)

    def end(self, step: int) -> None:
        if self._last is None:
            log.logger.warning("the input ended before the first step, so nothing was trained.")
        elif step > self._last.step:
            # The call in which the input ends takes steps too, and reports no loss.
            if self._bar is not None:
                self._bar.update(self._task, completed=step)
            else:
                log.logger.info(f"training ended at step {step}")
        elif self._bar is None and self._mark and self._mark[0] != self._last.step:
            self._write_line(self._last)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()

    def _write_line(self, call: LoopCall) -> None:
        # By the last line, the final save and its evaluation have run. They are no part of the rate.
        now = self._last_time
        line = f"step {call.step}" + (f"/{self._stop.last}" if self._stop.last else "")
        line += f", loss {call.loss:.6g}"
        if self._mark:
            rate = (call.step - self._mark[0]) / (now - self._mark[1])
            line += f", {rate:.1f} steps/sec"
            line += f", {rate * self._batch_size:.1f} examples/sec" if self._batch_size else ""
        log.logger.info(line)
        self._mark = (call.step, now)
