"""A Task's Keras model, optimizer and metrics, built inside a TF1 graph."""

from __future__ import annotations

import collections
import contextlib
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals, scopes
from tpu_compat.checkpoints.keras_weights import assign, is_keras_3, named_weights, tf_variable
from tpu_compat.graph import walk
from tpu_compat.task import native, v1_optimizers
from tpu_compat.task.definition import Task
from tpu_compat.task.keras_rule import KerasRule

_COMPARES_IDENTITY = re.compile(
    r"tensorflow\.|tpu_compat\.|tf_keras\.src\.(engine|backend|utils)|weakref|collections|inspect"
)


@contextlib.contextmanager
def _tensor_equality() -> Iterator[None]:
    """In a TF1 graph `x == 0` is plain False. Native code means an element-wise comparison."""

    def comparing(plain: Any, compare: Any) -> Any:
        def operator(left: Any, right: Any) -> Any:
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if right is None or _COMPARES_IDENTITY.match(caller):
                return plain(left, right)
            return compare(left, right)

        return operator

    with contextlib.ExitStack() as stack:
        for cls in (tf.Tensor, tf.compat.v2.Variable):
            for name, compare in (("__eq__", tf.equal), ("__ne__", tf.not_equal)):
                stack.enter_context(
                    scopes.replaced(cls, name, comparing(getattr(cls, name), compare))
                )
        yield


class Template:
    """The model as eager Keras builds it: the source of names, shapes and initial values."""

    def __init__(self, task: Task, features: Any, seed: int | None) -> None:
        specs = tf.nest.map_structure(tf.type_spec_from_value, features)
        self._created: list[tuple[Any, Any]] = []
        with scopes.eager(), tf.variable_creator_scope(self._note):
            self.model = native.build_model(task, specs, seed)
        self.weights = named_weights(self.model)
        chosen = {id(weight) for weight in self.model.trainable_weights}
        self.trainable = [name for name, weight in self.weights.items() if id(weight) in chosen]
        self._task = task

    @_tensor_equality()
    def call(self, features: Any, training: bool, variables: Mapping[str, Any]) -> Any:
        """Run the model on the graph's `variables`. Returns (outputs, losses, update ops)."""
        graph = tf.get_default_graph()
        by_id = {id(tf_variable(w)): variables[name] for name, w in self.weights.items()}
        if is_keras_3(self.model):
            return self._call_keras_3(features, training, by_id)
        waiting = collections.defaultdict(collections.deque)  # type: ignore[var-annotated]
        for key, variable in self._created:
            if id(variable) in by_id:
                waiting[key].append(by_id[id(variable)])

        def reuse(create: Any, **kwargs: Any) -> Any:
            return waiting[_key(kwargs)].popleft() if waiting[_key(kwargs)] else create(**kwargs)

        with tf.variable_creator_scope(reuse):
            model = self._task.model()
            if model is self.model:
                raise ValueError(
                    "model() must build a fresh model at each call, not return the same one."
                )
            first = len(graph.get_operations())
            outputs = native.call_model(self._task, model, features, training)
        new = graph.get_operations()[first:]
        updates = [op for op in new if any(writes for _, writes in walk.accesses(op))]
        # A functional model also holds the losses of the placeholders that it was defined on.
        inputs = {tensor.name for tensor in walk.elements(features)}
        losses = [loss for loss in model.losses if not _needs_placeholder(loss, inputs)]
        return outputs, losses, updates if training else []

    def _call_keras_3(self, features: Any, training: bool, by_id: Mapping[int, Any]) -> Any:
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
        outputs, after, losses = model.stateless_call(
            [tf.identity(variable) for variable in trainable],
            before,
            *native.arguments_of(self._task, features),
            training=training,
            return_losses=True,
        )
        changed = [(v, new) for v, old, new in zip(others, before, after) if new is not old]
        return outputs, losses, [v.assign(new, read_value=False) for v, new in changed if training]

    def _note(self, create: Any, **kwargs: Any) -> Any:
        self._created.append((_key(kwargs), create(**kwargs)))
        return self._created[-1][1]


@_tensor_equality()
def minimize(
    task: Task, loss: Any, weights: Mapping[str, Any], on_tpu: bool
) -> tuple[Any, dict[str, Any]]:
    """The task's optimizer on `loss`, one replica's mean. Returns the op and the state to save."""
    replicas = internals.tpu_function.get_tpu_context().number_of_shards if on_tpu else 1
    found = tf.gradients(loss / replicas if replicas > 1 else loss, list(weights.values()))
    if all(gradient is None for gradient in found):
        raise ValueError("The loss does not depend on any trainable weight of the model.")
    if on_tpu:
        found = [g if g is None else tf.tpu.cross_replica_sum(g) for g in found]
    step, known = tf.train.get_global_step(), len(tf.global_variables())
    optimizer = task.require("optimizer")()
    if isinstance(optimizer, tf.train.Optimizer):
        pairs = [(g, w) for g, w in zip(found, weights.values()) if g is not None]
        with tf.control_dependencies([v1_optimizers.unwrapped(optimizer).apply_gradients(pairs)]):
            update = step.assign_add(1, read_value=False)
        return update, _slot_names(tf.global_variables()[known:], weights)
    with tf.init_scope():
        rule = KerasRule(optimizer, weights)
        outermost = tf.get_default_graph()
        outermost._tpu_compat_rate = rule.rate(step)
        outermost._tpu_compat_keras_rule = rule
    saved = {id(variable) for variable in rule.state.values()}
    for variable in tf.global_variables()[known:]:
        if id(variable) not in saved:
            forget(variable)
            tf.add_to_collection(tf.GraphKeys.LOCAL_VARIABLES, variable)
            if variable is getattr(optimizer, "_current_learning_rate", None):
                assign(variable, 0.0)  # its own initialiser reads the counter, in no set order

    # Keras optimizers count on a tf.function's program order.
    @tf.function(autograph=False)
    def keras_update(gradients: Sequence[Any]) -> Any:
        rule.iterations.assign(tf.cast(step, rule.iterations.dtype))
        rule.apply(gradients)
        return step.assign_add(1)

    return keras_update(found).op, rule.state


@_tensor_equality()
def mean_loss(task: Task, labels: Any, outputs: Any, penalties: Sequence[Any]) -> Any:
    loss = tf.reduce_mean(native.loss_values(task, labels, outputs))
    return plus(loss, penalties)


def plus(loss: Any, penalties: Sequence[Any]) -> Any:
    return tf.add_n([loss, *(tf.cast(tf.reduce_sum(term), loss.dtype) for term in penalties)])


def metric_ops(task: Task, labels: Any, outputs: Any) -> tuple[Any, list[Any]]:
    """The task's metrics, as TPUEstimatorSpec's eval_metrics."""
    structure = (() if labels is None else labels, outputs)

    @_tensor_equality()
    def metric_fn(*tensors: Any) -> dict[str, Any]:
        labels, outputs = tf.nest.pack_sequence_as(structure, tensors)
        found = {}
        for name, metric in native.build_metrics(task).items():
            if hasattr(metric, "update_state"):
                for variable in metric.variables:
                    forget(tf_variable(variable))
                    tf.add_to_collection(tf.GraphKeys.LOCAL_VARIABLES, tf_variable(variable))
                update = tf.function(lambda *given, m=metric: (m.update_state(*given), 0)[1])
                found[name] = (metric.result(), update(labels, outputs))
            else:
                values = native.metric_values(name, metric, labels, outputs)
                found.update({key: tf.metrics.mean(value) for key, value in values.items()})
        return found

    return metric_fn, tf.nest.flatten(structure)


def saving(
    variables: Mapping[str, Any], config: Any, scaffold: Any = None, init_fn: Any = None
) -> Any:
    """A Scaffold that saves `variables` under the given names. Call it outside replicated code."""
    named = {**variables, "global_step": tf.train.get_global_step()}
    tf.get_default_graph()._tpu_compat_variables = named
    saver = tf.train.Saver(
        named,
        sharded=True,
        max_to_keep=config.keep_checkpoint_max,
        keep_checkpoint_every_n_hours=config.keep_checkpoint_every_n_hours,
        save_relative_paths=True,
    )
    return tf.train.Scaffold(saver=saver, init_fn=init_fn, copy_from_scaffold=scaffold)


def local_variable(value: Any) -> Any:
    collections = [tf.GraphKeys.LOCAL_VARIABLES]
    return tf.Variable(value, trainable=False, collections=collections, use_resource=True)


def forget(variable: Any) -> None:
    """Take a variable out of the graph's books, so that it is neither saved nor initialised."""
    for key in (
        tf.GraphKeys.GLOBAL_VARIABLES,
        tf.GraphKeys.TRAINABLE_VARIABLES,
        tf.GraphKeys.LOCAL_VARIABLES,
    ):
        listed = tf.get_collection_ref(key)
        listed[:] = [each for each in listed if each is not variable]


def _slot_names(slots: Sequence[Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    """The names that TF1 would give, had no other optimizer taken them first."""
    renamed = {weight.op.name: name for name, weight in weights.items()}
    found, counts = {}, collections.Counter()  # type: ignore[var-annotated]
    for variable in slots:
        owner, _, slot = variable.op.name.rpartition("/")
        owner = next((new for old, new in renamed.items() if f"/{owner}".endswith(f"/{old}")), "")
        base = f"{owner}/{re.sub(r'_[0-9]+$', '', slot)}".lstrip("/")
        found[f"{base}_{counts[base]}" if counts[base] else base] = variable
        counts[base] += 1
    return found


def _key(creation: Mapping[str, Any]) -> Any:
    shape = creation.get("shape")
    return creation.get("name"), None if shape is None else tuple(tf.TensorShape(shape).as_list())


def _needs_placeholder(tensor: Any, inputs: Any) -> bool:
    order = walk.ancestors([tensor], inputs)
    return any(op.type == "Placeholder" and op.outputs[0].dtype != tf.resource for op in order)
