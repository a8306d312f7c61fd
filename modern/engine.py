"""train, evaluate and predict, for a captured model_fn and a native Task alike."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import tensorflow as tf

from tpu_compat import log, scopes, storage
from tpu_compat.checkpoints import state
from tpu_compat.modern.callbacks import lock, model_dir
from tpu_compat.modern.callbacks.stopping import StopAfterCount
from tpu_compat.modern.callbacks.training import training_callbacks
from tpu_compat.modern.captured.run import GraphRun
from tpu_compat.modern.config import StepsPerCall, TrainConfig
from tpu_compat.modern.controller import Callback, Controller, closing
from tpu_compat.modern.distribute import strategies
from tpu_compat.modern.recovery import Recovery, Yielded
from tpu_compat.modern.run import Run
from tpu_compat.types import Nest, Strategy

_Result = TypeVar("_Result")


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
        with scopes.rare_collections():
            run = make_run(checkpoint)
        plan = run.plan_training(config)
        callbacks = training_callbacks(run, plan)
        controller = Controller(callbacks, run.global_step, config.steps_per_call)
        log.once(f"training on {strategies.describe(strategy)}")
        recovery = Recovery(strategy, "Training", "Run again to resume from the last checkpoint.")

        def drive(again: bool) -> None:
            _open(run, again, state.latest(config.model_dir) if again else None)
            if plan.config.saves and config.is_chief and not again:
                plan.write_graph()
            controller.drive(run.advance)

        with _begun(run, callbacks):
            _until_done(drive, recovery, controller)
    if controller.input_ended and run.for_tpu:
        raise _input_ended("training", "The steps taken so far are saved.")


def evaluate(run: Run, steps: int | None) -> dict[str, Nest]:
    callbacks = [*run.hooks.given, StopAfterCount(steps), *run.hooks.from_spec]
    length = StepsPerCall(steps, fixed=True) if run.for_tpu else StepsPerCall()
    controller = Controller(callbacks, run.global_step, length)

    def drive(again: bool) -> dict[str, Nest]:
        _open(run, again, run.checkpoint)
        controller.drive(run.advance)
        if controller.input_ended and run.for_tpu:
            raise _input_ended("evaluation", "")
        return run.metrics()

    with _begun(run, callbacks):
        return _until_done(drive, Recovery(run.strategy, "Evaluation", "Run it again."), controller)


def predict(run: Run) -> Iterator[Nest]:
    """Yield the predictions of one batch after another. Each is read only when it is asked for.

    After a transient error Estimator would yield the first batches again. Here they are skipped.
    """
    callbacks = [*run.hooks.given, *run.hooks.from_spec]
    recovery, yielded = Recovery(run.strategy, "Prediction", "Run it again."), Yielded()
    with _begun(run, callbacks):
        for again in itertools.count():
            try:
                _open(run, again > 0, run.checkpoint)
                calls = Controller(callbacks, lambda: 0, StepsPerCall(1)).calls(run.predict_batch)
                yield from yielded.rest_of(call.predictions for call in calls)
                return
            except tf.errors.OpError as error:
                if not recovery.survives(error, yielded.count):
                    raise


def predict_from(
    run: GraphRun, batches: Iterator[Nest] | None = None, may_read_ahead: bool = False
) -> Iterator[Nest]:
    """Predict with an open run that has no hooks, on other batches or its own, and leave it open."""
    with closing([]):
        yield from run.predictions(batches, may_read_ahead)


@contextlib.contextmanager
def _lock_model_dir(config: TrainConfig) -> Iterator[None]:
    """The chief locks the model_dir and tidies it. Other workers only ever read it."""
    if not config.is_chief:
        yield
        return
    with lock.locked(config.model_dir) as alone:
        storage.retrying(lambda: model_dir.recover(config.model_dir, alone))
        yield


@contextlib.contextmanager
def _begun(run: Run, callbacks: Sequence[Callback]) -> Iterator[None]:
    with contextlib.closing(run), closing(callbacks):
        for callback in callbacks:
            callback.begin()
        yield


def _open(run: Run, again: bool, checkpoint: str | None) -> None:
    with scopes.rare_collections():
        if again:
            run.restart(checkpoint)
        else:
            run.open()


def _until_done(
    attempt: Callable[[bool], _Result], recovery: Recovery, controller: Controller
) -> _Result:
    again = False
    while True:
        try:
            return attempt(again)
        except tf.errors.OpError as error:
            if not recovery.survives(error, controller.last_step):
                raise
        again = True


def _input_ended(activity: str, kept: str) -> Exception:
    message = (
        f"The input ended during {activity}, which is an error with use_tpu=True. "
        f"Repeat the dataset, or ask for fewer steps. {kept}"
    )
    return tf.errors.OutOfRangeError(None, None, message.strip())
