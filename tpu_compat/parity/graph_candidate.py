"""A model_fn on the modern backend, as the candidate of a comparison."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat import scopes
from tpu_compat.estimator import placement
from tpu_compat.estimator.capture import capture
from tpu_compat.graph import anatomy, walk
from tpu_compat.modern.compiling.choice import PLAIN
from tpu_compat.modern.controller import Call
from tpu_compat.modern.graph_run import GraphRun
from tpu_compat.modern.hooks import Hook
from tpu_compat.options import Options
from tpu_compat.parity import conditions, probes
from tpu_compat.parity.candidate import Given, as_rows, dense


class GraphCandidate:
    is_graph = True

    def __init__(
        self, estimator: Any, input_fn: Any, mode: str, options: Options, hooks: Sequence[Any] = ()
    ) -> None:
        strategy = placement.strategy_for(estimator, mode, options)
        seed = conditions.seed_of(estimator)
        with scopes.replaced(estimator, "_config", estimator._config.replace(tf_random_seed=seed)):
            prediction = conditions.predict_graph(estimator, input_fn) if mode == "train" else None
            with conditions.unshuffled() as shuffles:
                captured = capture(estimator, input_fn, mode, warm_start=False)
        self._run = GraphRun(captured, strategy, options.jit, mode == "train", most_steps=1)
        self._inputs = anatomy.input_leaves(captured.features, captured.labels)
        with scopes.building(captured.graph):
            self._probes = self._find_probes(mode, prediction)
        self._wanted = {
            key: value for key, value in self._probes.fetches.items() if key != "layers"
        }
        self._variables = probes.variables_of(captured.graph)
        self.facts: dict[str, Any] = dict(
            self._probes.facts,
            variables=probes.describe_variables(captured.graph),
            shuffles=len(shuffles),
        )
        self._hooks = self._start([*hooks, *captured.chief_hooks, *captured.hooks])

    def read(self, name: str) -> np.ndarray:
        with scopes.eager():
            return np.asarray(self._run.runtime.read(self._variables[name].op)._numpy())

    def load(self, values: Mapping[str, np.ndarray]) -> None:
        for name, value in values.items():
            self._run.runtime.write(self._variables[name].op, value)

    def next_inputs(self) -> list[dict[str, np.ndarray]]:
        run = self._run
        self._call = Call(first_step=0, count=1)
        for hook in self._hooks:
            hook.before(self._call)  # some hooks take batches of their own
        self._batch = run.next_batch()
        found = []
        with scopes.eager():
            self.facts["way"] = run.way(self._batch)
            for batch in run.strategy.experimental_local_results(self._batch):
                feeds = {t.name: value for t, value in zip(run.captured.inputs.tensors, batch)}
                values = run.runtime.run(list(self._inputs.values()), {**feeds, **self._call.feeds})
                found.append({path: value.numpy() for path, value in zip(self._inputs, values)})
        return found

    def step(self, given: Sequence[Given]) -> list[dict[str, Any]]:
        call = self._call
        results = self._step(self._wanted, given, call, self.facts["way"])
        self._run.loop.settle()
        for hook in self._hooks:
            hook.after(call)
        return results

    def step_without_xla(self, given: Sequence[Given]) -> list[dict[str, Any]]:
        return self._step(self._wanted, given, Call(0, 1, feeds=self._call.feeds))

    def path(self) -> tuple[str, set[str]]:
        return self._run.loop.describe(), self._run.loop.unprobed_types()

    def fingerprints(self, given: Given) -> list[np.ndarray]:
        order = walk.ancestors([self._run.captured.loss], {t.name for t in self._inputs.values()})
        from_data = walk.reached(order, self._inputs.values())
        tensors = [*self._inputs.values(), *(t for op in order for t in op.outputs[:1])]
        tensors = [t for t in tensors if t.dtype.is_floating and t.name in from_data]
        replicas = self._run.strategy.num_replicas_in_sync
        values = self._step(tensors, [given] * replicas, Call(0, 1))[0]
        with scopes.eager():
            return [probes.fingerprint(value).numpy() for value in values]

    def rate(self, step: int) -> float | None:
        graph = self._run.captured.graph
        rate = getattr(graph, "_tpu_compat_rate", self._probes.rate)
        if rate is None:
            return None
        counter, now = tf.compat.v1.train.get_global_step(graph).op, self._run.global_step()
        self._run.runtime.write(counter, step)
        found = float(self._run.session.run(rate))
        self._run.runtime.write(counter, now)
        return found

    def metrics(self) -> dict[str, Any]:
        return self._run.session.run(self._run.captured.metrics)

    def close(self) -> None:
        self._run.close()

    def _find_probes(self, mode: str, prediction: probes.Prediction | None) -> probes.Probes:
        captured, roots = self._run.captured, self._run.step.roots
        if mode == "train":
            return probes.find(
                self._inputs, roots, captured.loss, captured.gradient_calls, prediction
            )
        found = probes.find(self._inputs, roots)
        if mode == "infer":
            found.fetches["tail"] = probes.Prediction.of(
                captured.predictions, captured.features
            ).outputs
        return found

    def _start(self, hooks: Sequence[Any]) -> list[Hook]:
        """The reference runs the same hook objects, so keep copies that are tied to this graph."""
        hooks = conditions.steering(hooks)
        reference_state = [dict(vars(hook)) for hook in hooks]
        for hook in hooks:
            Hook(hook, self._run).begin()
        self._run.open(None)
        for hook in hooks:
            Hook(hook, self._run).start(0)
        services = [Hook(copy.copy(hook), self._run) for hook in hooks]
        for hook, state in zip(hooks, reference_state):
            vars(hook).update(state)
        return services

    def _step(self, wanted: Any, given: Sequence[Given], call: Call, way: str = PLAIN) -> list[Any]:
        feeds = [{**call.feeds, **self._feeds(each)} for each in given]
        flat = tf.nest.flatten(wanted)
        results = []

        def compute(extras: Sequence[Any], unused: Any) -> Sequence[Any]:
            replicas = self._run.step_once([*flat, *extras], feeds, self._batch, way=way)
            for *_, values in replicas:
                found = [value._numpy() for value in values[: len(flat)]]
                results.append(tf.nest.pack_sequence_as(wanted, found))
            return replicas[0][2][len(flat) :]

        call.results = self._run.session.run_with(compute, call.fetches)
        return results

    def _feeds(self, given: Given) -> dict[str, Any]:
        fetches = self._probes.fetches
        pairs = [(self._inputs[path], value) for path, value in given["inputs"].items()]
        pairs += [(draw, value) for draw, value in zip(fetches["draws"], given["draws"])]
        for name, parts in given["gradients"].items():
            own = fetches["gradients"].get(name, [])
            if len(own) == 1:
                parts = [dense(parts, self._variables[name.split(" ")[0]].shape.as_list())]
            pairs += zip(own, as_rows(parts) if len(own) == 2 else parts)
        return {
            tensor.name: np.asarray(value, tensor.dtype.as_numpy_dtype)
            for tensor, value in pairs
            if tensor.shape.is_compatible_with(np.shape(value))
        }
