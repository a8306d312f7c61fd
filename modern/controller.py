"""The outer loop: decides how long each call is, and lets callbacks act between calls."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tpu_compat import malloc
from tpu_compat.modern.config import StepsPerCall
from tpu_compat.modern.repeat import NEVER
from tpu_compat.types import Nest


@dataclasses.dataclass
class LoopCall:
    """One call into the inner loop: first the request, then what came of it."""

    first_step: int
    count: int
    stop_at: int = NEVER
    fixed: bool = False  # a TPU loop, whose length no callback may change
    fetches: dict[Callback, Nest] = dataclasses.field(default_factory=dict)
    feeds: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    steps: int = 0
    loss: float = 0.0
    step: int = 0  # the global step afterwards
    results: Mapping[Callback, Nest] = dataclasses.field(default_factory=dict)
    predictions: Nest = None
    stop_requested: bool = False

    def end_at(self, step: int) -> None:
        if not self.fixed:
            self.stop_at = min(self.stop_at, step)

    def single(self) -> None:
        if not self.fixed:
            self.count = 1


class Callback:
    """Work between calls. Callbacks are asked in list order in every phase, as hooks are."""

    def begin(self) -> None:
        """The graph can still be changed."""

    def start(self, step: int) -> None:
        """The variables hold their starting values."""

    def before(self, call: LoopCall) -> None:
        """May shorten the call, and add fetches and feeds to it."""

    def after(self, call: LoopCall) -> None:
        """Runs after each call, unless the input ended in it."""

    def end(self, step: int) -> None:
        """Runs at the end, unless there was an error."""

    def close(self) -> None:
        """Always reached."""


class Controller:
    """Makes one call after another, until a callback asks to stop or the input ends."""

    def __init__(
        self,
        callbacks: Sequence[Callback],
        global_step: Callable[[], int],
        steps_per_call: StepsPerCall,
    ) -> None:
        self._callbacks = callbacks
        self._global_step = global_step
        self._length = steps_per_call
        self.input_ended = False
        self.last_step = -1  # the global step, when it was last read

    def drive(self, advance: Callable[[LoopCall], None]) -> None:
        for _ in self.calls(advance):
            pass

    def calls(self, advance: Callable[[LoopCall], None]) -> Iterator[LoopCall]:
        """Yield each call once `advance` has carried it out and the callbacks have seen it."""
        callbacks, length = self._callbacks, self._length
        self.input_ended = False
        step = self._global_step()
        for callback in callbacks:
            callback.start(step)
        count = length.steps or 1
        while True:
            call = LoopCall(first_step=self._global_step(), count=count, fixed=length.fixed)
            began = time.monotonic()
            try:
                for callback in callbacks:
                    callback.before(call)
                advance(call)
                seconds = time.monotonic() - began
                call.step = self.last_step = self._global_step()
                for callback in callbacks:
                    callback.after(call)
            except (tf.errors.OutOfRangeError, StopIteration):
                self.input_ended = True
                break
            yield call
            if call.stop_requested:
                break
            if length.steps is None:
                fitting = int(call.steps * length.seconds / max(seconds, 1e-6))
                count = max(1, min(fitting, 16 * count))
        step = self._global_step()
        for callback in callbacks:
            callback.end(step)


@contextlib.contextmanager
def closing(callbacks: Sequence[Callback]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(malloc.release)
        for callback in callbacks:
            stack.callback(callback.close)
        yield
