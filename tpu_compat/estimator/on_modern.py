"""Serves an estimator's train, evaluate and predict with the modern backend."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tpu_compat import internals, log
from tpu_compat.checkpoints import state
from tpu_compat.estimator import loaded, placement
from tpu_compat.estimator.capture import capture
from tpu_compat.modern import feeding, graph_engine, strategies
from tpu_compat.modern.controller import Pace
from tpu_compat.modern.graph_run import GraphRun
from tpu_compat.modern.training import Schedule, claimed
from tpu_compat.options import Options, check_length


class Engine:
    def __init__(self, estimator: Any, options: Options) -> None:
        self._estimator = estimator
        self._options = options

    def train(
        self, input_fn: Any, hooks: Any, steps: Any, max_steps: Any, saving_listeners: Any
    ) -> None:
        estimator = self._estimator
        check_length(steps, max_steps)
        hooks = internals.estimator._check_hooks_type(hooks)
        listeners = internals.estimator._check_listeners_type(saving_listeners)
        strategy = placement.strategy_for(estimator, "train", self._options)
        with claimed(estimator.model_dir, strategy):
            checkpoint = state.latest(estimator.model_dir)
            if max_steps is not None and max_steps <= state.global_step(checkpoint):
                log.logger.info(f"{checkpoint} has already reached max_steps={max_steps}.")
                return
            estimator._convert_train_steps_to_hooks(steps, max_steps)  # for its checks
            captured = capture(
                estimator, input_fn, "train", checkpoint is None, strategies.input_context(strategy)
            )
            schedule = self._schedule(steps, max_steps, captured.for_tpu)
            if strategies.is_multi_worker(strategy) and schedule.pace.steps is None:
                # All tasks must end their calls at the same steps, whatever their clocks say.
                schedule = dataclasses.replace(schedule, pace=Pace(1, fixed=True))
            graph_engine.train(captured, strategy, self._options.jit, schedule, hooks, listeners)

    def evaluate(
        self, input_fn: Any, steps: Any, hooks: Any, checkpoint_path: Any, name: Any
    ) -> dict[str, Any]:
        estimator = self._estimator
        hooks = internals.estimator._check_hooks_type(hooks)
        strategy = placement.strategy_for(estimator, "eval", self._options)
        estimator._convert_eval_steps_to_hooks(steps)  # for its checks
        checkpoint = state.to_restore(checkpoint_path, estimator.model_dir)
        captured = capture(estimator, input_fn, "eval", warm_start=checkpoint is None)
        found = graph_engine.evaluate(
            captured, strategy, self._options.jit, checkpoint, steps, hooks
        )
        with internals.context.graph_mode():
            folder, step = estimator.eval_dir(name), found["global_step"]
            internals.estimator._write_dict_to_summary(folder, found, step)
            if checkpoint:
                internals.estimator._write_checkpoint_path_to_summary(folder, checkpoint, step)
        return found

    def predict(
        self,
        input_fn: Any,
        predict_keys: Any,
        hooks: Any,
        checkpoint_path: Any,
        yield_single_examples: bool,
    ) -> Iterator[Any]:
        estimator = self._estimator
        hooks = internals.estimator._check_hooks_type(hooks)
        strategy = placement.strategy_for(estimator, "infer", self._options)
        checkpoint = state.to_restore(checkpoint_path, estimator.model_dir)
        for batch in self._predictions(input_fn, predict_keys, hooks, strategy, checkpoint):
            if not yield_single_examples:
                yield batch
            elif not isinstance(batch, dict):
                yield from batch
            else:
                for row in range(estimator._extract_batch_length(batch)):
                    yield {key: values[row] for key, values in batch.items()}

    def _predictions(
        self, input_fn: Any, keys: Any, hooks: Any, strategy: Any, checkpoint: str | None
    ) -> Iterator[Any]:
        estimator, jit = self._estimator, self._options.jit or False
        version = None if hooks else loaded.version_of(checkpoint, strategy, jit, keys and [*keys])
        if model := loaded.find(estimator, version):
            input_fn = loaded.call_input_fn(estimator, model, input_fn)
            with loaded.batches_for(estimator, model, input_fn) as batches:
                if batches is not None:
                    yield from graph_engine.predict_from(model.run, batches)
                    return
        captured = capture(estimator, input_fn, "infer", warm_start=checkpoint is None)
        captured.predictions = estimator._extract_keys(captured.predictions, keys)
        if version is None or not loaded.can_keep(captured):
            yield from graph_engine.predict(captured, strategy, jit, checkpoint, hooks)
            return
        run = GraphRun(captured, strategy, jit)
        run.open(checkpoint)
        loaded.keep(estimator, version, run)
        yield from graph_engine.predict_from(run, feeding.flat_batches(run.dataset(0)))

    def _schedule(self, steps: Any, max_steps: Any, for_tpu: bool) -> Schedule:
        estimator, config = self._estimator, self._estimator._config
        log_every, batch_size = config.log_step_count_steps, None
        steps_per_call = getattr(estimator, "_tpu_compat_steps_per_call", None)
        pace = Pace(steps_per_call)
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
                pace = Pace(**length, fixed=True)
        return Schedule(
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
            pace=pace,
        )
