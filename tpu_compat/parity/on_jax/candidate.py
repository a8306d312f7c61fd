"""A port for JAX, as the candidate of a comparison."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from keras import ops

from tpu_compat import patching
from tpu_compat.graph import gradients
from tpu_compat.graph.lineage import input_leaves, named_leaves
from tpu_compat.modern import XlaMode
from tpu_compat.parity.candidate import datasets
from tpu_compat.parity.candidate.protocol import Given
from tpu_compat.parity.draws.drawn import Drawn
from tpu_compat.parity.draws.sites import Sites
from tpu_compat.parity.on_jax import interception, jaxprs
from tpu_compat.parity.on_jax.loaded import LoadedPort
from tpu_compat.parity.on_jax.production import JaxProduction
from tpu_compat.parity.reference.messages import Arrays, Facts, ReplicaStep
from tpu_compat.task import custom_loop, keras_parts
from tpu_compat.types import Nest, Tensor

# The place of an evaluator's `update` among the functions of a step, by which its draws are counted.
_ON_HOST = 256
_NO_ROW = -(2**31) + 1  # as in a port's extra_ops.py


class _OneWay:
    """In the place of an XlaProbe: JAX compiles the compared step as it does the real one."""

    mode, tracers = XlaMode.PLAIN, dict[XlaMode, Any]()

    def describe_training(self) -> str:
        return "one step for each call of jax.jit"

    def missed_types(self) -> set[str]:
        return set()


class JaxCandidate:
    """It runs the port's own Compiled, around a step whose gradients are seen and replaced."""

    is_graph, is_whole, stores_start, structure = False, True, True, None
    xla: Any = _OneWay()

    def __init__(self, port: LoadedPort, mode: str) -> None:
        self._port, self._mode, self.draws = port, mode, Sites()
        self.pads = False
        self._values = list(port.first)
        self.open_input = functools.partial(
            datasets.opened, lambda: keras_parts.load_dataset(port.task, mode)
        )
        self._dataset, conditions = port.dataset(mode)
        self._iterator = iter(self._dataset)
        built, trained = port.built, {id(each) for each in port.model.trainable_weights}
        self._variables = (
            built.variables
            if mode == "train"
            else {**built.weights, custom_loop.STEP: port.trainer.global_step}
        )
        self._places = {id(each): at for at, each in enumerate(port.state)}
        self._evaluator = port.task.loop.evaluator(port.model) if mode == "eval" else None
        self.facts: Facts = {
            "variables": [
                {"name": name, "shape": list(each.shape), "trainable": id(each) in trained}
                for name, each in self._variables.items()
            ],
            "shuffles": conditions.shuffles,
            "turns": [],
            "hidden_draws": [],
        }
        if mode != "train":
            self.facts["serves_averages"] = bool(port.task.averaged)

    def start(self, step: int) -> tuple[Arrays, bool]:
        with self._port.holding(self._values):
            self._port.loop.read_ported(self._port.trainer)
        is_stored = int(self.read(custom_loop.STEP)) == step
        self._values = self._values if is_stored else list(self._port.first)
        return {name: self.read(name) for name in self._variables}, is_stored

    def initial_values(self) -> Arrays:
        with interception.switched(interception.fixed):
            return {name: np.asarray(each) for name, each in self._port.build().variables.items()}

    def restart_hooks(self) -> None:
        pass

    def drawn(self) -> list[Drawn]:
        return self.draws.drawn()

    def read(self, name: str) -> np.ndarray:
        return np.asarray(self._values[self._places[id(self._variables[name])]])

    def load(self, values: Mapping[str, np.ndarray]) -> None:
        with self._port.holding(self._values):
            self._port.load(values)

    def copies(self, name: str) -> Sequence[Any]:
        return []

    def next_inputs(self) -> list[Arrays]:
        count = len(self._port.methods) if self._mode == "train" else 1
        *self._earlier, self.batch = [next(self._iterator) for _ in range(count)]
        leaves, replicas = input_leaves(*keras_parts.unpack(self.batch)), self._port.replicas
        return [
            {path: _share(each.numpy(), at, replicas) for path, each in leaves.items()}
            for at in range(replicas)
        ]

    def step(self, given: Sequence[Given]) -> list[ReplicaStep]:
        return self.step_again(given)

    def step_again(self, given: Sequence[Given], trace: Any = None) -> list[ReplicaStep]:
        """`trace` is True for a step whose switches are set as the reference's."""
        port, batch = self._port, self._swapped(given)
        port.interception.sites = self.draws
        prepared = self._prepared(batch)
        if self._mode == "train":
            results = self._train(prepared, given, bool(trace))
        else:
            with port.holding(self._values):
                results = self._forward(batch, prepared)
        self.facts["hidden_draws"] = [*port.interception.unkeyed]
        return results

    def with_switches_of(self, reference: Sequence[ReplicaStep]) -> Any:
        self._port.interception.reference = reference
        return any(each.get("relus") or each.get("pools") for each in reference) or None

    def predictions(self, replicas: Sequence[ReplicaStep]) -> Arrays:
        return self._predicted

    def production(self, most_steps: int) -> JaxProduction:
        return JaxProduction(self._port, self._mode, most_steps)

    def fingerprints(self, given: Given) -> list[np.ndarray]:
        port = self._port
        port.interception.sites = self.draws
        batch = port.loop.numbers_of(port.devices.host.prepared(self._swapped([given]), "train"))
        step = self._compiled(False)

        def forward(state: list[Any], batch: Nest) -> Nest:
            found = step.pure(state, (*batch, (), {}))[1]
            return found[0]["loss"], found[1]

        arguments = jax.tree.map(lambda each: jnp.asarray(each, each.dtype), (self._values, batch))
        return jaxprs.fingerprints(jax.make_jaxpr(forward)(*arguments), jax.tree.leaves(arguments))

    def rate(self, step: int) -> float | None:
        schedule = self._port.task.loop.learning_rate
        if schedule is None:
            return None
        jitted = self._port.compiled.setdefault("rate", jax.jit(schedule))
        return float(jitted(ops.array(step, "int64")))

    def metrics(self) -> Arrays:
        assert self._evaluator
        with self._port.holding(self._values):
            return {name: np.asarray(each)[()] for name, each in self._evaluator.results().items()}

    def close(self) -> None:
        self._values = []

    def _prepared(self, batch: Nest) -> Nest:
        """Only in a graph is it known which axes vary, and so are to be padded."""
        prepare = functools.partial(
            self._port.devices.host.prepared, mode=self._mode, pads=self.pads
        )
        if not self.pads:
            return prepare(batch)
        return tf.function(lambda each: prepare(each), [self._dataset.element_spec], False)(batch)

    def _swapped(self, given: Sequence[Given]) -> Nest:
        """The candidate's batch with the reference's values in it."""
        paths = {
            id(leaf): path for path, leaf in input_leaves(*keras_parts.unpack(self.batch)).items()
        }
        specs = tf.nest.flatten(self._dataset.element_spec, expand_composites=True)
        is_ragged = not all(spec.shape[1:].is_fully_defined() for spec in specs)

        def swap(leaf: Tensor) -> Tensor:
            parts = [each.inputs.get(paths.get(id(leaf), "")) for each in given]
            if (
                parts[0] is None
                or np.shape(parts[0])[1:] != tuple(leaf.shape[1:])
                and not is_ragged
            ):
                return leaf
            whole = np.concatenate(parts) if np.ndim(parts[0]) else parts[0]  # type: ignore[arg-type]
            return tf.constant(np.asarray(whole, leaf.dtype.as_numpy_dtype))

        return tf.nest.map_structure(swap, self.batch, expand_composites=True)

    def _forward(self, batch: Nest, prepared: Nest) -> list[ReplicaStep]:
        port, loop = self._port, self._port.loop
        if self._mode not in port.compiled:
            function = (
                self._evaluator.forward
                if self._evaluator
                else loop.predictor(port.devices, port.trainer).function
            )
            port.compiled[self._mode] = loop.Compiled(
                port.devices, port.keyed(function), port.trainer, writes=False
            )
        forward = port.compiled[self._mode]
        if self._evaluator:
            outputs = forward.outputs(forward.state(), prepared)
            port.keyed(loop.count_batch, _ON_HOST)(self._evaluator, prepared, outputs)
            return [{} for _ in range(port.replicas)]
        with patching.scoped(port.devices, "padded", ["infer"] * self.pads):
            outputs = loop.predict_batch(
                forward, forward.state(), port.devices.host.prepared(batch, "infer"), prepared
            )
        self._predicted = whole = port.predictions_in(outputs)
        return [
            {"outputs": {k: _share(v, at, port.replicas) for k, v in whole.items()}}
            for at in range(port.replicas)
        ]

    def _compiled(self, switches: bool) -> Any:
        port = self._port
        if switches not in port.compiled:
            probed = functools.partial(_probed_step, port, switches)
            port.compiled[switches] = port.loop.Compiled(port.devices, probed, port.trainer)
        return port.compiled[switches]

    def _train(self, prepared: Nest, given: Sequence[Given], switches: bool) -> list[ReplicaStep]:
        port, step = self._port, self._compiled(switches)
        earlier = tuple(map(self._prepared, self._earlier))
        imposed = {
            name: _stacked([each.gradients[name] for each in given]) for name in given[0].gradients
        }
        batch, is_cut = step.placed((*prepared, earlier, imposed))
        state = [step.put(np.asarray(each)) for each in self._values]
        if "facts" not in port.compiled:
            counter = self._places[id(port.trainer.global_step)]
            port.compiled["facts"] = jaxprs.facts_of(
                step.jitted.trace(state, batch, is_cut).jaxpr, counter
            )
        self.facts.update(port.compiled["facts"])
        state, (results, summaries) = step(state, batch, is_cut)
        self._values = [each.addressable_data(0) for each in state]
        outputs = {tag: value for (kind, tag, _), value in summaries.items() if kind == "output"}
        found = jax.device_get({**results, "outputs": outputs})
        replicas = [
            jax.tree.map(lambda each, at=at: each[at], found) for at in range(port.replicas)
        ]
        for each in replicas:
            each["gradients"] = {name: _listed(parts) for name, parts in each["gradients"].items()}
        return replicas


def _share(value: np.ndarray, at: int, replicas: int) -> np.ndarray:
    return np.array_split(value, replicas)[at] if np.ndim(value) else value


def _listed(parts: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [each[parts[1] != _NO_ROW] for each in parts] if parts[1:] else list(parts)


def _stacked(replicas: Sequence[Sequence[np.ndarray]]) -> tuple[np.ndarray, ...]:
    """One gradient of each replica's. Lists of rows are filled up, so that few sizes are compiled."""
    if len(replicas[0]) == 1:
        return (np.stack([each[0] for each in replicas]),)
    size = 1 << max(6, (max(len(ids) for _, ids in replicas) - 1).bit_length())
    values, ids = zip(*replicas)
    return (
        np.stack(
            [np.pad(each, [(0, size - len(each))] + [(0, 0)] * (each.ndim - 1)) for each in values]
        ),
        np.stack(
            [
                np.pad(each.astype("int32"), (0, size - len(each)), constant_values=_NO_ROW)
                for each in ids
            ]
        ),
    )


def _like(own: Any, parts: Sequence[Tensor], extra_ops: Any) -> Any:
    """The reference's gradient, dense or sparse as the candidate's own is."""
    values, is_sparse = parts[0][0].astype(own.dtype), isinstance(own, extra_ops.IndexedSlices)
    if parts[1:]:
        sparse = extra_ops.IndexedSlices(values, parts[1][0], own.shape)
        return sparse if is_sparse else jnp.asarray(sparse)
    if not is_sparse:
        return values
    rows = jnp.where(own.used().ravel(), jnp.arange(own.shape[0]), _NO_ROW)
    return extra_ops.IndexedSlices(jnp.where(own.used(), values, 0), rows, own.shape)


def _probed_step(
    port: LoadedPort, switches: bool, features: Nest, labels: Nest, earlier: Nest, imposed: Nest
) -> Nest:
    names = {id(weight): name for name, weight in port.built.weights.items()}
    extra_ops, taken = getattr(port.train, "extra_ops", None), dict[str, Any]()

    def seen(
        gradients_of: Callable[..., list[Any]], objective: Nest, some: Any, **more: Any
    ) -> list[Any]:
        found = gradients_of(objective, some, **more)
        for at, (weight, own) in enumerate(zip(some, found)):
            if own is not None:
                key = gradients.nth_name(names[id(weight)], taken)
                taken[key] = jax.tree.leaves(own)
                found[at] = _like(own, imposed[key], extra_ops) if key in imposed else own
        return found

    def vjp(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        *results, gradients_of = real(*args, **kwargs)
        return *results, functools.partial(seen, gradients_of)

    def call(real: Callable[..., Nest], model: Any, *args: Any, **kwargs: Any) -> Nest:
        result = real(model, *args, **kwargs)
        for tag, value in named_leaves(keras_parts.named_outputs(result)).items():
            port.loop.Scope.active[-1].summaries.setdefault(("output", tag, 0), value)
        return result

    for at, (method, batch) in enumerate(zip(port.methods, earlier), 1):
        port.keyed(method, at)(*batch)
    penalty = sum(map(jnp.sum, port.model.losses), jnp.zeros(()))
    with contextlib.ExitStack() as stack:
        stack.enter_context(patching.intercepted(type(port.model), "__call__", call))
        if hasattr(extra_ops, "vjp"):
            stack.enter_context(patching.intercepted(extra_ops, "vjp", vjp))
        if switches:
            stack.enter_context(port.interception.switching())
        loss = port.keyed(port.trainer.train_step)(features, labels)
    return {"loss": loss, "penalty": penalty, "gradients": taken}
