"""A native Task, made ready to step in the modern loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat.checkpoints import keras_weights, state
from tpu_compat.checkpoints.keras_weights import is_keras_3, tf_variable
from tpu_compat.errors import CheckpointError
from tpu_compat.graph.walk import Tensor
from tpu_compat.modern import predicting, stacking, strategies
from tpu_compat.modern.controller import Call
from tpu_compat.modern.feeding import DatasetFeed, Feed
from tpu_compat.modern.loop import Loop, Program
from tpu_compat.modern.stacked_loop import make_loop
from tpu_compat.modern.v1_rule import V1Rule
from tpu_compat.task import native
from tpu_compat.task.definition import Task
from tpu_compat.task.keras_rule import MOMENTUM, VELOCITY, KerasRule


class TaskRun:
    """Construct and use it in eager mode."""

    def __init__(
        self,
        task: Task,
        dataset: Any,
        mode: str,
        strategy: Any,
        jit: bool | str,
        checkpoint: str | None = None,
        seed: int | None = None,
        most_steps: int | None = None,
    ) -> None:
        self.task, self.dataset, self.mode, self.strategy = task, dataset, mode, strategy
        self.jit, self._most_steps = jit, most_steps
        with strategy.scope():
            self.model = native.build_model(task, native.unpack(dataset.element_spec)[0], seed)
            self.step_counter = tf.Variable(0, False, dtype=tf.int64, name="global_step")
            self.weights = keras_weights.stored_names(self.model, checkpoint, task.mapping)
            chosen = {id(weight) for weight in self.model.trainable_weights}
            self.trainable = {name: w for name, w in self.weights.items() if id(w) in chosen}
            self.rule: Any = self._build_rule() if mode == "train" else None
        self.variables = {name: tf_variable(weight) for name, weight in self.weights.items()}
        self.variables.update(self.rule.state if self.rule else {}, global_step=self.step_counter)
        self.metrics = _Metrics(task) if mode == "eval" else None
        if checkpoint:
            self._restore(checkpoint)

    def global_step(self) -> int:
        return int(strategies.copies(self.step_counter)[0].numpy())

    def read(self, name: str) -> Tensor:
        return strategies.copies(self.variables[name])[0].read_value()

    def load(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            keras_weights.assign(self.variables[name], value)
        if isinstance(self.rule, KerasRule):
            keras_weights.assign(self.rule.iterations, self.global_step())

    def trainable_values(self) -> Mapping[str, Tensor]:
        return {name: self.read(name) for name in self.trainable}

    def write_checkpoint(self, prefix: str, with_graph: bool) -> None:
        state.write(prefix, {name: self.read(name) for name in self.variables})

    def advance(self, call: Call) -> None:
        outcome = self.loop.run(call.count, call.stop_at)
        call.steps, call.loss = outcome.steps, outcome.loss
        self.loop.settle()

    @functools.cached_property
    def loop(self) -> Loop:
        if metrics := self.metrics:
            program = Program(
                "evaluate", self.evaluation_step, lambda sent, _: metrics.update(sent)
            )
        else:
            step = strategies.copies(self.step_counter)[0]
            program = Program(
                "train",
                lambda batch: (self.training_step(batch)["loss"], ()),
                global_step=None if strategies.is_tpu(self.strategy) else step.read_value,
                diverging=[self.variables[n] for n in self.weights if n not in self.trainable],
            )
        return make_loop(self.strategy, program, self.feed, self.jit, self.dataset.element_spec)

    @functools.cached_property
    def feed(self) -> Feed:
        dataset = self.dataset
        single = DatasetFeed.split(self.strategy, lambda: dataset)
        nodes = stacking.nodes_in(dataset)
        return stacking.feed_for(
            self.strategy, dataset.element_spec, single, lambda: dataset, nodes, self._most_steps
        )

    def way(self, batch: Any) -> str:
        """How much of the step on `batch` jit="auto" gives to XLA."""
        if self.mode == "infer":
            return predicting.way_for(self.strategy, self.jit, self.dataset.element_spec)
        return self.loop.way(batch)

    def forward(self, batch: Any, training: bool) -> dict[str, Any]:
        """On a replica. The `objective`s of all replicas add up to the `loss` of the whole batch."""
        features, labels = native.unpack(batch)
        outputs = native.call_model(self.task, self.model, features, training)
        labels = native.labels_of(self.task, features, labels)
        values = native.loss_values(self.task, labels, outputs)
        penalty = sum(
            (tf.cast(tf.reduce_sum(term), values.dtype) for term in self.model.losses),
            tf.zeros([], values.dtype),
        )
        replicas = self.strategy.num_replicas_in_sync
        if replicas == 1:
            loss = objective = tf.reduce_mean(values) + penalty
        else:
            objective = self._share_of_mean(values, batch) + penalty / replicas
            loss = strategies.sum_over_replicas(tf.stop_gradient(objective))
        return dict(outputs=outputs, labels=labels, objective=objective, loss=loss, penalty=penalty)

    def training_step(
        self, batch: Any, impose: Callable[[list[Any]], list[Any]] | None = None
    ) -> dict[str, Any]:
        """On a replica. `impose` may replace the gradients before the update."""
        with tf.GradientTape() as tape:
            found = self.forward(batch, training=True)
        gradients = tape.gradient(found["objective"], [self.variables[n] for n in self.trainable])
        if all(gradient is None for gradient in gradients):
            raise ValueError("The loss does not depend on any trainable weight of the model.")
        self.rule.apply(impose(gradients) if impose else gradients)
        one = tf.ones([], tf.int64)
        tf.raw_ops.AssignAddVariableOp(resource=self.step_counter.handle, value=one)
        return dict(found, gradients=gradients)

    def predict_step(self, batch: Any) -> Any:
        features = native.unpack(batch)[0]
        return native.named_outputs(native.call_model(self.task, self.model, features, False))

    def evaluation_step(self, batch: Any) -> tuple[Tensor, Any]:
        found = self.forward(batch, training=False)
        labels = () if found["labels"] is None else found["labels"]
        return found["loss"], (found["loss"], labels, found["outputs"])

    def _share_of_mean(self, values: Tensor, batch: Any) -> Tensor:
        """This replica's part of the global mean, also where the last batch is cut unevenly."""
        if is_keras_3(self.task.loss) and self.task.loss.reduction not in (None, "none", "sum"):  # type: ignore[union-attr]
            values *= self.strategy.num_replicas_in_sync  # Keras 3 has divided by it already
        first = tf.nest.flatten(batch)[0]
        if first.shape[:1].is_fully_defined():
            return tf.reduce_mean(values) / self.strategy.num_replicas_in_sync
        rows = tf.cast(tf.shape(first)[0], values.dtype)
        mean = tf.reduce_sum(values) / tf.cast(tf.maximum(tf.size(values), 1), values.dtype)
        return tf.where(rows > 0, mean, 0) * rows / strategies.sum_over_replicas(rows)

    def _build_rule(self) -> Any:
        build = self.task.require("optimizer")
        graph = tf.compat.v1.get_default_graph()
        # A TF1 schedule in the factory asks the default graph for the global step.
        earlier = graph.get_collection("global_step")
        graph.get_collection_ref("global_step")[:] = [self.step_counter]
        try:
            optimizer = build()
        finally:
            graph.get_collection_ref("global_step")[:] = earlier
        if isinstance(optimizer, tf.compat.v1.train.Optimizer):
            return V1Rule(build, self.trainable, self.step_counter, self.strategy)
        if not hasattr(optimizer, "apply_gradients"):
            raise TypeError(f"optimizer() must return a Keras or TF1 optimizer, got {optimizer!r}.")
        as_is = is_keras_3(optimizer) or not is_keras_3(self.model)
        return KerasRule(
            optimizer, {n: w if as_is else tf_variable(w) for n, w in self.trainable.items()}
        )

    def _restore(self, checkpoint: str) -> None:
        stored = state.shapes(checkpoint)
        sources = {name: name for name in self.variables}
        for name in self.variables.keys() - stored.keys():
            owner, _, slot = name.rpartition("/")
            sources[name] = f"{owner}/{MOMENTUM}"
            if slot != VELOCITY or sources[name] not in stored:
                raise CheckpointError(
                    f"{checkpoint} has no {name}, so it was not written with this optimizer. To "
                    "start from its weights alone, call load_tf1_weights in model() and train in "
                    "a new model_dir."
                )
        found = state.read(checkpoint, sources.values())
        for name, source in sources.items():
            if name != source:
                found[name] = found.pop(source) * self.rule.velocity_scale(
                    int(found["global_step"])
                )
        self.load(found)


class _Metrics:
    """Kept on the host, and updated with the rows of all replicas."""

    def __init__(self, task: Task) -> None:
        self._metrics = native.build_metrics(task)
        self._means: dict[str, Any] = {}

    def update(self, sent: Sequence[Any]) -> None:
        self._add("loss", sent[0][0])
        if not self._metrics:
            return
        labels, outputs = tf.nest.map_structure(
            lambda *x: tf.concat(x, 0), *(each[1:] for each in sent)
        )
        for name, metric in self._metrics.items():
            if hasattr(metric, "update_state"):
                metric.update_state(labels, outputs)
                continue
            for key, values in native.metric_values(name, metric, labels, outputs).items():
                self._add(key, values)

    def results(self) -> dict[str, Any]:
        found = {}
        for name, sums in self._means.items():
            total, count = sums.numpy()
            found[name] = np.float32(total / max(count, 1))
        for name, metric in self._metrics.items():
            if hasattr(metric, "update_state"):
                found[name] = metric.result().numpy()
        return found

    def _add(self, name: str, values: Tensor) -> None:
        if name not in self._means:
            with tf.init_scope():
                self._means[name] = tf.Variable(np.zeros(2))
        values = tf.cast(values, tf.float64)
        self._means[name].assign_add([tf.reduce_sum(values), tf.cast(tf.size(values), tf.float64)])
