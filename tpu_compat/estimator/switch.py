"""Swaps the engine under Google's Estimator class, so that every subclass follows the flag."""

from __future__ import annotations

import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from tpu_compat import internals, log
from tpu_compat.options import Options


@dataclasses.dataclass(frozen=True)
class Request:
    """A script's call of train, evaluate or predict."""

    estimator: Any
    mode: str
    input_fn: Any
    arguments: dict[str, Any]


@dataclasses.dataclass
class Watch:
    """How the command line learns what a script does with estimators."""

    # Called in place of the script's next request. It ends the script by raising.
    interceptor: Callable[[Request], None] | None = None
    requests: int = 0


watch = Watch()
# Google's own methods, as they were before attach().
originals: dict[str, Any] = {}


def options_of(estimator: Any) -> Options:
    return getattr(estimator, "_tpu_compat_options", Options()).resolved()


def attach() -> None:
    base, tpu = internals.estimator.Estimator, internals.tpu_estimator.TPUEstimator
    for name, method in (("train", _train), ("evaluate", _evaluate), ("predict", _predict)):
        originals[name] = getattr(base, name)
        setattr(base, name, functools.wraps(originals[name])(method))
    augment = tpu._augment_model_fn

    def remember_model_fn(self: Any, model_fn: Any, batch_axis: Any) -> Any:
        self._tpu_compat_model_fn, self._tpu_compat_batch_axis = model_fn, batch_axis
        return augment(self, model_fn, batch_axis)

    tpu._augment_model_fn = remember_model_fn
    importlib.import_module("tpu_compat.estimator.building").attach()
    _attach_to_cluster_roles(internals.estimator_training._TrainingExecutor)


def _attach_to_cluster_roles(executor: Any) -> None:
    """Under train_and_evaluate, modern's tasks start no Session server and serve no variables."""
    start, run = executor._start_distributed_training, executor.run

    def start_training(self: Any, saving_listeners: Any = None) -> None:
        if options_of(self._estimator).backend == "legacy":
            return start(self, saving_listeners)
        spec = self._train_spec
        listeners = [*spec.saving_listeners, *(saving_listeners or ())]
        self._estimator.train(
            spec.input_fn, [*spec.hooks, *self._train_hooks], None, spec.max_steps, listeners
        )

    def run_role(self: Any) -> Any:
        if (options := options_of(self._estimator)).backend == "modern":
            importlib.import_module("tpu_compat.modern.cluster").from_environment(options)
        return run(self)

    executor._start_distributed_training, executor.run = start_training, run_role


def _engine(estimator: Any, mode: str, input_fn: Any, arguments: dict[str, Any]) -> Any:
    watch.requests += 1
    if interceptor := watch.interceptor:
        watch.interceptor = None
        interceptor(Request(estimator, mode, input_fn, arguments))
    options = options_of(estimator)
    log.once(f"running on the {options.backend} backend")
    home = "legacy.engine" if options.backend == "legacy" else "estimator.on_modern"
    return importlib.import_module(f"tpu_compat.{home}").Engine(estimator, options)


def _train(
    self: Any,
    input_fn: Any,
    hooks: Any = None,
    steps: Any = None,
    max_steps: Any = None,
    saving_listeners: Any = None,
) -> Any:
    given = dict(hooks=hooks, steps=steps, max_steps=max_steps, saving_listeners=saving_listeners)
    _engine(self, "train", input_fn, given).train(input_fn, **given)
    return self


def _evaluate(
    self: Any,
    input_fn: Any,
    steps: Any = None,
    hooks: Any = None,
    checkpoint_path: Any = None,
    name: Any = None,
) -> Any:
    given = dict(steps=steps, hooks=hooks, checkpoint_path=checkpoint_path, name=name)
    return _engine(self, "eval", input_fn, given).evaluate(input_fn, **given)


def _predict(
    self: Any,
    input_fn: Any,
    predict_keys: Any = None,
    hooks: Any = None,
    checkpoint_path: Any = None,
    yield_single_examples: bool = True,
) -> Iterator[Any]:
    given = dict(
        predict_keys=predict_keys,
        hooks=hooks,
        checkpoint_path=checkpoint_path,
        yield_single_examples=yield_single_examples,
    )
    yield from _engine(self, "infer", input_fn, given).predict(input_fn, **given)
