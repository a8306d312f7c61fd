"""Trainer: runs a Task on either backend."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat import devices, log, modern, scopes, storage
from tpu_compat.checkpoints import state
from tpu_compat.frontend import dispatch
from tpu_compat.options import Options, check_length
from tpu_compat.task import keras_parts
from tpu_compat.task.definition import Task
from tpu_compat.task.model_fns import as_input_fn
from tpu_compat.types import Estimator, InputFn, Jit, Nest, Strategy, StrPath


class Trainer:
    """Trains, evaluates and predicts a Task. Either backend can go on from the other's model_dir.

    Args:
      backend, replicas, strategy, jit: as for tpu_compat.Estimator.
      reuse_model: likewise. It has no effect on a native Task, and a warning says so.
      tpu: a TPU's name, its grpc:// address, or "local". Default: this machine's, if it has one
        and neither replicas nor strategy is given.
      model_dir: where checkpoints and event files go. Default: a new temporary folder.
      seed: for initial weights, and for the random ops of TF1 graphs.
      iterations_per_loop: the steps in one call to a TPU, or to several replicas.
      save_checkpoints_steps, save_checkpoints_secs, keep_checkpoint_max, save_summary_steps,
        log_step_count_steps: as in RunConfig. With neither cadence, it saves every 600 seconds.
    """

    def __init__(
        self,
        task: Task,
        backend: str | None = None,
        model_dir: StrPath | None = None,
        *,
        replicas: int | None = None,
        strategy: Strategy | None = None,
        tpu: str | None = None,
        jit: Jit | None = None,
        reuse_model: bool | None = None,
        seed: int | None = None,
        iterations_per_loop: int = 100,
        save_checkpoints_steps: int | None = None,
        save_checkpoints_secs: float | None = None,
        keep_checkpoint_max: int = 5,
        save_summary_steps: int | None = 100,
        log_step_count_steps: int | None = 100,
    ) -> None:
        if not isinstance(task, Task):
            raise TypeError(f"Trainer needs a Task, got {task!r}. See Task.from_model_fn.")
        if save_checkpoints_steps and save_checkpoints_secs:
            raise ValueError("Give either save_checkpoints_steps or save_checkpoints_secs.")
        self.task = task
        self.model_dir = os.fspath(model_dir) if model_dir else tempfile.mkdtemp()
        self._options = Options(backend, replicas, strategy, jit, reuse_model)
        self._tpu = tpu
        self._kept: tuple[Task, str, Estimator] | None = None
        self._seed = seed
        self._iterations = iterations_per_loop
        self._cadence: dict[str, Any] = dict(
            save_checkpoints_steps=save_checkpoints_steps,
            save_checkpoints_secs=None if save_checkpoints_steps else save_checkpoints_secs or 600,
            keep_checkpoint_max=keep_checkpoint_max,
            save_summary_steps=save_summary_steps,
            log_step_count_steps=log_step_count_steps,
        )
        if (count := self._options.resolved().replicas or 1) > 1:
            devices.reserve(count)

    def train(self, steps: int | None = None, max_steps: int | None = None) -> Trainer:
        """`steps` more steps, or up to `max_steps`, or else until the input ends."""
        check_length(steps, max_steps)
        if not self._is_native():
            self._estimator().train(self._input_fn(None), steps=steps, max_steps=max_steps)
            return self
        strategy = self._strategy()
        fixed = modern.strategies.is_tpu(strategy) or modern.strategies.is_multi_worker(strategy)
        config = modern.TrainConfig(
            self.model_dir,
            steps,
            max_steps,
            batch_size=self.task.batch_size,
            steps_per_call=modern.StepsPerCall(self._iterations if fixed else None, fixed=fixed),
            **self._cadence,
        )
        with scopes.eager(), storage.advising_on_schemes():
            modern.train(
                lambda checkpoint: self._run("train", None, checkpoint, steps or max_steps),
                strategy,
                config,
            )
        return self

    def evaluate(
        self,
        steps: int | None = None,
        *,
        input_fn: InputFn | None = None,
        checkpoint_path: StrPath | None = None,
        name: str | None = None,
    ) -> dict[str, Nest]:
        """The metrics, `global_step`, and `loss`: the unweighted mean of the batches' losses."""
        check_length(steps, None)
        if steps is None:
            self._refuse_endless(input_fn)
        if not self._is_native():
            path = state.locate(checkpoint_path) if checkpoint_path else None
            return self._estimator(path).evaluate(self._input_fn(input_fn), steps, None, path, name)
        folder = os.path.join(self.model_dir, f"eval_{name}" if name else "eval")
        with scopes.eager():
            run = self._run(
                "eval", input_fn, state.to_restore(checkpoint_path, self.model_dir), steps
            )
            metrics = modern.evaluate(run, steps)
        modern.write_metrics(folder, metrics)
        return metrics

    def predict(
        self, *, input_fn: InputFn | None = None, checkpoint_path: StrPath | None = None
    ) -> Iterator[Nest]:
        """Yield the model's outputs for one example after another."""
        if not self._is_native():
            path = state.locate(checkpoint_path) if checkpoint_path else None
            for example in self._predictor(path).predict(
                self._input_fn(input_fn), checkpoint_path=path
            ):
                yield example.get("", example) if isinstance(example, dict) else example
            return
        if self._options.resolved().reuse_model:
            log.once(
                "reuse_model has no effect on a native Task: each predict builds its model anew.",
                logging.WARNING,
            )
        with scopes.eager():
            run = self._run("infer", input_fn, state.to_restore(checkpoint_path, self.model_dir))
        for batch in modern.predict(run):
            if isinstance(batch, dict):
                yield from (dict(zip(batch, row)) for row in zip(*batch.values()))
            else:
                yield from batch

    def latest_checkpoint(self) -> str | None:
        return state.latest(self.model_dir)

    def get_variable_names(self) -> list[str]:
        return sorted(state.shapes(state.locate(self.model_dir)))

    def get_variable_value(self, name: str) -> np.ndarray:
        return state.read(state.locate(self.model_dir), [name])[name]

    def _is_native(self) -> bool:
        return self.task.model_fn is None and self._options.resolved().backend == "modern"

    def _strategy(self) -> Strategy:
        options = modern.tpu.with_tpu(self._options, self._tpu).resolved()
        dispatch.announce(options)
        return modern.connection.ensure(modern.strategies.choose(options))

    def _run(
        self, mode: str, input_fn: InputFn | None, checkpoint: str | None, steps: int | None = None
    ) -> modern.TaskRun:
        strategy, jit = self._strategy(), self._options.resolved().jit or False
        if mode != "train" and modern.strategies.is_multi_worker(strategy):
            strategy = modern.strategies.local()
        dataset = keras_parts.load_dataset(self.task, mode, input_fn)
        return modern.run_class(self.task)(
            self.task, dataset, mode, strategy, jit, checkpoint, self._seed, steps
        )

    def _estimator(self, checkpoint: str | None = None) -> Estimator:
        # Importing it loads Estimator, which a native Task on modern does without.
        from tpu_compat.frontend.task_estimator import as_estimator

        return as_estimator(
            self.task,
            modern.tpu.with_tpu(self._options, self._tpu),
            checkpoint or state.latest(self.model_dir),
            self._iterations,
            model_dir=self.model_dir,
            tf_random_seed=self._seed,
            **self._cadence,
        )

    def _predictor(self, checkpoint: str | None) -> Estimator:
        """A loaded model stays with its estimator, so under reuse_model that is kept."""
        if self.task.model_fn is None or not self._options.resolved().reuse_model:
            return self._estimator(checkpoint)
        if self._kept is None or self._kept[:2] != (self.task, self.model_dir):
            self._kept = self.task, self.model_dir, self._estimator(checkpoint)
        return self._kept[2]

    def _input_fn(self, other: InputFn | None) -> InputFn:
        return as_input_fn(other or self.task.input_fn)

    def _refuse_endless(self, input_fn: InputFn | None) -> None:
        try:
            with scopes.eager():
                size = int(keras_parts.load_dataset(self.task, "eval", input_fn).cardinality())
        except Exception:
            return  # an input_fn for TF1 graphs only; the run itself reports real errors
        if size == tf.data.INFINITE_CARDINALITY:
            raise ValueError("The input repeats forever, so evaluate() would too. Pass steps=.")
