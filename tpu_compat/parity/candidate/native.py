"""A native Task on the modern backend, as the candidate of a comparison."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tpu_compat import internals, modern
from tpu_compat.checkpoints.pairing.keras_layers import Structure
from tpu_compat.graph import gradients, random_ops, walk
from tpu_compat.graph.lineage import input_leaves, named_leaves
from tpu_compat.modern import Callback, TaskRun, strategies
from tpu_compat.optimizers.keras_update import KerasUpdate
from tpu_compat.options import Options
from tpu_compat.parity.candidate.production import Production, attach
from tpu_compat.parity.candidate.protocol import Given
from tpu_compat.parity.candidate.xla_probe import Step, Trace, XlaProbe
from tpu_compat.parity.reference import determinism, probes
from tpu_compat.parity.reference.messages import Arrays, Facts, ReplicaStep
from tpu_compat.task import keras_parts
from tpu_compat.task.definition import Task
from tpu_compat.types import Gradient, Graph, Nest, Tensor, Variable


class NativeCandidate:
    """The Candidate for a native Task: a TaskRun, whose draws and gradients are replaced."""

    is_graph = False

    def __init__(self, task: Task, mode: str, options: Options) -> None:
        self._fresh_run = functools.partial(_fresh_run, task, mode, options)
        self._run, shuffles = self._fresh_run(most_steps=1)
        run = self._run
        self._traces: dict[Trace | None, Step] = {}
        self.draws_repeat = True
        self._replicated = run.strategy.num_replicas_in_sync > 1
        self.xla = XlaProbe(run)
        self.structure: Structure | None = (
            None if task.loop else Structure.of(run.model, run.weights)
        )
        self.facts: Facts = {
            "variables": [
                {"name": name, "shape": list(variable.shape), "trainable": name in run.trainable}
                for name, variable in run.variables.items()
            ],
            "shuffles": shuffles,
            "draws": [],
            "hidden_draws": [],
        }
        if mode == "train":
            self.facts = {**self.facts, **run.update.facts(self._replicated)}
        else:
            self.facts["serves_averages"] = keras_parts.serves_averages(task, run.model)

    def read(self, name: str) -> np.ndarray:
        return _read(self._run, name)

    def load(self, values: Mapping[str, np.ndarray]) -> None:
        self._run.load(values)

    def copies(self, name: str) -> Sequence[Variable]:
        return modern.strategies.copies(self._run.variables[name])

    def next_inputs(self) -> list[Arrays]:
        self._batches = self._run.strategy.experimental_local_results(self._run.feed.next())
        self.xla.follow(self._batches[0])
        return [
            {
                path: value.numpy()
                for path, value in input_leaves(*keras_parts.unpack(batch)).items()
            }
            for batch in self._batches
        ]

    def step(self, given: Sequence[Given]) -> list[ReplicaStep]:
        return self.step_again(given, self.xla.tracers.get(self.xla.mode))

    def step_again(self, given: Sequence[Given], trace: Trace | None = None) -> list[ReplicaStep]:
        if trace not in self._traces:
            plain = functools.partial(tf.function, autograph=False, reduce_retracing=True)
            self._traces[trace] = (trace or plain)(self._probed_step)
        replicas = self._traces[trace](
            [self._arguments(batch, each) for batch, each in zip(self._batches, given)]
        )
        self._run.replicated.broadcast_replica_0()
        return tf.nest.map_structure(lambda value: internals.eager.numpy_view(value), replicas)

    def predictions(self, replicas: Sequence[ReplicaStep]) -> Arrays:
        first, *others = (each["outputs"] for each in replicas)
        return {
            name: np.concatenate([value, *(each[name] for each in others)]) if others else value
            for name, value in first.items()
        }

    def production(self, most_steps: int) -> Production:
        run, _ = self._fresh_run(most_steps)

        def predictions(watch: Callback) -> Generator[Arrays, None, None]:
            attach(run, watch)
            yield from map(_named, modern.predict(run))

        return Production(
            run, run.load, lambda: {name: _read(run, name) for name in run.variables}, predictions
        )

    def fingerprints(self, given: Given) -> list[np.ndarray]:
        @tf.function(autograph=False)
        def forward(batch: Nest, draws: Sequence[Tensor]) -> list[Tensor]:
            graph = tf.compat.v1.get_default_graph()
            features = tf.nest.map_structure(tf.identity, keras_parts.unpack(batch)[0])
            with self._taking(draws):
                keras_parts.call_model(self._run.task, self._run.model, features, training=True)
            tensors = [tensor for op in graph.get_operations() for tensor in op.outputs[:1]]
            return [probes.fingerprint(tensor) for tensor in tensors if tensor.dtype.is_floating]

        batch, draws, _ = self._arguments(self._batches[0], given)
        with self._run.strategy.scope():
            return [value.numpy() for value in forward(batch, draws)]

    def rate(self, step: int) -> float | None:
        value = self._rate(tf.constant(step, tf.int64))
        return None if value is None else float(value)

    @functools.cached_property
    def _rate(self) -> Callable[[Tensor], Tensor | None]:
        update = self._run.update
        if not isinstance(update, KerasUpdate):
            return update.rate
        return tf.function(update.rate).get_concrete_function(tf.TensorSpec([], tf.int64))

    def metrics(self) -> Arrays:
        return self._run.scores.results()

    def close(self) -> None:
        self._traces.clear()
        self._run.close()

    def _arguments(self, batch: Nest, given: Given) -> tuple[Nest, Nest, Nest]:
        """The candidate's batch with the reference's values in it, the draws and the gradients."""
        paths = {id(leaf): path for path, leaf in input_leaves(*keras_parts.unpack(batch)).items()}

        def swap(leaf: Tensor) -> Tensor:
            value = given.inputs.get(paths.get(id(leaf), ""))
            if (
                value is None
                or np.shape(value)[1:] != tuple(leaf.shape[1:])
                and not self._is_ragged
            ):
                return leaf
            return tf.constant(np.asarray(value, leaf.dtype.as_numpy_dtype))

        swapped = tf.nest.map_structure(swap, batch, expand_composites=True)
        gradients = {n: [*map(tf.convert_to_tensor, parts)] for n, parts in given.gradients.items()}
        return swapped, [*map(tf.convert_to_tensor, given.draws)], gradients

    @property
    def _is_ragged(self) -> bool:
        specs = tf.nest.flatten(self._run.dataset.element_spec, expand_composites=True)
        return not all(spec.shape[1:].is_fully_defined() for spec in specs)

    def _probed_step(self, arguments: Sequence[Nest]) -> list[Nest]:
        run = self._run
        per_replica = strategies.per_replica(run.strategy, arguments)
        replicas = run.replicated.on_replicas(self._replica_step, per_replica)
        if run.mode == "eval":
            run.scores.update([each.pop("sent") for each in replicas])
        return replicas

    def _replica_step(self, arguments: Nest) -> dict[str, Nest]:
        batch, draws, imposed = arguments
        run = self._run

        def impose(own: Mapping[str, Gradient]) -> Mapping[str, Gradient]:
            # The update must still wait: a control edge from a cond misses the reads inside it.
            with tf.control_dependencies([gradients.parts(g)[0] for g in own.values()]):
                late = tf.nest.map_structure(tf.identity, imposed)
            return {
                n: _like(g, late[n], run.variables[n.removesuffix(" (again)")]) if n in late else g
                for n, g in own.items()
            }

        with self._taking(draws) as taken:
            if run.mode == "eval":
                return {"sent": run.evaluation_step(batch).host_tensors, "draws": taken}
            if run.mode == "infer":
                return {"outputs": _named(run.predict_step(batch)), "draws": taken}
            forward = run.training_step(batch, impose)
        own = forward.gradients
        raw = list(own.values())
        clipped = raw if self._replicated else run.update.clipped(raw)
        return {
            "outputs": _named(keras_parts.named_outputs(forward.outputs)),
            "loss": forward.loss,
            "penalty": forward.penalty,
            "draws": taken,
            "gradients": {name: gradients.parts(gradient)[:2] for name, gradient in own.items()},
            "norms": [probes.gradient_norm(each or [tf.zeros([])]) for each in (raw, clipped)],
        }

    @contextlib.contextmanager
    def _taking(self, draws: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Have the random ops built in this graph give the reference's draws, in order."""
        graph = tf.compat.v1.get_default_graph()
        first = len(graph.get_operations())
        taken: list[Tensor] = []
        kinds: list[str] = []

        def swap(
            op_type: str,
            inputs: Sequence[Tensor],
            attributes: object,
            outputs: Nest,
            op_name: str | None = None,
            graph: Graph | None = None,
        ) -> Sequence[Tensor] | None:
            kind = random_ops.distribution(op_type)
            if kind is None or graph is not own_graph:
                return None
            if threading.get_ident() != thread:
                return outputs  # replicas' threads share callbacks, and each gets the last result
            own = value = outputs[0]
            if len(taken) < len(draws):
                given = tf.reshape(tf.cast(draws[len(taken)], own.dtype), [-1])
                size = tf.size(own)
                # Padded, so that a draw of another size falls back on the candidate's own numbers.
                fitted = tf.reshape(
                    tf.concat([given, tf.reshape(own, [-1])], 0)[:size], tf.shape(own)
                )
                value = tf.ensure_shape(tf.where(tf.size(given) == size, fitted, own), own.shape)
            kinds.append(kind)
            taken.append(value)
            return [value]

        own_graph, thread = graph, threading.get_ident()
        internals.op_callbacks.add_op_callback(swap)
        try:
            yield taken
        finally:
            internals.op_callbacks.remove_op_callback(swap)
        self.facts["draws"] = kinds
        built = graph.get_operations()[first:]
        self.facts["hidden_draws"] = probes.hidden_draws(built)
        self.facts["gelu"] = probes.gelu_forms([n for op in built for n in walk.nodes_of(op)])
        # Such a stream may have no seed, and starts again with each trace.
        self.draws_repeat = not any(map(random_ops.holds_stream, built))


def _fresh_run(task: Task, mode: str, options: Options, most_steps: int) -> tuple[TaskRun, int]:
    """The run, and how many shuffles its input asked for. The seed makes its layers' draws repeat."""
    with determinism.unshuffled() as shuffles:
        dataset = keras_parts.load_dataset(task, mode)
    strategy, jit = strategies.choose(options), options.jit or False
    kind = modern.run_class(task)
    run = kind(task, dataset, mode, strategy, jit, seed=determinism.SEED, most_steps=most_steps)
    return run, len(shuffles)


def _read(run: TaskRun, name: str) -> np.ndarray:
    return np.asarray(internals.eager.numpy_view(run.read(name)))


def _named(outputs: Nest) -> dict[str, Tensor]:
    return named_leaves(outputs if isinstance(outputs, dict) else {"output": outputs})


def _like(own: Gradient, parts: Sequence[Tensor], variable: Variable) -> Gradient:
    """The reference's gradient, dense or sparse as the candidate's own is."""
    values = tf.cast(parts[0], own.dtype)
    if len(parts) == 2:
        sparse = tf.IndexedSlices(values, parts[1], tf.constant(list(variable.shape)))
        return sparse if isinstance(own, tf.IndexedSlices) else tf.convert_to_tensor(sparse)
    if not isinstance(own, tf.IndexedSlices):
        return tf.ensure_shape(values, variable.shape)
    rows = tf.unique(own.indices).y
    return tf.IndexedSlices(tf.gather(values, rows), rows, own.dense_shape)
