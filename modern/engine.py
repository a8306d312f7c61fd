"""train, evaluate and predict, for a captured model_fn and a native Task alike."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from tpu_compat import log
from tpu_compat.checkpoints import state
from tpu_compat.modern.callbacks import model_dir
from tpu_compat.modern.callbacks.stopping import StopAfterCount
from tpu_compat.modern.callbacks.training import training_callbacks
from tpu_compat.modern.captured.run import GraphRun
from tpu_compat.modern.config import StepsPerCall, TrainConfig
from tpu_compat.modern.controller import Callback, Controller, LoopCall, closing
from tpu_compat.modern.distribute import strategies
from tpu_compat.modern.run import Run
from tpu_compat.types import Nest, Strategy

_TRANSIENT = (tf.errors.AbortedError, tf.errors.UnavailableError)
_MAX_RETRIES = 5


def train(make_run: Callable[[str | None], Run], strategy: Strategy, config: TrainConfig) -> None:
    """`make_run` is given the checkpoint to go on from, unless that has reached max_steps."""
    if strategies.is_multi_worker(strategy):
        config = dataclasses.replace(config, is_chief=strategies.is_chief(strategy))
    elif not config.is_chief:
        log.logger.warning(
            "the RunConfig says that this task is not the chief, and TF_CONFIG names no other "
            "tasks. It trains alone, and saves nothing."
        )
    with _lock_model_dir(config):
        checkpoint = state.latest(config.model_dir)
        if config.max_steps is not None and config.max_steps <= state.global_step(checkpoint):
            log.logger.info(f"{checkpoint} has already reached max_steps={config.max_steps}.")
            return
        if strategies.is_multi_worker(strategy) and config.steps_per_call.steps is None:
            # All tasks must end their calls at the same steps, whatever their clocks say.
            config = dataclasses.replace(config, steps_per_call=StepsPerCall(1, fixed=True))
        run = make_run(checkpoint)
        plan = run.plan_training(config)
        callbacks = training_callbacks(run, plan)
        controller = Controller(callbacks, run.global_step, config.steps_per_call)
        with _opened(run, callbacks):
            if plan.config.saves and config.is_chief:
                plan.write_graph()
            _drive_with_recovery(controller, run, config.model_dir)
    if controller.input_ended and run.for_tpu:
        raise _input_ended("training", "The steps taken so far are saved.")


def evaluate(run: Run, steps: int | None) -> dict[str, Nest]:
    callbacks = [*run.hooks.given, StopAfterCount(steps), *run.hooks.from_spec]
    length = StepsPerCall(steps, fixed=True) if run.for_tpu else StepsPerCall()
    controller = Controller(callbacks, run.global_step, length)
    with _opened(run, callbacks):
        controller.drive(run.advance)
        if controller.input_ended and run.for_tpu:
            raise _input_ended("evaluation", "")
        return run.metrics()


def predict(run: Run) -> Iterator[Nest]:
    """Yield the predictions of one batch after another. Each is read only when it is asked for."""
    callbacks = [*run.hooks.given, *run.hooks.from_spec]
    with _opened(run, callbacks):
        yield from _predictions(run.predict_batch, callbacks)


def predict_from(run: GraphRun, batches: Iterator[Nest]) -> Iterator[Nest]:
    """Predict on other input with an open run that has no hooks, and leave it open."""
    with closing([]):
        yield from _predictions(lambda call: run.predict_next(batches, call), [])


def _predictions(
    advance: Callable[[LoopCall], None], callbacks: Sequence[Callback]
) -> Iterator[Nest]:
    for call in Controller(callbacks, lambda: 0, StepsPerCall(1)).calls(advance):
        yield call.predictions


@contextlib.contextmanager
def _lock_model_dir(config: TrainConfig) -> Iterator[None]:
    """The chief locks the model_dir and tidies it. Other workers only ever read it."""
    if not config.is_chief:
        yield
        return
    with model_dir.locked(config.model_dir):
        model_dir.recover(config.model_dir)
        yield


@contextlib.contextmanager
def _opened(run: Run, callbacks: Sequence[Callback]) -> Iterator[None]:
    with contextlib.closing(run), closing(callbacks):
        for callback in callbacks:
            callback.begin()
        run.open()
        yield


def _drive_with_recovery(controller: Controller, run: Run, folder: str) -> None:
    """As under Estimator, a transient error sends training back to the last checkpoint."""
    failures, reached = 0, -1
    while True:
        try:
            return controller.drive(run.advance)
        except _TRANSIENT as error:
            checkpoint = state.latest(folder)
            failures = 1 if run.global_step() > reached else failures + 1
            reached = max(reached, run.global_step())
            if failures > _MAX_RETRIES or strategies.is_multi_worker(run.strategy):
                # TPUEstimator would swallow the original type, and return as if all were well.
                raise RuntimeError(
                    f"Training cannot go on: {error.message}\nRun again to resume from {checkpoint}."
                ) from error
            log.logger.warning(f"{type(error).__name__}; going back to {checkpoint or 'step 0'}.")
            run.restart(checkpoint)


def _input_ended(activity: str, kept: str) -> Exception:
    message = (
        f"The input ended during {activity}, which is an error with use_tpu=True. "
        f"Repeat the dataset, or ask for fewer steps. {kept}"
    )
    return tf.errors.OutOfRangeError(None, None, message.strip())
