"""A Task's Keras model, optimizer and metrics, built inside a TF1 graph."""

from __future__ import annotations

import collections
import contextlib
import functools
import re
import sys
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import internals, patching, scopes
from tpu_compat.capture.notes import GraphNotes
from tpu_compat.checkpoints.keras_weights import assign, named_weights
from tpu_compat.checkpoints.layouts import Layout
from tpu_compat.errors import UnsupportedError
from tpu_compat.graph import walk
from tpu_compat.internals.keras import is_keras_3, tf_variable
from tpu_compat.optimizers import tf1_optimizers
from tpu_compat.optimizers.keras_update import KerasUpdate
from tpu_compat.task import keras_parts
from tpu_compat.task.definition import Task
from tpu_compat.types import (
    Gradient,
    KerasModel,
    Nest,
    Op,
    RunConfig,
    Scaffold,
    Tensor,
    Variable,
    Weight,
)

_COMPARES_IDENTITY = re.compile(
    r"tensorflow\.|tpu_compat\.|tf_keras\.src\.(engine|backend|utils)|weakref|collections|inspect"
)


@contextlib.contextmanager
def _tensor_equality() -> Iterator[None]:
    """In a TF1 graph `x == 0` is plain False. Native code means an element-wise comparison."""

    def operator(
        compare: Callable[..., Tensor], plain: Callable[..., bool], left: Tensor, right: object
    ) -> Tensor | bool:
        caller = sys._getframe(2).f_globals.get("__name__", "")  # past patching's own frame
        if right is None or _COMPARES_IDENTITY.match(caller):
            return plain(left, right)
        return compare(left, right)

    with contextlib.ExitStack() as stack:
        for cls in (tf.Tensor, tf.compat.v2.Variable):
            for name, compare in (("__eq__", tf.equal), ("__ne__", tf.not_equal)):
                stack.enter_context(
                    patching.intercepted(cls, name, functools.partial(operator, compare))
                )
        yield


class ModelCall(NamedTuple):
    """What one call of a Keras model built."""

    outputs: Nest
    losses: list[Tensor]
    updates: list[Op]


class EagerModelTwin:
    """The model as eager Keras builds it: the source of names, shapes and initial values."""

    def __init__(self, task: Task, features: Nest, seed: int | None) -> None:
        specs = tf.nest.map_structure(tf.type_spec_from_value, features)
        self._created: list[tuple[Hashable, Variable]] = []
        with scopes.eager(), tf.variable_creator_scope(self._note):
            self.model = keras_parts.build_model(task, specs, seed)
        self.weights = named_weights(self.model)
        chosen = {id(weight) for weight in self.model.trainable_weights}
        self.trainable = [name for name, weight in self.weights.items() if id(weight) in chosen]
        self._task = task

    @_tensor_equality()
    def call(self, features: Nest, training: bool, variables: Mapping[str, Variable]) -> ModelCall:
        """Run the model on the graph's `variables`, or on tensors that a layout made of them."""
        graph = tf.get_default_graph()
        by_id = {id(tf_variable(w)): variables[name] for name, w in self.weights.items()}
        if is_keras_3(self.model):
            return self._call_keras_3(features, training, by_id)
        waiting = collections.defaultdict(collections.deque)  # type: ignore[var-annotated]
        for key, variable in self._created:
            if id(variable) in by_id:
                waiting[key].append(by_id[id(variable)])

        def reuse(create: Callable[..., Variable], **kwargs: Any) -> Variable:
            return waiting[_key(kwargs)].popleft() if waiting[_key(kwargs)] else create(**kwargs)

        with tf.variable_creator_scope(reuse):
            model = self._task.model()
            if model is self.model:
                raise ValueError(
                    "model() must build a fresh model at each call, not return the same one."
                )
            first = len(graph.get_operations())
            outputs = keras_parts.call_model(self._task, model, features, training)
        new = graph.get_operations()[first:]
        updates = [op for op in new if walk.written_by([op])]
        # A functional model also holds the losses of the placeholders that it was defined on.
        inputs = {tensor.name for tensor in walk.elements(features)}
        losses = [loss for loss in model.losses if not _needs_placeholder(loss, inputs)]
        return ModelCall(outputs, losses, updates if training else [])

    def _call_keras_3(
        self, features: Nest, training: bool, by_id: Mapping[int, Variable]
    ) -> ModelCall:
        model = self.model
        trainable = [by_id[id(tf_variable(v))] for v in model.trainable_variables]
        with scopes.eager():
            starts = [
                None if id(tf_variable(v)) in by_id else v.numpy()
                for v in model.non_trainable_variables
            ]
        with tf.init_scope():  # seed states, which are no weights
            others = [
                by_id[id(tf_variable(v))] if start is None else local_variable(start)
                for v, start in zip(model.non_trainable_variables, starts)
            ]
        before = [tf.identity(variable) for variable in others]
        with internals.graphs.eager_tensors_as(_in_this_graph(model)):
            outputs, after, losses = model.stateless_call(
                [tf.identity(variable) for variable in trainable],
                before,
                *keras_parts.arguments_of(self._task, features),
                training=training,
                return_losses=True,
            )
        changed = [(v, new) for v, old, new in zip(others, before, after) if new is not old]
        return ModelCall(
            outputs, losses, [v.assign(new, read_value=False) for v, new in changed if training]
        )

    def _note(self, create: Callable[..., Variable], **kwargs: Any) -> Variable:
        variable = create(**kwargs)
        self._created.append((_key(kwargs), variable))
        return variable


@_tensor_equality()
def minimize(
    task: Task, loss: Tensor, weights: Mapping[str, Weight], on_tpu: bool
) -> tuple[Op, dict[str, Variable]]:
    """The task's optimizer on `loss`, one replica's mean. Returns the op and the state to save."""
    replicas = internals.tpu_function.get_tpu_context().number_of_shards if on_tpu else 1
    all_gradients = tf.gradients(loss / replicas if replicas > 1 else loss, list(weights.values()))
    if all(gradient is None for gradient in all_gradients):
        raise ValueError("The loss does not depend on any trainable weight of the model.")
    if on_tpu:
        all_gradients = [g if g is None else tf.tpu.cross_replica_sum(g) for g in all_gradients]
    step, known = tf.train.get_global_step(), len(tf.global_variables())
    optimizer = keras_parts.build_optimizer(task, None)
    if isinstance(optimizer, tf.train.Optimizer):
        pairs = [(g, w) for g, w in zip(all_gradients, weights.values()) if g is not None]
        with tf.control_dependencies([tf1_optimizers.unwrapped(optimizer).apply_gradients(pairs)]):
            update = step.assign_add(1, read_value=False)
        return update, _slot_names(tf.global_variables()[known:], weights)
    with tf.init_scope():
        rule = KerasUpdate(optimizer, weights)
        GraphNotes.update(tf.get_default_graph(), learning_rate=rule.rate(step), optimizer=rule)
    saved = {id(variable) for variable in rule.state.values()}
    for variable in tf.global_variables()[known:]:
        if id(variable) not in saved:
            forget(variable)
            tf.add_to_collection(tf.GraphKeys.LOCAL_VARIABLES, variable)
            if variable is internals.optimizers.current_rate_variable(optimizer):
                assign(variable, 0.0)  # its own initialiser reads the counter, in no set order

    # Keras optimizers count on a tf.function's program order.
    @tf.function(autograph=False)
    def keras_update(gradients: Sequence[Gradient]) -> Tensor:
        rule.iterations.assign(tf.cast(step, rule.iterations.dtype))
        rule.apply(gradients)
        return step.assign_add(1)

    return keras_update(all_gradients).op, rule.state


@_tensor_equality()
def mean_loss(
    task: Task, features: Nest, labels: Nest, outputs: Nest, penalties: Sequence[Tensor]
) -> Tensor:
    loss = tf.reduce_mean(keras_parts.loss_values(task, labels, outputs, features))
    return plus(loss, penalties)


def plus(loss: Tensor, penalties: Sequence[Tensor]) -> Tensor:
    return tf.add_n([loss, *(tf.cast(tf.reduce_sum(term), loss.dtype) for term in penalties)])


def metric_ops(
    task: Task, features: Nest, labels: Nest, outputs: Nest
) -> tuple[Callable[..., dict[str, Nest]], list[Tensor]]:
    """The task's metrics, as TPUEstimatorSpec's eval_metrics."""
    wanted = keras_parts.features_for_metrics(task, features)
    structure = (() if labels is None else labels, outputs, wanted)

    @_tensor_equality()
    def metric_fn(*tensors: Any) -> dict[str, Nest]:
        labels, outputs, features = tf.nest.pack_sequence_as(structure, tensors)
        ops = {}
        for name, metric in keras_parts.build_metrics(task).items():
            if hasattr(metric, "update_state"):
                for variable in metric.variables:
                    forget(tf_variable(variable))
                    tf.add_to_collection(tf.GraphKeys.LOCAL_VARIABLES, tf_variable(variable))
                update = tf.function(lambda *given, m=metric: (m.update_state(*given), 0)[1])
                ops[name] = (metric.result(), update(labels, outputs))
            else:
                values = keras_parts.metric_values(name, metric, labels, outputs, features)
                ops.update({key: tf.metrics.mean(value) for key, value in values.items()})
        return ops

    return metric_fn, tf.nest.flatten(structure)


def saving_scaffold(
    variables: Mapping[str, Variable],
    config: RunConfig,
    scaffold: Scaffold | None = None,
    init_fn: Callable[..., None] | None = None,
) -> Scaffold:
    """A Scaffold that saves `variables` under the given names. Call it outside replicated code."""
    named = {**variables, "global_step": tf.train.get_global_step()}
    GraphNotes.update(tf.get_default_graph(), saved_variables=named)
    saver = tf.train.Saver(
        named,
        sharded=True,
        max_to_keep=config.keep_checkpoint_max,
        keep_checkpoint_every_n_hours=config.keep_checkpoint_every_n_hours,
        save_relative_paths=True,
    )
    return tf.train.Scaffold(saver=saver, init_fn=init_fn, copy_from_scaffold=scaffold)


def laid_out(
    layouts: Mapping[str, Layout], variables: Mapping[str, Variable]
) -> dict[str, Variable]:
    """What stands for each weight: its variable, or a tensor that is made from variables."""
    return {
        name: variables[layout.names[0]]
        if layout.is_plain
        else layout.apply(lambda each: tf.convert_to_tensor(variables[each]))
        for name, layout in layouts.items()
    }


def local_variable(value: np.ndarray) -> Variable:
    collections = [tf.GraphKeys.LOCAL_VARIABLES]
    return tf.Variable(value, trainable=False, collections=collections, use_resource=True)


def forget(variable: Variable) -> None:
    """Take a variable out of the graph's books, so that it is neither saved nor initialised."""
    for key in (
        tf.GraphKeys.GLOBAL_VARIABLES,
        tf.GraphKeys.TRAINABLE_VARIABLES,
        tf.GraphKeys.LOCAL_VARIABLES,
    ):
        listed = tf.get_collection_ref(key)
        listed[:] = [each for each in listed if each is not variable]


def _in_this_graph(model: KerasModel) -> Callable[[Tensor], Tensor]:
    """A Keras 3 model is eager, and so are its constants and its lookup layers' tables."""
    tables, layers = {}, [model]
    for layer in layers:
        layers += internals.keras.sublayers(layer)
        for table in vars(layer).values():
            if isinstance(table, tf.compat.v2.lookup.StaticHashTable):
                with scopes.eager():
                    keys, values = (each.numpy() for each in table.export())
                with tf.init_scope():
                    start = tf.lookup.KeyValueTensorInitializer(
                        keys, values, table.key_dtype, table.value_dtype
                    )
                    copy = tf.lookup.StaticHashTable(start, tf.zeros([], table.value_dtype))
                tables[id(table.resource_handle)] = copy.resource_handle

    def convert(tensor: Tensor) -> Tensor:
        if tensor.dtype != tf.resource:
            return tf.constant(tensor.numpy(), tensor.dtype)
        if id(tensor) not in tables:
            raise UnsupportedError(
                "The model holds state that is neither a Keras weight nor a layer's lookup table, so "
                "it cannot go into the model_fn's graph. Swap the loss and the optimizer too."
            )
        return tables[id(tensor)]

    return convert


def _slot_names(slots: Sequence[Variable], weights: Mapping[str, Weight]) -> dict[str, Variable]:
    """The names that TF1 would give, had no other optimizer taken them first."""
    renamed = {weight.op.name: name for name, weight in weights.items()}
    by_name, counts = {}, collections.Counter()  # type: ignore[var-annotated]
    for variable in slots:
        owner, _, slot = variable.op.name.rpartition("/")
        owner = next((new for old, new in renamed.items() if f"/{owner}".endswith(f"/{old}")), "")
        base = f"{owner}/{re.sub(r'_[0-9]+$', '', slot)}".lstrip("/")
        by_name[f"{base}_{counts[base]}" if counts[base] else base] = variable
        counts[base] += 1
    return by_name


def _key(creation: Mapping[str, Any]) -> Hashable:
    shape = creation.get("shape")
    return creation.get("name"), None if shape is None else tuple(tf.TensorShape(shape).as_list())


def _needs_placeholder(tensor: Tensor, inputs: Collection[str]) -> bool:
    order = walk.ancestors([tensor], inputs)
    return any(op.type == "Placeholder" and op.outputs[0].dtype != tf.resource for op in order)
