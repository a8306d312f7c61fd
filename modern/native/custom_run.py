"""A Task with a CustomLoop, made ready to step in the modern loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat import internals, patching, scopes
from tpu_compat.checkpoints import state
from tpu_compat.errors import UnsupportedError
from tpu_compat.graph import gradients
from tpu_compat.internals.keras import tf_variable
from tpu_compat.modern.native.metrics import Scored
from tpu_compat.modern.native.run import Impose, Pass, TaskRun
from tpu_compat.modern.step import StepOutput
from tpu_compat.optimizers.update import Update
from tpu_compat.task import custom_loop, keras_parts
from tpu_compat.task.definition import CustomLoop, Task
from tpu_compat.types import Dataset, Gradient, Nest, Tensor, Variable


class CustomRun(TaskRun):
    """The step is the task's own code. Its gradients are seen as its tapes hand them out."""

    def _build(self, checkpoint: str | None) -> None:
        assert self.task.loop is not None
        self._loop, self._match = self.task.loop, None
        with self.strategy.scope():
            self._built = built = custom_loop.build(self.task, self._seed, self.mode == "train")
            built.variables.setdefault(custom_loop.STEP, tf.Variable(0, False, dtype=tf.int64))
        self.model, self.weights, self.variables = built.model, built.weights, built.variables
        self.step_counter = self.variables[custom_loop.STEP]
        chosen = {id(weight) for weight in self.model.trainable_weights}
        self.trainable = {name: w for name, w in self.weights.items() if id(w) in chosen}
        self._earlier: list[Any] = getattr(built.trainer, "earlier_steps", list)()
        if self._earlier:
            self.dataset = _by_steps(self.dataset, len(self._earlier) + 1)
        vars(self)["update"] = _OwnUpdate(self._loop)
        if self.mode == "eval":
            self.scores = _OwnMetrics(self._loop, self.model)  # type: ignore[assignment]

    def open(self) -> None:
        if self.checkpoint:
            stored, average = state.shapes(self.checkpoint), "/ExponentialMovingAverage"
            serves = self.mode != "train" and self.task.averaged
            sources = {
                n: n + average if serves and n + average in stored else n for n in self.variables
            }
            values = state.read(self.checkpoint, sources.values())
            with scopes.eager():
                self.load({name: values[source] for name, source in sources.items()})

    def restore_own_start(self) -> int:
        """As a written port's train.py does. Returns the global step."""
        prefix = custom_loop.stored_start(self.task)
        self._built.trainer.checkpoint().read(prefix).expect_partial()
        return self.global_step()

    def load(self, values: Mapping[str, np.ndarray]) -> None:
        self._built.load(values)

    def training_step(self, batch: Nest, impose: Impose | None = None) -> Pass:
        for method, own_batch in zip(self._earlier, getattr(batch, "earlier", ())):
            method(*keras_parts.unpack(own_batch))
        names = {
            id(each): name for name, w in self.trainable.items() for each in (w, tf_variable(w))
        }
        taken: dict[str, Gradient] = {}
        outputs: list[Nest] = []

        def note(sources: Nest, found: Sequence[Gradient]) -> list[str]:
            keys = []
            for source, each in zip(tf.nest.flatten(sources), found):
                name = names.get(id(source), "") * (each is not None)
                keys.append(name and gradients.nth_name(name, taken))
            taken.update({key: each for key, each in zip(keys, found) if key})
            return keys

        def in_the_loss(
            take: Callable[..., Nest], ys: Nest, xs: Nest, *args: Any, **kwargs: Any
        ) -> Nest:
            """None is imposed on `tf.gradients`, whose result the tape differentiates again."""
            found = take(ys, xs, *args, **kwargs)
            note(xs, found)
            return found

        def gradient(
            take: Callable[..., Nest],
            tape: Any,
            target: Nest,
            sources: Nest,
            *args: Any,
            **kwargs: Any,
        ) -> Nest:
            result = take(tape, target, sources, *args, **kwargs)
            flat = tf.nest.flatten(result)
            keys = note(sources, flat)
            own = {key: each for key, each in zip(keys, flat) if key}
            given = impose(own) if impose and own else own
            return tf.nest.pack_sequence_as(
                result, [given.get(key, each) for key, each in zip(keys, flat)]
            )

        def call(run: Callable[..., Nest], model: Any, *args: Any, **kwargs: Any) -> Nest:
            result = run(model, *args, **kwargs)
            outputs.extend([result] * (model is self.model))
            return result

        with (
            patching.intercepted(tf.GradientTape, "gradient", gradient),
            internals.graphs.intercept_gradients(in_the_loss),
            patching.intercepted(type(self.model), "__call__", call),
        ):
            loss = self._built.trainer.train_step(*keras_parts.unpack(batch))
        penalty = sum(map(tf.reduce_sum, self.model.losses), tf.zeros([]))
        return Pass(outputs[0] if outputs else {}, None, loss, loss, penalty, taken)

    def predict_step(self, batch: Nest) -> Nest:
        outputs = self.model(keras_parts.unpack(batch)[0], training=False)
        keys = self._loop.predictions
        return keras_parts.named_outputs({key: outputs[key] for key in keys} if keys else outputs)

    def evaluation_step(self, batch: Nest) -> StepOutput:
        features, labels = keras_parts.unpack(batch)
        outputs = self.scores.evaluator.forward(features, labels)  # type: ignore[attr-defined]
        unused = tf.zeros([])
        return StepOutput(
            unused, Scored(unused, () if labels is None else labels, outputs, features)
        )


def _by_steps(dataset: Dataset, count: int) -> Dataset:
    """So many batches at a time. They may differ in their shapes."""

    def joined(*parts: Nest) -> keras_parts.StepBatches:
        window = tf.data.Dataset.zip(parts if parts[1:] else parts[0])
        batches = [window.skip(at).take(1).get_single_element() for at in range(count)]
        return keras_parts.StepBatches(tuple(batches[:-1]), batches[-1])

    return dataset.window(count, drop_remainder=True).map(joined)


def run_class(task: Task) -> type[TaskRun]:
    return CustomRun if task.loop else TaskRun


class _OwnUpdate(Update):
    """What can be said of an update that is the trainer's own code."""

    def __init__(self, loop: CustomLoop) -> None:
        self._schedule = loop.learning_rate
        self.state: dict[str, Variable] = {}

    def rate(self, step: Tensor) -> Tensor | None:
        return self._schedule and self._schedule(step)


class _OwnMetrics:
    """The evaluator, kept on the host and updated with the rows of all replicas."""

    def __init__(self, loop: CustomLoop, model: Any) -> None:
        if loop.evaluator is None:
            raise UnsupportedError("This needs an evaluator, and the CustomLoop has none.")
        self.evaluator = loop.evaluator(model)

    def update(self, replicas: Sequence[Scored]) -> None:
        def joined(*parts: Tensor) -> Tensor:
            return parts[0] if len(parts) == 1 or parts[0].shape.rank == 0 else tf.concat(parts, 0)

        labels, outputs, features = tf.nest.map_structure(joined, *(each[1:] for each in replicas))
        self.evaluator.update(features, labels if tf.nest.flatten(labels) else None, outputs)

    def results(self) -> dict[str, Nest]:
        return {name: value.numpy() for name, value in self.evaluator.results().items()}
