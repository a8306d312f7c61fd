"""Serves an estimator's train, evaluate and predict with the modern backend."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tpu_compat import internals, log, modern
from tpu_compat.capture.for_modern import capture
from tpu_compat.capture.inputs import CalledInput
from tpu_compat.capture.notes import EstimatorNotes
from tpu_compat.capture.tpu_use import runs_on_tpu
from tpu_compat.checkpoints import state
from tpu_compat.frontend import placement, predict_cache
from tpu_compat.graph.captured import CapturedGraph
from tpu_compat.internals import estimator_lib
from tpu_compat.options import Options, check_length, whole_steps
from tpu_compat.types import Estimator, Hook, InputFn, Listener, Nest, Strategy, StrPath


def capture_training(
    estimator: Estimator, input_fn: InputFn, strategy: Strategy, warm_start: bool
) -> CapturedGraph:
    """The graph that train() runs under `strategy`. Parity must judge the same one."""
    context = modern.strategies.input_context(strategy)
    build = functools.partial(capture, estimator, input_fn, "train", warm_start, context)
    captured = build(strategy.num_replicas_in_sync)
    if apart := modern.left_apart(captured):
        log.once(
            f"replicas would write different values to {apart[0].name}, which TF 1.15 "
            "refuses. Their gradients are averaged before any clipping instead, and the "
            "first replica's variables are kept. For Estimator's own arithmetic, call a "
            "stock apply_gradients outside any cond, or give the variable an aggregation.",
            logging.WARNING,
        )
        captured = build()
    return captured


class ModernBackend:
    """One call of an estimator: captures its model_fn, and hands that to modern's engine."""

    def __init__(self, estimator: Estimator, options: Options) -> None:
        self._estimator = estimator
        self._options = options
        self._jit = options.jit or False

    def train(
        self,
        input_fn: InputFn,
        hooks: Sequence[Hook] | None,
        steps: int | None,
        max_steps: int | None,
        saving_listeners: Sequence[Listener] | None,
    ) -> None:
        estimator = self._estimator
        if (role := estimator.config.task_type) in ("evaluator", "ps"):
            raise ValueError(
                f"Train has been called wrong configuration: this task is the {role}. Please use "
                "tf.estimator.train_and_evaluate, which gives each task its own work."
            )
        check_length(steps, max_steps)
        checked = estimator_lib.estimator._check_hooks_type(hooks)
        listeners = estimator_lib.estimator._check_listeners_type(saving_listeners)
        strategy = placement.strategy_for(estimator, "train", self._options)

        def make_run(checkpoint: str | None) -> modern.GraphRun:
            estimator._convert_train_steps_to_hooks(steps, max_steps)  # for its checks
            captured = capture_training(estimator, input_fn, strategy, not checkpoint)
            return modern.GraphRun(
                captured,
                strategy,
                self._jit,
                checkpoint,
                hooks=checked,
                listeners=listeners,
                most_steps=whole_steps(steps or max_steps),
            )

        modern.train(make_run, strategy, self._train_config(steps, max_steps))

    def evaluate(
        self,
        input_fn: InputFn,
        steps: int | None,
        hooks: Sequence[Hook] | None,
        checkpoint_path: StrPath | None,
        name: str | None,
    ) -> dict[str, Nest]:
        estimator = self._estimator
        checked = estimator_lib.estimator._check_hooks_type(hooks)
        strategy = placement.strategy_for(estimator, "eval", self._options)
        estimator._convert_eval_steps_to_hooks(steps)  # for its checks
        steps = whole_steps(steps)
        checkpoint = state.to_restore(checkpoint_path, estimator.model_dir)
        captured = capture(estimator, input_fn, "eval", warm_start=checkpoint is None)
        run = modern.GraphRun(
            captured, strategy, self._jit, checkpoint, hooks=checked, most_steps=steps
        )
        metrics = modern.evaluate(run, steps)
        with internals.context.graph_mode():
            folder, step = estimator.eval_dir(name), metrics["global_step"]
            modern.event_file.writer_for(folder)  # Estimator's functions then find it
            estimator_lib.estimator._write_dict_to_summary(folder, metrics, step)
            if checkpoint:
                estimator_lib.estimator._write_checkpoint_path_to_summary(folder, checkpoint, step)
        return metrics

    def predict(
        self,
        input_fn: InputFn,
        predict_keys: Sequence[str] | None,
        hooks: Sequence[Hook] | None,
        checkpoint_path: StrPath | None,
        yield_single_examples: bool,
    ) -> Iterator[Nest]:
        estimator = self._estimator
        checked = estimator_lib.estimator._check_hooks_type(hooks)
        strategy = placement.strategy_for(estimator, "infer", self._options)
        checkpoint = state.to_restore(checkpoint_path, estimator.model_dir)
        for batch in self._predictions(input_fn, predict_keys, checked, strategy, checkpoint):
            if not yield_single_examples:
                yield batch
            elif not isinstance(batch, dict):
                yield from batch
            else:
                for row in range(estimator._extract_batch_length(batch)):
                    yield {key: values[row] for key, values in batch.items()}

    def _predictions(
        self,
        input_fn: InputFn,
        keys: Sequence[str] | None,
        hooks: Sequence[Hook],
        strategy: Strategy,
        checkpoint: str | None,
    ) -> Iterator[Nest]:
        estimator, jit = self._estimator, self._jit

        def capture_from(source: InputFn | CalledInput) -> CapturedGraph:
            captured = capture(estimator, source, "infer", warm_start=checkpoint is None)
            captured.predictions = estimator._extract_keys(captured.predictions, keys)
            return captured

        return predict_cache.predictions(
            estimator,
            input_fn,
            capture_from,
            lambda captured: modern.GraphRun(captured, strategy, jit, checkpoint, hooks=hooks),
            None
            if hooks or modern.connection.remote_tasks(strategy)
            else predict_cache.version_of(checkpoint, strategy, jit, keys and [*keys]),
            trusted=bool(self._options.reuse_model),
        )

    def _train_config(self, steps: int | None, max_steps: int | None) -> modern.TrainConfig:
        estimator, config = self._estimator, self._estimator._config
        log_every, batch_size = config.log_step_count_steps, None
        for_tpu = runs_on_tpu(estimator, "train")
        steps_per_call = modern.StepsPerCall(EstimatorNotes.of(estimator).steps_per_call)
        if hasattr(estimator, "_ctx"):
            # TPUEstimator hides the cadence from its RunConfig, and keeps it in loops.
            log_every, batch_size = estimator._log_every_n_steps, estimator._ctx._train_batch_size
            loop = estimator._iterations_per_training_loop
            if estimator._log_every_n_secs is not None:
                log_every = 1 if for_tpu else 100
            if loop.unit == "count":
                log_every = log_every and log_every * loop.value
            if for_tpu:
                length = {"steps" if loop.unit == "count" else "seconds": loop.value}
                steps_per_call = modern.StepsPerCall(**length, fixed=True)
        return modern.TrainConfig(
            model_dir=tf.compat.as_str(os.fspath(estimator.model_dir)),
            steps=steps,
            max_steps=max_steps,
            save_checkpoints_steps=config.save_checkpoints_steps,
            save_checkpoints_secs=config.save_checkpoints_secs,
            keep_checkpoint_max=config.keep_checkpoint_max,
            keep_checkpoint_every_n_hours=config.keep_checkpoint_every_n_hours,
            save_graph=config.checkpoint_save_graph_def,
            save_summary_steps=config.save_summary_steps,
            log_step_count_steps=log_every,
            batch_size=batch_size,
            steps_per_call=steps_per_call,
            is_chief=config.is_chief,
        )
