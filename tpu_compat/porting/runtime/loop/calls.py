"""Calls: what an Estimator's methods do, whichever library takes the steps."""

from __future__ import annotations

import argparse
import contextlib
import copy
import itertools
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from keras import ops

from tpu_compat.porting.runtime.loop.checkpoints import load_tf1_checkpoint, variables_of
from tpu_compat.porting.runtime.loop.exporting import new_export
from tpu_compat.porting.runtime.loop.speed import keep_freed_memory
from tpu_compat.porting.runtime.loop.stopping import Every, deferred_signals
from tpu_compat.types import Dataset, Nest, Tensor


def as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else float(value)


def checkpoints_at(first: int, every: int, last: int) -> list[int]:
    return [*range(first, last, every), last]


class RunConfig:
    """When to save and to report."""

    def __init__(
        self,
        save_checkpoints_steps: int | None = None,
        save_checkpoints_secs: float | None = None,
        keep_checkpoint_max: int | None = None,
        keep_checkpoint_every_n_hours: float | None = None,
        log_step_count_steps: int = 100,
        save_summary_steps: int | None = None,
    ) -> None:
        self.save_checkpoints_steps = save_checkpoints_steps
        self.save_checkpoints_secs = save_checkpoints_secs
        self.keep_checkpoint_max = keep_checkpoint_max
        self.keep_checkpoint_every_n_hours = keep_checkpoint_every_n_hours
        self.log_step_count_steps = log_step_count_steps
        self.save_summary_steps = save_summary_steps


class Calls:
    """A trainer and its model_dir, with the calls that an Estimator has. Run takes the steps.

    Attributes:
      evaluator: makes an Evaluator of the model.
      predictions: which of the model's outputs `predict` writes.
      learning_rate: a function of the global step, for TensorBoard.
      hooks: those that every training has.
      trains_once: whether the plan has one training, which --max_steps may then make longer.
    """

    nan_hint = ""

    def __init__(
        self,
        trainer: Any,
        checkpoints: Callable[..., Any],
        flags: argparse.Namespace,
        config: RunConfig,
        evaluator: Callable[..., Any] | None = None,
        predictions: Sequence[str] = (),
        learning_rate: Callable[[Tensor], Tensor] | None = None,
        hooks: Sequence[Any] = (),
        trains_once: bool = False,
    ) -> None:
        self.trainer, self.flags, self.config = trainer, flags, config
        self.evaluator, self.predictions, self.learning_rate = evaluator, predictions, learning_rate
        self.model_dir, self.hooks, self.trains_once = flags.model_dir, hooks, trains_once
        self.checkpoints = checkpoints(
            trainer,
            self.model_dir,
            config.keep_checkpoint_max,
            config.keep_checkpoint_every_n_hours,
        )
        start = self.checkpoints.start(flags)
        print(f"Starting from {start}, at global step {self.step}.", file=sys.stderr)
        keep_freed_memory()
        self.writers: dict[str, Any] = {}
        self.made: dict[Any, Any] = {}

    def batches(self, input_fn: Callable[[], Dataset]) -> Any:
        """The input of one training, as `steps` takes it."""
        raise NotImplementedError

    def steps(self, batches: Any, count: int, summarises: bool) -> tuple[int, float]:
        """Advance the global step by `count`. Gives the number of steps, and the last loss."""
        raise NotImplementedError

    def count(self, evaluator: Any, dataset: Dataset) -> None:
        """Have the evaluator count all batches."""
        raise NotImplementedError

    def predicted(
        self, dataset: Dataset, keys: Sequence[str], prepare: Callable[[Nest], Nest] | None
    ) -> Iterable[Nest]:
        """These outputs of the model, for each batch."""
        raise NotImplementedError

    def save_model(self, serving: Callable[[], Any], path: str) -> None:
        raise NotImplementedError

    def agreed(self, *values: Any) -> Sequence[Any]:
        """What a clock or a signal decides, as all processes of the run are to take it."""
        return values

    @property
    def step(self) -> int:
        return int(self.trainer.global_step.numpy())

    def first_step(self) -> int:
        """The global step from which a training counts its steps. Ask before it takes any."""
        return self.step

    def makes(self, kind: str) -> bool:
        is_wanted = self.flags.mode in (None, kind)
        return self.made.setdefault(kind, is_wanted)

    def writer(self, folder: str = "") -> Any:
        if folder not in self.writers:
            with tf.device("/job:localhost"):
                path = os.path.join(self.model_dir, folder)
                self.writers[folder] = tf.summary.create_file_writer(path)
        return self.writers[folder]

    def end_of(self, steps: int | None, max_steps: int | None) -> float:
        own = self.first_step() + steps if steps else max_steps or math.inf
        if self.flags.last_step is None:
            return own
        return self.flags.last_step if self.trains_once else min(own, self.flags.last_step)

    def train(
        self,
        input_fn: Callable[[], Dataset],
        steps: int | None = None,
        max_steps: int | None = None,
        hooks: Sequence[Any] = (),
        after_save: Callable[[], None] | None = None,
    ) -> None:
        """Take so many more `steps`, or go on to `max_steps`, or to the end of the input."""
        end, hooks, config = (
            self.end_of(steps, max_steps),
            [*copy.deepcopy(self.hooks), *hooks],
            self.config,
        )
        if not self.makes("train") or self.step >= end:
            return
        is_resumed = self.step > self.first_step()
        if is_resumed and self.agreed(any([each.should_stop(self) for each in hooks]))[0]:
            return
        batches, most = self.batches(input_fn), 1
        saving = Every(config.save_checkpoints_steps, config.save_checkpoints_secs)
        saving.mark(self.step)
        with deferred_signals() as signals:
            while True:
                began, due = time.monotonic(), [each.next_look(self) for each in hooks]
                taken, loss = self.advance(
                    batches, min(end, saving.step + saving.steps, *due), most
                )
                # A call of about a second leaves time to act on a signal.
                most = max(1, min(8 * most, 1000, int(taken / (time.monotonic() - began))))
                if math.isnan(loss):
                    raise FloatingPointError(f"The loss is NaN at step {self.step}.{self.nan_hint}")
                stops = any([each.should_stop(self) for each in hooks])
                most, stops, caught, saves = self.agreed(
                    most, stops, max(signals, default=0), saving.is_due(self.step)
                )
                is_over = not taken or self.step >= end or stops or caught
                if taken:
                    self.report(loss, is_over)
                if is_over:
                    break
                if saves:
                    saving.mark(self.step)
                    self.checkpoints.save(self.step)
                    if after_save:
                        after_save()
            self.checkpoints.save(self.step)
        if caught := self.agreed(max(signals, default=0))[0]:
            print(f"Saved step {self.step}, and stopped on a signal.", file=sys.stderr)
            sys.exit(128 + caught)

    def advance(self, batches: Any, end: float, most: int) -> tuple[int, float]:
        """One call of the loop, which ends where a summary or a log line is due."""
        step, summaries = self.step, self.config.save_summary_steps
        if summaries and step % summaries == 0:
            return self.steps(batches, 1, summarises=True)
        due = (n - step % n for n in (summaries, self.config.log_step_count_steps) if n)
        return self.steps(batches, max(1, int(min(most, end - step, *due))), summarises=False)

    def report(self, loss: float, is_last: object) -> None:
        if is_last or self.step % self.config.log_step_count_steps == 0:
            print(f"step {self.step}: loss {loss:.6g}")
            with self.writer().as_default(self.step):
                tf.summary.scalar("loss", loss)
                if self.learning_rate:
                    rate = self.learning_rate(ops.array(self.step, "int64"))
                    tf.summary.scalar("learning_rate", np.asarray(rate))

    @contextlib.contextmanager
    def serving_weights(self, checkpoint: int | str | None) -> Iterator[None]:
        """`checkpoint` is the step of an earlier one of this run, or a TF1 checkpoint's path."""
        variables = [] if checkpoint is None else variables_of(self.trainer).values()
        current = [(each, each.numpy()) for each in variables]
        if isinstance(checkpoint, str):
            load_tf1_checkpoint(self.trainer, checkpoint, whole=False)
        elif checkpoint is not None:
            self.checkpoints.read_step(checkpoint)
        with getattr(self.trainer, "averaged_weights", contextlib.nullcontext)():
            yield
        for variable, value in current:
            variable.assign(value)

    def once(self, kind: str, work: Callable[[], Any], *key: object) -> Any:
        """Where --mode or --max_steps leaves out the training, a loop would repeat its work."""
        key = (kind, self.step, *(getattr(each, "func", each) for each in key))
        if self.makes(kind) and key not in self.made:
            self.made[key] = work()
        return self.made.get(key)

    def evaluate(
        self,
        input_fn: Callable[[], Dataset],
        steps: int | None = None,
        name: str | None = None,
        checkpoint: int | str | None = None,
    ) -> dict[str, Any] | None:
        """The metrics of at most so many batches. They also go to eval/ or eval_NAME/."""
        steps = steps if self.flags.most_batches is None else self.flags.most_batches

        def work() -> dict[str, Any]:
            assert self.evaluator
            with self.serving_weights(checkpoint):
                evaluator, step = self.evaluator(self.trainer.model), self.step
                self.count(evaluator, input_fn().take(steps or -1))
                scores = {key: np.asarray(value)[()] for key, value in evaluator.results().items()}
            print(", ".join(f"{key} {value}" for key, value in scores.items()))
            self.record(f"eval_{name}" if name else "eval", scores, step)
            return {**scores, "global_step": step}

        return None if steps == 0 else self.once("eval", work, input_fn, steps, name, checkpoint)

    def record(self, folder: str, scores: dict[str, Any], step: int) -> None:
        with self.writer(folder).as_default(step):
            for key, value in scores.items():
                if np.ndim(value) == 0 and not isinstance(value, bytes):
                    tf.summary.scalar(key, value)
        self.writer(folder).flush()
        with tf.io.gfile.GFile(os.path.join(self.model_dir, folder, "scores.jsonl"), "a") as file:
            file.write(json.dumps({**scores, "global_step": step}, default=as_json) + "\n")

    def history(self, folder: str) -> list[dict[str, Any]]:
        """The results of each evaluation that went to this folder, those of earlier runs too."""
        path = os.path.join(self.model_dir, folder, "scores.jsonl")
        if not tf.io.gfile.exists(path):
            return []
        with tf.io.gfile.GFile(path) as file:
            return [json.loads(line) for line in file if line.endswith("\n")]

    def predict(
        self,
        input_fn: Callable[[], Dataset],
        keys: Sequence[str] | None = None,
        rows: int | None = None,
        file: str = "predictions.jsonl",
        prepare: Callable[[Nest], Nest] | None = None,
        checkpoint: int | str | None = None,
    ) -> str | None:
        """Write a line of JSON for each example, or for the first `rows`. Returns the path."""

        def examples() -> Iterator[dict[str, Any]]:
            for outputs in self.predicted(input_fn(), keys or self.predictions, prepare):
                columns = {key: np.asarray(value) for key, value in outputs.items()}
                if len(sizes := {each.shape[:1] for each in columns.values()}) > 1 or () in sizes:
                    yield columns  # not all have a row for each example
                else:
                    yield from (
                        dict(zip(columns, row, strict=True))
                        for row in zip(*columns.values(), strict=True)
                    )

        def work() -> str:
            path = os.path.join(self.model_dir, file)
            tf.io.gfile.makedirs(self.model_dir)
            with self.serving_weights(checkpoint), tf.io.gfile.GFile(f"{path}.part", "w") as lines:
                lines.write("")
                for each in itertools.islice(examples(), rows):
                    lines.write(json.dumps(each, default=as_json) + "\n")
            tf.io.gfile.rename(f"{path}.part", path, overwrite=True)
            return path

        return self.once("predict", work, file)

    def export(
        self,
        serving: Callable[[], Any],
        folder: str = "export",
        keep: int | None = None,
        checkpoint: int | str | None = None,
    ) -> str | None:
        """Write a SavedModel to FOLDER/TIMESTAMP, and return its path."""

        def save(path: str) -> None:
            with self.serving_weights(checkpoint):
                self.save_model(serving, path)

        base = os.path.join(self.model_dir, folder)
        return self.once("export", lambda: new_export(base, save, keep), serving, folder)

    def train_and_evaluate(
        self,
        train_input: Callable[[], Dataset],
        eval_input: Callable[[], Dataset],
        max_steps: int | None = None,
        hooks: Sequence[Any] = (),
        eval_steps: int | None = None,
        name: str | None = None,
        throttle_secs: float = 600,
        exporters: Sequence[Any] = (),
    ) -> None:
        """Evaluate and export at a checkpoint, if `throttle_secs` have passed, and at the end."""
        throttle, end = Every(secs=throttle_secs), self.end_of(None, max_steps)

        def judge() -> None:
            throttle.mark(self.step)
            scores = self.evaluate(eval_input, eval_steps, name)
            history = self.history(f"eval_{name}" if name else "eval")
            for each in exporters:
                if self.flags.mode or not scores or each.is_due(history, self.step >= end):
                    self.export(each.serving, os.path.join("export", each.name), each.keep)

        def after_save() -> None:
            if self.agreed(throttle.is_due(self.step))[0]:
                judge()

        self.train(train_input, None, max_steps, hooks, after_save)
        if throttle.step != self.step:
            judge()

    def finish(self) -> None:
        if self.flags.mode and not self.made.get(self.flags.mode):
            sys.exit(
                f"The original makes no {self.flags.mode} call. Add one to plan() in train.py."
            )
        if self.made.get("train"):
            tf.io.gfile.makedirs(self.model_dir)
            self.trainer.model.save_weights(os.path.join(self.model_dir, "final.weights.h5"))
        for writer in self.writers.values():
            writer.close()
