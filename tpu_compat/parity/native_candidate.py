"""A native Task on the modern backend, as the candidate of a comparison."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat import internals
from tpu_compat.graph import anatomy, gradients
from tpu_compat.modern import feeding, strategies
from tpu_compat.modern.compiling.choice import PARTS, PLAIN, WHOLE
from tpu_compat.modern.task_run import TaskRun
from tpu_compat.options import Options
from tpu_compat.parity import conditions, probes
from tpu_compat.parity.candidate import Given
from tpu_compat.task import native
from tpu_compat.task.definition import Task
from tpu_compat.task.keras_rule import KerasRule


class NativeCandidate:
    is_graph = False

    def __init__(self, task: Task, mode: str, options: Options) -> None:
        with conditions.unshuffled() as shuffles:
            dataset = native.load_dataset(task, mode)
        self._run = run = TaskRun(
            task, dataset, mode, strategies.choose(options), options.jit or False, most_steps=1
        )
        self._replicated = run.strategy.num_replicas_in_sync > 1
        self.facts: dict[str, Any] = {
            "variables": [
                {"name": name, "shape": list(variable.shape), "trainable": name in run.trainable}
                for name, variable in run.variables.items()
            ],
            "shuffles": len(shuffles),
            "draws": [],
            "hidden_draws": [],
            **(run.rule.facts(self._replicated) if run.rule else {}),
        }

    def read(self, name: str) -> np.ndarray:
        return np.asarray(self._run.read(name)._numpy())

    def load(self, values: Mapping[str, np.ndarray]) -> None:
        self._run.load(values)

    def next_inputs(self) -> list[dict[str, np.ndarray]]:
        self._batches = self._run.strategy.experimental_local_results(self._run.feed.next())
        self.facts["way"] = self._run.way(self._batches[0])
        return [
            {
                path: value.numpy()
                for path, value in anatomy.input_leaves(*native.unpack(batch)).items()
            }
            for batch in self._batches
        ]

    def step(self, given: Sequence[Given]) -> list[dict[str, Any]]:
        return self._step(given, self.facts["way"])

    def step_without_xla(self, given: Sequence[Given]) -> list[dict[str, Any]]:
        return self._step(given, PLAIN)

    def path(self) -> tuple[str, set[str]]:
        return self._run.loop.describe(), self._run.loop.unprobed_types()

    def fingerprints(self, given: Given) -> list[np.ndarray]:
        @tf.function(autograph=False)
        def forward(batch: Any, draws: Sequence[Any]) -> list[Any]:
            graph = tf.compat.v1.get_default_graph()
            features = tf.nest.map_structure(tf.identity, native.unpack(batch)[0])
            with self._taking(draws):
                native.call_model(self._run.task, self._run.model, features, training=True)
            tensors = [tensor for op in graph.get_operations() for tensor in op.outputs[:1]]
            return [probes.fingerprint(tensor) for tensor in tensors if tensor.dtype.is_floating]

        batch, draws, _ = self._arguments(self._batches[0], given)
        with self._run.strategy.scope():
            return [value.numpy() for value in forward(batch, draws)]

    def rate(self, step: int) -> float | None:
        found = self._rate(tf.constant(step, tf.int64))
        return None if found is None else float(found)

    @functools.cached_property
    def _rate(self) -> Any:
        rule = self._run.rule
        if not isinstance(rule, KerasRule):
            return rule.rate
        return tf.function(rule.rate).get_concrete_function(tf.TensorSpec([], tf.int64))

    def metrics(self) -> dict[str, Any]:
        assert self._run.metrics is not None
        return self._run.metrics.results()

    def close(self) -> None:
        vars(self).pop("_traced", None)

    def _step(self, given: Sequence[Given], way: str) -> list[dict[str, Any]]:
        found = self._traced[way](
            [self._arguments(batch, each) for batch, each in zip(self._batches, given)]
        )
        self._run.loop.settle()
        return tf.nest.map_structure(lambda value: value._numpy(), found)

    def _arguments(self, batch: Any, given: Given) -> tuple[Any, Any, Any]:
        """The candidate's batch with the reference's values in it, the draws and the gradients."""
        paths = {
            id(leaf): path for path, leaf in anatomy.input_leaves(*native.unpack(batch)).items()
        }

        def swap(leaf: Any) -> Any:
            value = given["inputs"].get(paths.get(id(leaf)))
            if (
                value is None
                or np.shape(value)[1:] != tuple(leaf.shape[1:])
                and not self._is_ragged
            ):
                return leaf
            return tf.constant(np.asarray(value, leaf.dtype.as_numpy_dtype))

        swapped = tf.nest.map_structure(swap, batch, expand_composites=True)
        rest = tf.nest.map_structure(tf.convert_to_tensor, (given["draws"], given["gradients"]))
        return swapped, *rest

    @property
    def _is_ragged(self) -> bool:
        specs = tf.nest.flatten(self._run.dataset.element_spec, expand_composites=True)
        return not all(spec.shape[1:].is_fully_defined() for spec in specs)

    @functools.cached_property
    def _traced(self) -> dict[str, Callable[..., Any]]:
        run = self._run

        def probed_step(arguments: Sequence[Any]) -> list[Any]:
            per_replica = feeding.PulledFeed(run.strategy, lambda: arguments).next()
            found = run.loop.on_replicas(self._replica_step, per_replica)
            if run.metrics:
                run.metrics.update([each.pop("sent") for each in found])
            return found

        plain = tf.function(probed_step, autograph=False, reduce_retracing=True)
        return {PLAIN: plain, **{way: run.loop.probe(probed_step, way) for way in (PARTS, WHOLE)}}

    def _replica_step(self, arguments: Any) -> dict[str, Any]:
        batch, draws, imposed = arguments
        run = self._run

        def impose(own: list[Any]) -> list[Any]:
            pairs = zip(run.trainable, own)
            return [
                g if g is None or n not in imposed else _like(g, imposed[n], run.variables[n])
                for n, g in pairs
            ]

        with self._taking(draws) as taken:
            if run.mode == "eval":
                return {"sent": run.evaluation_step(batch)[1], "draws": taken}
            if run.mode == "infer":
                return {"outputs": _named(run.predict_step(batch)), "draws": taken}
            found = run.training_step(batch, impose)
        own = {name: g for name, g in zip(run.trainable, found["gradients"]) if g is not None}
        raw = list(own.values())
        clipped = raw if self._replicated else run.rule.clipped(raw)
        return {
            "outputs": _named(native.named_outputs(found["outputs"])),
            "loss": found["loss"],
            "penalty": found["penalty"],
            "draws": taken,
            "gradients": {name: gradients.parts(gradient)[:2] for name, gradient in own.items()},
            "norms": [probes.gradient_norm(raw), probes.gradient_norm(clipped)],
        }

    @contextlib.contextmanager
    def _taking(self, draws: Sequence[Any]) -> Iterator[list[Any]]:
        """Have the random ops built in this graph give the reference's draws, in order."""
        graph = tf.compat.v1.get_default_graph()
        first = len(graph.get_operations())
        taken: list[Any] = []
        kinds: list[str] = []

        def swap(
            op_type: str,
            inputs: Any,
            attributes: Any,
            outputs: Any,
            op_name: Any = None,
            graph: Any = None,
        ) -> Any:
            kind = probes.draw_kind(op_type)
            if kind is None or graph is not ours:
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

        ours, thread = graph, threading.get_ident()
        internals.op_callbacks.add_op_callback(swap)
        try:
            yield taken
        finally:
            internals.op_callbacks.remove_op_callback(swap)
        self.facts.update(
            draws=kinds, hidden_draws=probes.hidden_draws(graph.get_operations()[first:])
        )


def _named(outputs: Any) -> dict[str, Any]:
    return anatomy.leaves(outputs if isinstance(outputs, dict) else {"output": outputs})


def _like(own: Any, parts: Sequence[Any], variable: Any) -> Any:
    """The reference's gradient, dense or sparse as the candidate's own is."""
    values = tf.cast(parts[0], own.dtype)
    if len(parts) == 2:
        sparse = tf.IndexedSlices(values, parts[1], tf.constant(list(variable.shape)))
        return sparse if isinstance(own, tf.IndexedSlices) else tf.convert_to_tensor(sparse)
    if not isinstance(own, tf.IndexedSlices):
        return tf.ensure_shape(values, variable.shape)
    rows = tf.unique(own.indices).y
    return tf.IndexedSlices(tf.gather(values, rows), rows, own.dense_shape)
