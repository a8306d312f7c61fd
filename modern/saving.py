"""When to save: at the start, on cadence, at the end, and when a signal asks us to stop."""

from __future__ import annotations

import math
import signal
import threading
import time
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tpu_compat import log, scopes
from tpu_compat.checkpoints import state
from tpu_compat.errors import CheckpointError
from tpu_compat.modern.controller import Call, Run, Service
from tpu_compat.modern.model_dir import CheckpointFolder
from tpu_compat.modern.services import NanLossError


class Checkpoints(Service):
    """Estimator's cadence, counted from the last save. Weights with a NaN are never written."""

    def __init__(
        self,
        run: Run,
        folder: CheckpointFolder,
        every_steps: int | None,
        every_seconds: float | None,
        with_graph: bool = False,
        listeners: Sequence[Any] = (),
    ) -> None:
        self._run = run
        self._folder = folder
        self._every_steps = every_steps
        self._every_seconds = every_seconds
        self._with_graph = with_graph
        self._listeners = listeners
        self._saved_step, self._saved_at = 0, 0.0
        self._unsaved = False

    def begin(self) -> None:
        self._tell("begin")

    def start(self, step: int) -> None:
        # Writing the restored step again could only put that checkpoint at risk.
        self._save(step, write=state.latest(self._folder.folder) != self._folder.prefix(step))

    def before(self, call: Call) -> None:
        if self._every_steps:
            call.end_at(self._saved_step + self._every_steps)

    def after(self, call: Call) -> None:
        self._unsaved = True
        due = self._every_steps and call.step >= self._saved_step + self._every_steps
        late = self._every_seconds and time.time() >= self._saved_at + self._every_seconds
        if (due or late) and not math.isnan(call.loss):
            call.stop_requested |= self._save(call.step)

    def end(self, step: int) -> None:
        self.save_if_needed(step)
        self._tell("end", step)

    def save_if_needed(self, step: int) -> None:
        if self._unsaved or step != self._saved_step:
            self._save(step)

    def _save(self, step: int, write: bool = True) -> bool:
        """Returns whether a listener asks to stop."""
        self._tell("before_save", step)
        if write:
            self._refuse_nan_weights(step)
            try:
                self._folder.save(step, lambda p: self._run.write_checkpoint(p, self._with_graph))
            except (tf.errors.OpError, OSError) as error:
                cause = str(getattr(error, "message", error)).strip().splitlines()[0]
                raise CheckpointError(
                    f"Could not write {self._folder.prefix(step)}: {cause}. "
                    f"The last good checkpoint is {state.latest(self._folder.folder)}; free some "
                    "disk space and run again to resume from it."
                ) from error
        self._saved_step, self._saved_at, self._unsaved = step, time.time(), False
        return any(self._tell("after_save", step))

    def _refuse_nan_weights(self, step: int) -> None:
        with scopes.eager():
            for name, value in self._run.trainable_values().items():
                # A maximum is NaN if any element is, and needs no temporary of the same size.
                if value.dtype.is_floating and math.isnan(value._numpy().max(initial=0)):
                    raise NanLossError(
                        f"{name} holds NaN at step {step}, so no checkpoint was written and the "
                        "last one is untouched. Lower the learning rate, or look for bad values."
                    )

    def _tell(self, event: str, *step: int) -> list[Any]:
        if not self._listeners:
            return []
        session = self._run.session  # type: ignore[attr-defined]
        arguments = (session, *step) if step else ()
        with scopes.building(session.graph):
            return [getattr(listener, event)(*arguments) for listener in self._listeners]


class Signals(Service):
    """Turns SIGTERM and Ctrl-C into: finish this call, save, exit non-zero. List it last."""

    def __init__(self, save: Any) -> None:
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

    def after(self, call: Call) -> None:
        self.end(call.step)

    def end(self, step: int) -> None:
        if self._received is None:
            return
        saved = self._save(step)
        name = signal.Signals(self._received).name
        outcome = "is saved" if saved else "is not saved, since this task writes no checkpoints"
        log.logger.warning(f"stopped by {name}; step {step} {outcome}.")
        raise KeyboardInterrupt if name == "SIGINT" else SystemExit(128 + self._received)

    def close(self) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())

    def _note(self, number: int, frame: Any) -> None:
        self._received = number
        self.close()  # a second signal acts at once
