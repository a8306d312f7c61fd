"""Runs the candidate as train, evaluate and predict do: in modern's engine, with no probes."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import tempfile
from collections.abc import Callable, Generator
from typing import NamedTuple

from tpu_compat import modern, patching
from tpu_compat.modern import Callback, GraphRun, LoopCall, TaskRun
from tpu_compat.parity import arrays
from tpu_compat.parity.draws.sites import Sites
from tpu_compat.parity.reference.messages import Arrays


class Result(NamedTuple):
    """What came of a run."""

    values: Arrays  # the variables, the metrics or the predictions
    steps: int
    how: str  # for the report


@dataclasses.dataclass
class Production:
    """A fresh run that is not open yet. Use it once."""

    run: GraphRun | TaskRun
    load: Callable[[Arrays], None]
    read: Callable[[], Arrays]
    # Opens the run, calls its argument, and yields the predictions of each batch by name.
    predictions: Callable[[Callback], Generator[Arrays, None, None]]
    draws: Sites

    def train(self, start: Arrays, steps: int, advance: int, last_step: int) -> Result:
        """Train as far as `steps` single steps did, which moved the global step by `advance`."""
        run = self.run
        # A TPU's loop counts its own steps, and a global step that stands still ends no training.
        by_value = advance == steps if run.for_tpu else advance > 0
        watch = self._watched(start, limit=2 * steps if by_value else steps)
        # Two calls, of which the stop cuts the second short. A hook sees a TPU's loop only whole.
        length = 1 if run.for_tpu and run.hooks.given else steps // 2 + 1
        with tempfile.TemporaryDirectory() as scratch, _compiling_at_once():
            config = modern.TrainConfig(
                scratch,
                max_steps=last_step if by_value else None,
                save_checkpoints_secs=None,
                save_summary_steps=None,
                log_step_count_steps=None,
                steps_per_call=modern.StepsPerCall(length, fixed=run.for_tpu),
            )
            modern.train(lambda checkpoint: run, run.strategy, config)
        calls = f"{watch.calls} call" + "s" * (watch.calls != 1)
        return Result(watch.values, watch.steps, f"{steps} steps in {calls} of the training loop")

    def evaluate(self, start: Arrays, steps: int) -> Result:
        watch = self._watched(start, limit=2 * steps)
        with _compiling_at_once():
            metrics = modern.evaluate(self.run, steps)
        return Result(metrics, watch.steps, f"{steps} batches in the evaluation loop")

    def predict(self, start: Arrays, steps: int) -> Result:
        watch = _Watch(lambda: self.load(start), dict, steps)
        with contextlib.closing(self.predictions(watch)) as predictions:
            batches = list(itertools.islice(predictions, steps))
        return Result(by_batch(batches), len(batches), f"{steps} batches in the predictor")

    def _watched(self, start: Arrays, limit: int) -> _Watch:
        watch = _Watch(lambda: self.load(start), self.read, limit)
        attach(self.run, watch)
        return watch


def _compiling_at_once() -> contextlib.AbstractContextManager[None]:
    """As the later steps of a long run are, which the compared steps stand for."""
    return patching.scoped(modern.loop, "PLAIN_STEPS", 0)


def attach(run: GraphRun | TaskRun, callback: Callback) -> None:
    """Add a callback after the user's hooks, which may set variables when they start."""
    run.hooks = dataclasses.replace(run.hooks, from_spec=[callback])


def by_batch(batches: list[Arrays]) -> Arrays:
    return {
        f"{name} of batch {index}": value
        for index, batch in enumerate(batches)
        for name, value in batch.items()
    }


class _Watch(Callback):
    """Sets the starting state, counts, and reads the last state. `limit` ends a runaway loop."""

    def __init__(self, load: Callable[[], None], read: Callable[[], Arrays], limit: int) -> None:
        self._load, self._read, self._limit = load, read, limit
        self.steps = self.calls = 0
        self.values: Arrays = {}

    def start(self, step: int) -> None:
        self._load()

    def before(self, call: LoopCall) -> None:
        call.count = max(1, min(call.count, self._limit - self.steps))

    def after(self, call: LoopCall) -> None:
        self.steps, self.calls = self.steps + call.steps, self.calls + 1
        call.stop_requested |= max(self.steps, self.calls) >= self._limit

    def end(self, step: int) -> None:
        self.values = arrays.stored(self._read())
