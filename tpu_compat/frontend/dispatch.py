"""Swaps the backend under Google's Estimator class, so that every subclass follows the flag."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

from tpu_compat import log, modern, patching, storage
from tpu_compat.capture import model_scope
from tpu_compat.capture.notes import EstimatorNotes
from tpu_compat.errors import InterruptedRunError
from tpu_compat.frontend.on_modern import ModernBackend
from tpu_compat.internals import estimator_lib
from tpu_compat.legacy.backend import GoogleMethods, LegacyBackend
from tpu_compat.options import Options
from tpu_compat.scripts import PassedOver, Request, watch
from tpu_compat.task.requests import serving_input
from tpu_compat.types import Estimator, Hook, InputFn, Listener, ModelFn, Nest, StrPath


def options_of(estimator: Estimator) -> Options:
    return EstimatorNotes.of(estimator).options.resolved()


def announce(options: Options) -> None:
    """Say that work is about to go to a backend."""
    watch.used_a_backend = True
    log.once(f"running on the {options.backend} backend")


def attach() -> None:
    """Call this once Google's package has loaded."""
    _attach_to_methods(estimator_lib.estimator.Estimator)
    _attach_to_tpu_estimator(estimator_lib.tpu_estimator.TPUEstimator)
    _attach_to_cluster_roles(estimator_lib.training._TrainingExecutor)
    model_scope.attach()
    # contrib.learn's RunConfig, like others of that time, sets the fields of 1.15 by itself.
    patching.permanent(estimator_lib.run_config.RunConfig, "_checkpoint_save_graph_def", True)


def _is_passed_over(request: Request) -> bool:
    interceptor, watch.interceptor = watch.interceptor, None
    try:
        if interceptor:
            interceptor(request)
    except PassedOver:
        return True
    return False


class _Idle:
    """The backend for a call that comes before the one that a command is waiting for."""

    def __init__(self, request: Request) -> None:
        self.train = self.evaluate = self.predict = lambda *_, **__: PassedOver.result(request)


def _attach_to_methods(base: type[Estimator]) -> None:
    google = GoogleMethods(base.train, base.evaluate, base.predict)

    def backend_for(request: Request) -> LegacyBackend | ModernBackend | _Idle:
        if _is_passed_over(request):
            return _Idle(request)
        options = options_of(request.estimator)
        announce(options)
        if options.backend == "legacy":
            return LegacyBackend(request.estimator, options, google)
        return ModernBackend(request.estimator, options)

    def train(
        self: Estimator,
        input_fn: InputFn,
        hooks: Sequence[Hook] | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Sequence[Listener] | None = None,
    ) -> Estimator:
        given: dict[str, Any] = dict(
            hooks=hooks, steps=steps, max_steps=max_steps, saving_listeners=saving_listeners
        )
        with _never_swallowed(self):
            backend_for(Request(self, "train", input_fn, given)).train(input_fn, **given)
        return self

    def evaluate(
        self: Estimator,
        input_fn: InputFn,
        steps: int | None = None,
        hooks: Sequence[Hook] | None = None,
        checkpoint_path: StrPath | None = None,
        name: str | None = None,
    ) -> dict[str, Nest]:
        given: dict[str, Any] = dict(
            steps=steps, hooks=hooks, checkpoint_path=checkpoint_path, name=name
        )
        with _never_swallowed(self):
            return backend_for(Request(self, "eval", input_fn, given)).evaluate(input_fn, **given)

    def predict(
        self: Estimator,
        input_fn: InputFn,
        predict_keys: Sequence[str] | None = None,
        hooks: Sequence[Hook] | None = None,
        checkpoint_path: StrPath | None = None,
        yield_single_examples: bool = True,
    ) -> Iterator[Nest]:
        given: dict[str, Any] = dict(
            predict_keys=predict_keys,
            hooks=hooks,
            checkpoint_path=checkpoint_path,
            yield_single_examples=yield_single_examples,
        )
        with _never_swallowed(self):
            yield from backend_for(Request(self, "infer", input_fn, given)).predict(
                input_fn, **given
            )

    def export(
        self: Estimator, export_dir_base: StrPath, input_receiver_fn_map: Any, *args: Any, **kw: Any
    ) -> bytes:
        if watch.interceptor and (receiver_fn := input_receiver_fn_map.get("infer")):
            given = {"exports": True, "hooks": None, "checkpoint_path": kw.get("checkpoint_path")}
            _is_passed_over(Request(self, "infer", serving_input(self, receiver_fn), given))
            return os.fsencode(export_dir_base)
        return export_all(self, export_dir_base, input_receiver_fn_map, *args, **kw)

    export_all = base._export_all_saved_models
    patching.permanent(base, "_export_all_saved_models", functools.wraps(export_all)(export))
    patching.permanent(base, "train", functools.wraps(google.train)(train))
    patching.permanent(base, "evaluate", functools.wraps(google.evaluate)(evaluate))
    patching.permanent(base, "predict", functools.wraps(google.predict)(predict))


@contextlib.contextmanager
def _never_swallowed(estimator: Estimator) -> Iterator[None]:
    """TPUEstimator takes a transient error for one that its session has dealt with, and returns."""
    try:
        with storage.advising_on_schemes():
            yield
    except storage.TRANSIENT as error:
        if not isinstance(estimator, estimator_lib.tpu_estimator.TPUEstimator):
            raise
        raise InterruptedRunError(
            f"The run cannot go on: {error.message}\nRun again to resume from the last checkpoint."
        ) from error


def _attach_to_tpu_estimator(cls: type[Estimator]) -> None:
    augment = cls._augment_model_fn

    def remember_model_fn(self: Estimator, model_fn: ModelFn, batch_axis: Nest) -> ModelFn:
        EstimatorNotes.update(self, model_fn=model_fn, batch_axis=batch_axis)
        return augment(self, model_fn, batch_axis)

    patching.permanent(cls, "_augment_model_fn", remember_model_fn)


def _attach_to_cluster_roles(executor: Any) -> None:
    """Under train_and_evaluate, modern's tasks start no Session server and serve no variables."""
    start, run = executor._start_distributed_training, executor.run

    def start_training(self: Any, saving_listeners: Sequence[Listener] | None = None) -> None:
        if options_of(self._estimator).backend == "legacy":
            return start(self, saving_listeners)
        spec = self._train_spec
        listeners = [*spec.saving_listeners, *(saving_listeners or ())]
        self._estimator.train(
            spec.input_fn, [*spec.hooks, *self._train_hooks], None, spec.max_steps, listeners
        )

    def run_role(self: Any) -> Any:
        if watch.interceptor:  # its evaluation would only come of a checkpoint
            spec, then = self._train_spec, self._eval_spec
            self._estimator.train(spec.input_fn, [*spec.hooks], None, spec.max_steps)
            metrics = self._estimator.evaluate(then.input_fn, then.steps, then.hooks)
            for exporter in then.exporters:
                if receiver_fn := _serving_input_of(exporter):
                    self._estimator.export_saved_model(self._estimator.model_dir, receiver_fn)
            return metrics, []
        if (options := options_of(self._estimator)).backend == "modern":
            modern.cluster.from_environment(options)
        return run(self)

    patching.permanent(executor, "_start_distributed_training", start_training)
    patching.permanent(executor, "run", run_role)


def _serving_input_of(exporter: Any) -> Any:
    inner = getattr(exporter, "_saved_model_exporter", exporter)
    return getattr(inner, "_serving_input_receiver_fn", None)
