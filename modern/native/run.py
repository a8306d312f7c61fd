"""A native Task, made ready to step in the modern loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tpu_compat import scopes
from tpu_compat.checkpoints import keras_weights, state, transfer
from tpu_compat.checkpoints.names import slot_owner
from tpu_compat.errors import CheckpointError
from tpu_compat.graph import pipelines
from tpu_compat.internals.keras import is_keras_3, tf_variable
from tpu_compat.modern import predictor
from tpu_compat.modern.config import TrainConfig
from tpu_compat.modern.controller import LoopCall
from tpu_compat.modern.distribute import strategies
from tpu_compat.modern.input import stacks
from tpu_compat.modern.input.feeds import DatasetFeed, Feed
from tpu_compat.modern.loop import Loop
from tpu_compat.modern.native.metrics import Metrics, Scored
from tpu_compat.modern.native.tf1_update import Tf1Update
from tpu_compat.modern.run import TrainingPlan, UserHooks
from tpu_compat.modern.step import Program, ReplicatedStep, StepOutput
from tpu_compat.modern.xla.compiled_step import XlaMode
from tpu_compat.optimizers import table
from tpu_compat.optimizers.keras_update import KerasUpdate
from tpu_compat.optimizers.update import Update
from tpu_compat.task import keras_parts
from tpu_compat.task.definition import Task
from tpu_compat.types import Dataset, Gradient, Jit, Nest, Strategy, Tensor

# Gives the gradients that the update is to use in place of these.
Impose = Callable[[Mapping[str, Gradient]], Mapping[str, Gradient]]


class Pass(NamedTuple):
    """One replica's way through the model and the loss."""

    outputs: Nest
    labels: Nest
    objective: Tensor  # those of all replicas add up to the loss
    loss: Tensor  # of the whole batch
    penalty: Tensor  # the model's own losses
    gradients: Mapping[str, Gradient] = {}  # by the names of their weights


class TaskRun:
    """A Task's Keras model and optimizer, as the engine's Run. Construct and use it in eager mode."""

    for_tpu = False
    hooks = UserHooks()

    def __init__(
        self,
        task: Task,
        dataset: Dataset,
        mode: str,
        strategy: Strategy,
        jit: Jit,
        checkpoint: str | None = None,
        seed: int | None = None,
        most_steps: int | None = None,
    ) -> None:
        self.task, self.dataset, self.mode, self.strategy = task, dataset, mode, strategy
        self.jit, self.checkpoint, self._most_steps = jit, checkpoint, most_steps
        self._seed = seed
        self._lacks_mapping = ""  # the model_dir, until the first save
        self._build(checkpoint)
        self._seed_replicas_apart()

    def _seed_replicas_apart(self) -> None:
        """Keras 3 mirrors a layer's seed state, and all replicas would then drop the same units."""
        for seed in (each for each in self.model.variables if each.name == "seed_generator_state"):
            for replica, copy in enumerate(strategies.copies(tf_variable(seed))):
                copy.assign_add(tf.constant([replica, 0], copy.dtype))

    def _build(self, checkpoint: str | None) -> None:
        task, mode = self.task, self.mode
        with self.strategy.scope():
            self.model = keras_parts.build_model(
                task, keras_parts.unpack(self.dataset.element_spec)[0], self._seed
            )
            self.step_counter = tf.Variable(0, False, dtype=tf.int64, name="global_step")
            # Under the names that the model_dir uses, or is going to use.
            self.weights = keras_weights.named_weights(self.model)
            self._match = None
            if checkpoint:
                self._match = transfer.match_for_task(self.model, checkpoint, task.mapping)
                self.weights = {self._match.view.by_weight[n]: w for n, w in self.weights.items()}
            chosen = {id(weight) for weight in self.model.trainable_weights}
            self.trainable = {name: w for name, w in self.weights.items() if id(w) in chosen}
            self.variables = {name: tf_variable(weight) for name, weight in self.weights.items()}
            if mode == "train":
                self.variables.update(self.update.state)
        self.variables["global_step"] = self.step_counter
        if mode == "eval":
            self.scores = Metrics(task)

    def plan_training(self, config: TrainConfig) -> TrainingPlan:
        self._lacks_mapping = config.model_dir
        return TrainingPlan(config)

    def open(self) -> None:
        if self._match:
            with scopes.eager():
                self._restore(self._match)

    def restart(self, checkpoint: str | None) -> None:
        self.close()
        for cached in ("replicated", "update"):
            vars(self).pop(cached, None)
        self.checkpoint = checkpoint
        with scopes.eager():
            self._build(checkpoint)
            self._seed_replicas_apart()
        self.open()

    def close(self) -> None:
        for cached in ("loop", "_predictor"):
            vars(self).pop(cached, None)
        if feed := vars(self).pop("feed", None):
            feed.close()

    def global_step(self) -> int:
        return int(strategies.copies(self.step_counter)[0].numpy())

    def read(self, name: str) -> Tensor:
        return strategies.copies(self.variables[name])[0].read_value()

    def load(self, values: Mapping[str, np.ndarray]) -> None:
        for name, value in values.items():
            keras_weights.assign(self.variables[name], value)
        if self.mode == "train":
            self.update.set_step(self.global_step())

    def trainable_values(self) -> Mapping[str, Tensor]:
        return {name: self.read(name) for name in self.trainable}

    def write_checkpoint(self, prefix: str, with_graph: bool) -> None:
        values = {name: self.read(name) for name in self.variables}
        if self._match:
            values = self._match.view.as_stored(values)
            if folder := self._lacks_mapping:
                transfer.keep_mapping(self._match, folder)
                self._lacks_mapping = ""
        state.write(prefix, values)

    def advance(self, call: LoopCall) -> None:
        call.steps, call.loss = self.loop.run(call.count, call.stop_at)
        self.replicated.broadcast_replica_0()

    def predict_batch(self, call: LoopCall) -> None:
        tuned, batches = self._predictor
        call.predictions = tf.nest.map_structure(
            lambda value: value.numpy(), tuned.on_next(batches)
        )

    def metrics(self) -> dict[str, Nest]:
        return {**self.scores.results(), "global_step": np.int64(self.global_step())}

    @functools.cached_property
    def replicated(self) -> ReplicatedStep:
        if self.mode == "eval":
            program = Program(
                "eval", self.evaluation_step, lambda sent, _: self.scores.update(sent)
            )
        else:
            step = strategies.copies(self.step_counter)[0]
            program = Program(
                self.mode,
                lambda batch: StepOutput(self.training_step(batch).loss),
                global_step=None if strategies.is_tpu(self.strategy) else step.read_value,
                diverging=[self.variables[n] for n in self.weights if n not in self.trainable],
            )
        return ReplicatedStep(self.strategy, program, self.jit)

    @functools.cached_property
    def loop(self) -> Loop:
        return Loop(self.replicated, self.feed, self.dataset.element_spec)

    @functools.cached_property
    def _predictor(self) -> tuple[predictor.Predictor, Iterator[Nest]]:
        def predict(batch: Nest) -> Nest:
            replicas = self.replicated.on_replicas(self.predict_step, batch)
            return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *replicas)

        with scopes.eager(), scopes.tf2_behavior():
            dataset = pipelines.untuned(self.dataset)
            if not strategies.is_one_cpu(self.strategy):
                dataset = self.strategy.experimental_distribute_dataset(dataset)
            batches = iter(dataset)
        return predictor.Predictor(predict, batches.element_spec, self.strategy, self.jit), batches

    @functools.cached_property
    def feed(self) -> Feed:
        dataset, ahead = (
            pipelines.untuned(pipelines.as_written(self.dataset)),
            not pipelines.is_observable(self.dataset),
        )
        single = DatasetFeed.split(self.strategy, lambda: dataset, ahead)
        again = (lambda: dataset) if ahead else None
        return stacks.feed_for(self.strategy, dataset.element_spec, single, again, self._most_steps)

    def xla_mode(self, batch: Nest) -> XlaMode:
        """How much of the step on `batch` jit="auto" gives to XLA."""
        if self.mode == "infer":
            return predictor.xla_mode(self.strategy, self.jit, self.dataset.element_spec)
        return self.loop.xla_mode(batch)

    def forward(self, batch: Nest, training: bool) -> Pass:
        """On a replica."""
        features, labels = keras_parts.unpack(batch)
        outputs = keras_parts.call_model(self.task, self.model, features, training)
        labels = keras_parts.labels_of(self.task, features, labels)
        values = keras_parts.loss_values(self.task, labels, outputs, features)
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
        return Pass(outputs, labels, objective, loss, penalty)

    def training_step(self, batch: Nest, impose: Impose | None = None) -> Pass:
        """On a replica. `impose` may replace the gradients before the update."""
        with tf.GradientTape() as tape:
            forward = self.forward(batch, training=True)
        gradients = tape.gradient(forward.objective, [self.variables[n] for n in self.trainable])
        own = {name: g for name, g in zip(self.trainable, gradients) if g is not None}
        if not own:
            raise ValueError("The loss does not depend on any trainable weight of the model.")
        self.update.apply([*map((impose(own) if impose else own).get, self.trainable)])
        one = tf.ones([], tf.int64)
        tf.raw_ops.AssignAddVariableOp(resource=self.step_counter.handle, value=one)
        return forward._replace(gradients=own)

    def predict_step(self, batch: Nest) -> Nest:
        features = keras_parts.unpack(batch)[0]
        return keras_parts.named_outputs(
            keras_parts.call_model(self.task, self.model, features, False)
        )

    def evaluation_step(self, batch: Nest) -> StepOutput:
        forward = self.forward(batch, training=False)
        labels = () if forward.labels is None else forward.labels
        features = keras_parts.features_for_metrics(self.task, keras_parts.unpack(batch)[0])
        return StepOutput(forward.loss, Scored(forward.loss, labels, forward.outputs, features))

    def _share_of_mean(self, values: Tensor, batch: Nest) -> Tensor:
        """This replica's part of the global mean, also where the last batch is cut unevenly."""
        if is_keras_3(self.task.loss) and self.task.loss.reduction not in (None, "none", "sum"):  # type: ignore[union-attr]
            values *= self.strategy.num_replicas_in_sync  # Keras 3 has divided by it already
        first = tf.nest.flatten(batch)[0]
        if first.shape[:1].is_fully_defined():
            return tf.reduce_mean(values) / self.strategy.num_replicas_in_sync
        rows = tf.cast(tf.shape(first)[0], values.dtype)
        mean = tf.reduce_sum(values) / tf.cast(tf.maximum(tf.size(values), 1), values.dtype)
        return tf.where(rows > 0, mean, 0) * rows / strategies.sum_over_replicas(rows)

    @functools.cached_property
    def update(self) -> Update:
        build = functools.partial(keras_parts.build_optimizer, self.task, self.model)
        with keras_parts.global_step_as(self.step_counter):
            optimizer = build()
        if isinstance(optimizer, tf.compat.v1.train.Optimizer):
            return Tf1Update(build, self.trainable, self.step_counter, self.strategy)
        if not hasattr(optimizer, "apply_gradients"):
            raise TypeError(f"optimizer() must return a Keras or TF1 optimizer, got {optimizer!r}.")
        as_is = is_keras_3(optimizer) or not is_keras_3(self.model)
        trained = {n: w if as_is else tf_variable(w) for n, w in self.trainable.items()}
        return KerasUpdate(optimizer, trained, self.weights)

    def _restore(self, match: transfer.Match) -> None:
        checkpoint, stored = match.prefix, match.view.shapes
        sources = {name: name for name in self.variables}
        # TF1 puts a scope of its own before some slots' names, such as a moving average's.
        scoped = {"/".join(o): name for name in stored if (o := slot_owner(name, self.weights))}
        for name in self.variables.keys() - stored.keys():
            owner, _, slot = name.rpartition("/")
            if name in scoped:
                sources[name] = scoped[name]
                continue
            sources[name] = f"{owner}/{table.ACCUMULATOR}"
            if slot != table.VELOCITY or sources[name] not in stored:
                raise CheckpointError(
                    f"{checkpoint} has no {name}, so it was not written with this optimizer. To "
                    "start from its weights alone, call load_tf1_weights in model() and train in "
                    "a new model_dir."
                )
        if self.mode != "train":
            averages = keras_parts.restored_from(self.task, self.model, match)
            values = match.read([averages.get(name, name) for name in sources])
            return self.load({name: values[averages.get(name, name)] for name in sources})
        values = match.read(sources.values())
        for name, source in sources.items():
            if name in scoped:
                values[name] = values.pop(source)
            elif name != source:
                last_step = tf.constant(max(int(values["global_step"]) - 1, 0), tf.int64)
                rate = self.update.rate(last_step)
                values[name] = values.pop(source) * table.velocity_scale(
                    None if rate is None else float(rate)
                )
        self.load(values)
