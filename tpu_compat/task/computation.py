"""A bare TPU computation, or a strategy's step function, as a model_fn."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence

import tensorflow.compat.v1 as tf

from tpu_compat import internals, patching
from tpu_compat.errors import ConversionError
from tpu_compat.graph import gradients, model_boundary, walk
from tpu_compat.graph.lineage import Lineage, input_leaves
from tpu_compat.internals import estimator_lib
from tpu_compat.optimizers.tf1_optimizers import summing_gradients
from tpu_compat.task.signatures import call_with_named
from tpu_compat.types import EstimatorSpec, InputFn, ModelFn, Nest, Op, Params, Tensor


def model_fn_for(computation: Callable[..., Nest], input_fn: InputFn) -> ModelFn:
    if hasattr(computation, "_build"):
        raise TypeError(
            "A Sonnet module belongs to one graph, and a Task builds several. Pass a function that "
            "constructs it, such as lambda inputs: MyModule()(inputs)."
        )
    parameters = inspect.signature(computation).parameters.values()
    count = sum(
        each.default is each.empty and each.kind is not each.VAR_KEYWORD for each in parameters
    )

    def model_fn(features: Nest, labels: Nest, mode: str, params: Params) -> EstimatorSpec:
        if mode == "infer":
            labels = _blank_labels(input_fn, params, features)
        batch = features if labels is None else (features, labels)
        with (
            _as_on_a_tpu(params["use_tpu"], batch, count == 1),
            gradients.noting_gradients() as calls,
        ):
            returned = computation(*[(), (batch,), (features, labels)][min(count, 2)])
        leaves = [leaf for leaf in tf.nest.flatten(returned) if leaf is not None]
        tensors = [
            tf.convert_to_tensor(leaf) for leaf in leaves if not isinstance(leaf, tf.Operation)
        ]
        loss = _loss(tensors, calls)
        spec = estimator_lib.tpu_estimator.TPUEstimatorSpec
        inputs = input_leaves(features, labels)
        if mode == "infer":
            return spec(mode, predictions=_predictions([*tensors, loss], inputs))
        if mode == "eval":
            if walk.written_by(walk.ancestors([loss])):
                loss = model_boundary.unscaled(calls[0].objectives[0]) if calls else loss
            return spec(mode, loss=loss)
        return spec(mode, loss=loss, train_op=counting_steps([*leaves, loss]))

    return model_fn


def counting_steps(work: Nest) -> Op:
    """One op that runs `work` and advances the global step, unless `work` does that itself."""
    roots = walk.elements(work)
    step = tf.train.get_or_create_global_step()
    if step.op.name in map(walk.variable_name, walk.written_by(walk.ancestors(roots))):
        return tf.group(roots)
    with tf.control_dependencies(roots):
        return step.assign_add(1, read_value=False)


@contextlib.contextmanager
def _as_on_a_tpu(on_tpu: bool, batch: Nest, is_step_function: bool) -> Iterator[None]:
    flat = tf.nest.flatten(batch)
    handlers: dict[str, Callable[..., Nest]] = {
        "infeed_dequeue_tuple": lambda *args, **kwargs: flat,
        "infeed_dequeue": lambda *args, **kwargs: flat[0],
    }
    with contextlib.ExitStack() as stack:
        if not on_tpu:
            stack.enter_context(internals.graphs.as_one_shard())
            handlers["cross_replica_sum"] = lambda _, x, *args, **kwargs: tf.convert_to_tensor(x)
        elif is_step_function:
            stack.enter_context(summing_gradients())
        for name, handler in handlers.items():
            stack.enter_context(patching.intercepted(internals.gen_tpu_ops, name, handler))
        yield


def _blank_labels(input_fn: InputFn, params: Params, features: Nest) -> Nest:
    """A computation has no PREDICT mode. It gets zeros as labels, and no prediction may use them."""
    with tf.Graph().as_default():
        result = call_with_named(input_fn, params=params, mode="train", config=None)
        labels = estimator_lib.util.parse_input_fn_result(result)[1]
    first = tf.nest.flatten(features)[0]
    rows = first.shape.as_list()[0] or tf.shape(first)[0]

    def blank(label: Tensor) -> Tensor:
        return tf.identity(
            tf.zeros([rows, *(n or 1 for n in label.shape.as_list()[1:])], label.dtype)
        )

    return None if labels is None else tf.nest.map_structure(blank, labels)


def _loss(tensors: Sequence[Tensor], calls: Sequence[gradients.GradientCall]) -> Tensor:
    """The first scalar that it returns, or else what it differentiates."""
    scalars = [tensor for tensor in tensors if tensor.dtype.is_floating and tensor.shape.rank == 0]
    if scalars or calls:
        return (
            scalars[0]
            if scalars
            else tf.reduce_mean(model_boundary.unscaled(calls[0].objectives[0]))
        )
    floats = [tensor for tensor in tensors if tensor.dtype.is_floating]
    if not floats:
        raise ConversionError(
            "The computation returns no float tensor and takes no gradient. Return its loss."
        )
    return tf.reduce_mean(floats[0])


def _predictions(tensors: Sequence[Tensor], inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """The last tensors with a batch dimension that the model computes without the labels."""
    lineage = Lineage.trace(tensors, inputs)

    def is_output(tensor: Tensor) -> bool:
        usable = bool(tensor.shape.rank) and tensor.dtype.is_floating
        return usable and not (
            internals.graphs.is_stateful(tensor.op) or lineage.needs_labels(tensor)
        )

    outputs = lineage.last_that(is_output, tensors)
    if not outputs:
        raise ConversionError(
            "The computation has no per-example result that is free of the labels. Return one."
        )
    return {
        f"output_{index}" if index else "output": tensor for index, tensor in enumerate(outputs)
    }
