"""An Estimator's own calls, cut short, under the conditions that a port's folder gets too."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import devices, patching
from tpu_compat.capture.notes import EstimatorNotes
from tpu_compat.capture.tpu_use import uses_tpu
from tpu_compat.graph.hooks import hooks_with_effects
from tpu_compat.internals import estimator_lib
from tpu_compat.options import Options
from tpu_compat.parity.draws.sites import SameSites
from tpu_compat.parity.reference import determinism, initialisers, input_survey
from tpu_compat.parity.reference.input_conditions import InputConditions, seeded_python
from tpu_compat.types import Estimator, EstimatorSpec, Hook, InputFn, Session

# How many steps or batches each takes.
BATCHES = 3
MOST_COUNTED = 20_000


@dataclasses.dataclass
class Outcome:
    """What a short call began with, and what it left."""

    start: str | None = None  # a checkpoint of the variables as the first batch met them
    end: str | None = None  # of a training
    max_steps: int | None = None
    loaded: list[str] = dataclasses.field(default_factory=list)  # not by their initialisers
    spec: EstimatorSpec | None = None
    result: Any = None  # metrics, batches of predictions, or an export's folder


class _Watcher(tf.train.SessionRunHook):
    """Saves the variables, and ends the call. It comes after the script's hooks."""

    def __init__(self, outcome: Outcome, prefix: str, draws: SameSites, trains: bool) -> None:
        self._outcome, self._prefix, self._draws, self._trains = outcome, prefix, draws, trains
        self._is_fresh, self._runs = outcome.start is None, 0

    def begin(self) -> None:
        self._variables = {each.op.name: each for each in tf.global_variables()}
        # A strategy builds ops to read a variable whose copies differ, so that cannot wait.
        self._reads = {name: tf.convert_to_tensor(each) for name, each in self._variables.items()}
        self._saver = tf.train.Saver(tf.global_variables(), max_to_keep=None, allow_empty=True)

    def before_run(self, context: tf.train.SessionRunContext) -> None:
        if not self._runs and (self._trains or self._is_fresh):
            self._outcome.start = self._saved(context.session, "start")
        if not self._runs and self._trains and self._is_fresh:
            with initialisers.of(context.session.graph, self._variables) as own:
                first = tf.train.load_checkpoint(self._outcome.start)
                plain = {name: v for name, v in self._variables.items() if first.has_tensor(name)}
                origins = own.origins(context.session.run(self._reads), None)
            self._outcome.loaded = [
                n for n in plain if origins.get(n, initialisers.LOADED) == initialisers.LOADED
            ]
        self._draws.are_fixed = True

    def after_run(self, context: tf.train.SessionRunContext, values: object) -> None:
        self._runs += 1
        if self._trains and self._runs == BATCHES:
            context.request_stop()

    def end(self, session: Session) -> None:
        if self._trains:
            self._outcome.end = self._saved(session, "end")

    def _saved(self, session: Session, name: str) -> str:
        return self._saver.save(
            session, f"{self._prefix}-{name}", write_meta_graph=False, write_state=False
        )


@contextlib.contextmanager
def on_legacy(estimator: Estimator, folder: str) -> Iterator[None]:
    """On one device, with `folder` for its model_dir."""
    own = EstimatorNotes.of(estimator).options
    replicas = 1 if uses_tpu(estimator) else None
    EstimatorNotes.update(estimator, options=Options("legacy", replicas, jit=False))
    try:
        with contextlib.ExitStack() as stack:
            for config in [estimator._config, estimator._ctx._config] if replicas else ():
                any_shards = config.tpu_config._replace(num_shards=None)
                stack.enter_context(patching.scoped(config, "_tpu_config", any_shards))
            stack.enter_context(devices.full_float32())
            stack.enter_context(determinism.redirected(estimator, folder))
            yield
    finally:
        EstimatorNotes.update(estimator, options=own)


@contextlib.contextmanager
def conditions(
    estimator: Estimator, hooks: Sequence[Hook] | None, outcome: Outcome, prefix: str, trains: bool
) -> Iterator[list[Hook]]:
    """No shuffles, and the same numbers from every draw of the model. Yields the call's hooks."""
    draws, inputs = SameSites(), InputConditions()
    watcher = _Watcher(outcome, prefix, draws, trains)

    base = estimator_lib.estimator.Estimator
    call_model_fn = base._call_model_fn

    def call(*args: Any, **kwargs: Any) -> EstimatorSpec:
        with draws.building():
            outcome.spec = call_model_fn(*args, **kwargs)
        return determinism.without_side_effects(outcome.spec)

    def for_tpu(call_input_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """There the input is built inside the model_fn, whose draws would take its own for theirs."""
        result = call_input_fn(*args, **kwargs)
        return inputs.draws.resumed()(result) if inspect.isfunction(result) else result

    def in_order(enqueue: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        unshuffled = {"shuffle": False, "num_threads": 1, "min_after_dequeue": None, "seed": None}
        return enqueue(*args, **{**kwargs, **unshuffled})

    with (
        on_legacy(estimator, os.path.dirname(prefix)),
        patching.scoped(base, "_call_model_fn", call),  # a strategy calls it in other threads
        patching.intercepted(estimator_lib.feeding_functions, "_enqueue_data", in_order),
        determinism.without_host_call() if uses_tpu(estimator) else contextlib.nullcontext(),
        inputs.building(),
        patching.intercepted(estimator_lib.tpu_estimator.TPUEstimator, "_call_input_fn", for_tpu),
        seeded_python() as reseed,
    ):
        reseed()
        yield [*hooks_with_effects(hooks), watcher]


def abandoning(estimator: Estimator) -> contextlib.AbstractContextManager[object]:
    """For a prediction that is left early. A TPUEstimator would raise its cancelled threads' errors."""
    if not (kept := getattr(estimator, "_rendezvous", None)):
        return contextlib.nullcontext()
    unheard = {mode: type(each)(num_sources=3) for mode, each in kept.items()}
    return patching.scoped(estimator, "_rendezvous", unheard)


def batches_in(estimator: Estimator, input_fn: InputFn, hooks: Sequence[Hook], most: int) -> int:
    """How many a training's input gives, up to `most`."""
    opener = input_survey.of_estimator(estimator, input_fn, "train", hooks)
    with opener(InputConditions()) as opened:
        if opened.cardinality != tf.data.experimental.UNKNOWN_CARDINALITY:
            is_endless = opened.cardinality == tf.data.experimental.INFINITE_CARDINALITY
            return most if is_endless else min(most, int(opened.cardinality))
        return sum(1 for _ in itertools.islice(opened.batches, most))


def rows_in(estimator: Estimator, input_fn: InputFn, batches: bool) -> int:
    """How many examples, or batches, a prediction gives. An endless input counts as a long one."""
    with input_survey.of_estimator(estimator, input_fn, "infer")(InputConditions()) as opened:
        each = itertools.islice(opened.batches, MOST_COUNTED)
        return sum(
            1 if batches else len(np.atleast_1d(next(iter(batch.values())))) for batch in each
        )
