"""Run, which takes an Estimator's steps on TensorFlow."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tpu_compat.porting.runtime.loop.calls import Calls, RunConfig
from tpu_compat.porting.runtime.loop.checkpoints import Checkpoints, variables_of
from tpu_compat.porting.runtime.loop.devices import (
    Forward,
    distributed,
    draw_apart,
    features_and_labels,
    settle_replicas,
)
from tpu_compat.porting.runtime.loop.speed import faster_step
from tpu_compat.types import Dataset, Nest, Strategy, Tensor


def training_loop(strategy: Strategy, trainer: Any, compiles: bool = False) -> Callable[..., Any]:
    """A function that advances the global step by `count`. It gives its steps and last loss.

    With `compiles`, XLA takes a step on one CPU that gains by it.
    """
    is_one_cpu = strategy is tf.distribute.get_strategy() and not tf.config.get_visible_devices(
        "GPU"
    )

    def step() -> Tensor:
        return tf.cast(trainer.global_step, tf.int64)

    def run(method: Callable[..., Any], batch: Any, spec: Nest) -> Any:
        given = features_and_labels(with_static_shapes(batch.get_value(), spec))
        with tf.name_scope(""):  # or the tag of each summary would begin with "while/"
            if compiles and is_one_cpu:
                return faster_step(method, *given)
            return strategy.run(method, given)

    @tf.function
    def take_steps(batches: Any, count: Tensor) -> tuple[Tensor, Tensor]:
        taken, loss, end = 0, tf.constant(0.0), step() + tf.cast(count, tf.int64)
        for _ in tf.range(count):
            for method in getattr(trainer, "earlier_steps", list)():
                batch = batches.get_next_as_optional()
                if batch.has_value():
                    run(method, batch, batches.element_spec)
            batch = batches.get_next_as_optional()
            if not batch.has_value():
                break
            losses = run(trainer.train_step, batch, batches.element_spec)
            mean = tf.reduce_mean(strategy.experimental_local_results(losses))
            taken, loss = taken + 1, tf.cast(mean, tf.float32)
            if step() >= end or tf.math.is_nan(loss):
                break
        return taken, loss

    return take_steps


def with_static_shapes(batch: Nest, spec: Nest) -> Nest:
    """A TPU needs them, and get_next_as_optional forgets the batch's size."""
    for tensor, known in zip(*(tf.nest.flatten(x, True) for x in (batch, spec)), strict=True):
        if isinstance(tensor, tf.Tensor):
            tensor.set_shape(known.shape)
    return batch


class Run(Calls):
    """An Estimator's calls under a tf.distribute strategy. Further options are those of Calls.

    Attributes:
      take_steps: what training_loop gives.
      uneven: for a batch that the replicas cannot share evenly; see `distributed`. With "cut", the
        replicas take the steps of one device, and otherwise those of a TPU's cores.
    """

    nan_hint = " Under XLA, a label that is out of range gives that too. --no_jit would name it."

    def __init__(
        self,
        strategy: Strategy,
        trainer: Any,
        take_steps: Callable[..., Any],
        flags: argparse.Namespace,
        config: RunConfig,
        uneven: str = "cut",
        **options: Any,
    ) -> None:
        super().__init__(trainer, Checkpoints, flags, config, **options)
        self.strategy, self.take_steps, self.uneven = strategy, take_steps, uneven
        draw_apart(strategy, trainer.model)
        self.summarising_step = training_loop(strategy, trainer)
        with tf.device("/job:localhost"):
            self.summary_step = tf.Variable(0, dtype=tf.int64)

    def batches(self, input_fn: Callable[[], Dataset]) -> Any:
        self.require_same_steps(input_fn)
        return iter(distributed(self.strategy, input_fn, self.uneven))

    def steps(self, batches: Any, count: int, summarises: bool) -> tuple[int, float]:
        if summarises:
            self.summary_step.assign(self.step + 1)
            with self.writer().as_default(self.summary_step):
                taken, loss = self.summarising_step(batches, tf.constant(count))
        else:
            taken, loss = self.take_steps(batches, tf.constant(count))
        return int(taken), float(loss)

    def require_same_steps(self, input_fn: Callable[[], Dataset]) -> None:
        if self.strategy.num_replicas_in_sync > 1 and self.uneven == "cut":
            assert self.evaluator
            dataset, forward = input_fn(), self.evaluator(self.trainer.model).forward
            if not Forward(self.strategy, forward, dataset.element_spec).check(next(iter(dataset))):
                sys.exit(
                    "The model gives other results on a part of a batch, so it needs one replica."
                )

    def outputs(
        self, function: Callable[..., Nest], dataset: Dataset
    ) -> Iterator[tuple[Nest, Nest]]:
        """Each batch, with `function(features, labels)` of it."""
        forward = Forward(self.strategy, function, dataset.element_spec)
        for at, batch in enumerate(dataset):
            if not at and self.uneven == "cut":
                forward.check(batch)
            yield batch, forward(batch)

    @contextlib.contextmanager
    def serving_weights(self, checkpoint: int | str | None) -> Iterator[None]:
        settle_replicas(self.strategy, self.trainer.model, variables_of(self.trainer).values())
        with super().serving_weights(checkpoint):
            yield

    def count(self, evaluator: Any, dataset: Dataset) -> None:
        update = tf.function(evaluator.update, reduce_retracing=True)
        for batch, outputs in self.outputs(evaluator.forward, dataset):
            update(*features_and_labels(batch), outputs)

    def predicted(
        self, dataset: Dataset, keys: Sequence[str], prepare: Callable[[Nest], Nest] | None
    ) -> Iterator[Nest]:
        def predictions(features: Nest, labels: Nest) -> Nest:
            outputs = self.trainer.model(prepare(features) if prepare else features, training=False)
            return {key: outputs[key] for key in keys}

        return (outputs for _, outputs in self.outputs(predictions, dataset))

    def save_model(self, serving: Callable[[], Any], path: str) -> None:
        serving().save(self.trainer.model, path)
