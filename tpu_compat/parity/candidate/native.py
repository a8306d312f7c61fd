"""A native Task on the modern backend, as the candidate of a comparison."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import cast

import numpy as np
import tensorflow as tf

from tpu_compat import internals, modern
from tpu_compat.checkpoints.pairing.keras_layers import Structure
from tpu_compat.graph import gradients, walk
from tpu_compat.graph.lineage import input_leaves, named_leaves
from tpu_compat.modern import Callback, TaskRun, strategies
from tpu_compat.optimizers.keras_update import KerasUpdate
from tpu_compat.options import Options
from tpu_compat.parity import arrays
from tpu_compat.parity.candidate import compiled_draws, datasets
from tpu_compat.parity.candidate.production import Production, attach
from tpu_compat.parity.candidate.protocol import Given
from tpu_compat.parity.candidate.switches import ReferenceSwitches
from tpu_compat.parity.candidate.xla_probe import Step, Trace, XlaProbe
from tpu_compat.parity.draws import numbers, sites
from tpu_compat.parity.draws.drawn import Drawn
from tpu_compat.parity.draws.sites import FixedSites, Sites
from tpu_compat.parity.reference import determinism, late, probes
from tpu_compat.parity.reference.input_conditions import InputConditions
from tpu_compat.parity.reference.input_survey import Opener
from tpu_compat.parity.reference.messages import Arrays, Facts, ReplicaStep
from tpu_compat.task import custom_loop, keras_parts
from tpu_compat.task.definition import Task
from tpu_compat.types import Gradient, Nest, Op, Tensor, Variable

# The first index of the draws in an evaluator, which is traced apart from the replicas.
_ON_HOST = 1 << 20


class NativeCandidate:
    """The Candidate for a native Task: a TaskRun, whose draws are keyed and gradients replaced."""

    is_graph = False
    open_input: Opener

    def __init__(self, task: Task, mode: str, options: Options) -> None:
        self._fresh_run = functools.partial(_fresh_run, task, mode, options)
        self.open_input = functools.partial(
            datasets.opened, lambda: keras_parts.load_dataset(task, mode)
        )
        self.is_whole = self.stores_start = custom_loop.stored_start(task) is not None
        self._compiles = options.jit is True
        self._run, conditions = self._fresh_run(most_steps=1)
        run = self._run
        self.draws = self._with_keyed_draws(run)
        self._compiled_draws: list[Op] = []
        self._traces: dict[Trace | None, Step] = {}
        self._replicated = run.strategy.num_replicas_in_sync > 1
        self.xla = XlaProbe(run)
        self.with_switches_of = ReferenceSwitches().of
        self.structure: Structure | None = (
            None if task.loop else Structure.of(run.model, run.weights)
        )
        self.facts: Facts = {
            "variables": [
                {"name": name, "shape": list(variable.shape), "trainable": name in run.trainable}
                for name, variable in run.variables.items()
            ],
            "shuffles": conditions.shuffles,
            "compiles_draws": self._compiles,
            "turns": [],
            "hidden_draws": [],
        }
        if mode == "train":
            self.facts = {**self.facts, **run.update.facts(self._replicated)}
        else:
            self.facts["serves_averages"] = keras_parts.serves_averages(task, run.model)

    def start(self, step: int) -> tuple[Arrays, bool]:
        run = self._run
        if self.stores_start and cast(modern.CustomRun, run).restore_own_start() != step:
            return _values(self._fresh_run(most_steps=1)[0]), False
        return _values(run), self.stores_start

    def initial_values(self) -> Arrays:
        with fixed_initialisers():
            run, _ = self._fresh_run(most_steps=1)
        return _values(run)

    def restart_hooks(self) -> None:
        pass

    def drawn(self) -> list[Drawn]:
        return self._drawn if self._compiles else self.draws.drawn()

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
            plain = functools.partial(internals.eager.retracing_function, reduce=True)
            self._traces[trace] = (trace or plain)(self._probed_step)
        replicas = self._traces[trace](
            [self._arguments(batch, each) for batch, each in zip(self._batches, given)]
        )
        self._run.replicated.broadcast_replica_0()
        results = tf.nest.map_structure(lambda value: internals.eager.numpy_view(value), replicas)
        self._drawn = compiled_draws.described(self._compiled_draws, results)
        return results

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

        def read() -> Arrays:
            return {name: _read(run, name) for name in run.variables}

        return Production(run, run.load, read, predictions, self._with_keyed_draws(run))

    def fingerprints(self, given: Given) -> list[np.ndarray]:
        """From a whole step, since only a trainer knows how its model is called."""
        run = self._run

        def on_replica(arguments: Nest) -> list[Tensor]:
            batch, draws, _ = arguments
            batch = tf.nest.map_structure(tf.identity, batch, expand_composites=True)
            with compiled_draws.taking(draws, self._compiles):
                forward = run.training_step(batch)
            ops = walk.ancestors(walk.elements([forward.outputs, forward.objective]))
            tensors = (tensor for op in probes.of_this_replica(ops) for tensor in op.outputs[:1])
            return [probes.fingerprint(tensor) for tensor in tensors if tensor.dtype.is_floating]

        @tf.function(autograph=False)
        def step(arguments: Sequence[Nest]) -> list[Tensor]:
            per_replica = strategies.per_replica(run.strategy, arguments)
            return run.replicated.on_replicas(lambda each: tf.stack(on_replica(each)), per_replica)

        given = given._replace(gradients={})
        return [*step([self._arguments(batch, given) for batch in self._batches])[0].numpy()]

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
        imposed = {n: [*map(tf.convert_to_tensor, parts)] for n, parts in given.gradients.items()}
        return swapped, {at: tf.constant(each) for at, each in given.draws.items()}, imposed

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
                n: _like(g, late[n], run.variables[gradients.variable_of(n)]) if n in late else g
                for n, g in own.items()
            }

        graph = tf.compat.v1.get_default_graph()
        first = len(graph.get_operations())
        with compiled_draws.taking(draws, self._compiles) as taken:
            if run.mode == "eval":
                result = {"sent": run.evaluation_step(batch).host_tensors}
            elif run.mode == "infer":
                result = {"outputs": _named(run.predict_step(batch))}
            else:
                result = self._training_results(run.training_step(batch, impose))
        self._compiled_draws = [*taken]
        self._note_facts(graph.get_operations()[first:])
        return {**result, "draws": [*taken.values()]}

    def _training_results(self, forward: modern.Pass) -> dict[str, Nest]:
        run, own = self._run, forward.gradients
        raw = list(own.values())
        clipped = raw if self._replicated else run.update.clipped(raw)
        norms = [probes.gradient_norm(each or [tf.zeros([])]) for each in (raw, clipped)]
        return {
            "outputs": _named(keras_parts.named_outputs(forward.outputs)),
            "loss": forward.loss,
            "penalty": forward.penalty,
            "gradients": {name: gradients.parts(gradient)[:2] for name, gradient in own.items()},
            **({} if run.task.loop else {"norms": norms}),  # a trainer's own clipping is unseen
        }

    def _note_facts(self, ops: Sequence[Op]) -> None:
        hidden = compiled_draws.out_of_reach if self._compiles else sites.unkeyed
        self.facts["hidden_draws"] = hidden(ops)
        self.facts["gelu"] = probes.gelu_forms([node for op in ops for node in walk.nodes_of(op)])
        handles = [each.handle for each in strategies.copies(self._run.step_counter)]
        captures = tf.compat.v1.get_default_graph().captures
        counters = [inner.op for outer, inner in captures if any(outer is h for h in handles)]
        self.facts["turns"] = late.turns(ops, counters)

    def _with_keyed_draws(self, run: TaskRun) -> Sites:
        """Each trace of the run's steps then counts its random ops alike."""
        draws = Sites()

        def keyed(first: int, step: Callable[..., Nest], *args: Nest) -> Nest:
            graph = tf.compat.v1.get_default_graph()
            known = len(graph.get_operations())
            with draws.building():
                result = step(*args)
            draws.adopt(probes.of_this_replica(graph.get_operations()[known:]))
            draws.renumber(probes.of_this_replica(graph.get_operations()[known:]), first)
            return result

        steps = [(run, name, 0) for name in ("training_step", "evaluation_step", "predict_step")]
        on_host = [(run.scores, "update", _ON_HOST)] if run.mode == "eval" else []
        for owner, name, first in [] if self._compiles else [*steps, *on_host]:
            setattr(owner, name, functools.partial(keyed, first, getattr(owner, name)))
        return draws


@contextlib.contextmanager
def fixed_initialisers() -> Iterator[None]:
    """Keras's initialisers meanwhile get the fixed draws that the reference's were given."""

    def fixed(op_type: str, result: Tensor) -> Tensor:
        if (kind := numbers.kind_of(op_type)) not in numbers.FLOAT_KINDS:
            return result
        dtype = result.dtype.as_numpy_dtype
        return tf.constant(numbers.floats(str(kind), numbers.FIXED, result.shape, dtype))

    # Keras runs an initialiser eagerly, or traces it, by where its layer is first called.
    with internals.eager.replacing_results(fixed), FixedSites().building(initialisers=True):
        yield


def _fresh_run(
    task: Task, mode: str, options: Options, most_steps: int
) -> tuple[TaskRun, InputConditions]:
    """The seed makes its layers' draws repeat."""
    conditions = InputConditions()
    with conditions.building():
        dataset = keras_parts.load_dataset(task, mode)
    strategy, jit = strategies.choose(options), options.jit or False
    kind = modern.run_class(task)
    run = kind(task, dataset, mode, strategy, jit, seed=determinism.SEED, most_steps=most_steps)
    return run, conditions


def _values(run: TaskRun) -> Arrays:
    return arrays.stored(arrays.Computed(run.variables, functools.partial(_read, run)))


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
