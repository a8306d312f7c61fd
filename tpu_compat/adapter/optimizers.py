"""Turns a model_fn's TF1 optimizer into the Keras optimizer that continues the same run."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import files, log, scopes
from tpu_compat.adapter import modes, packing
from tpu_compat.adapter.convert import keras_module
from tpu_compat.checkpoints import keras_weights, state
from tpu_compat.checkpoints.matching import pair_up, slot_owner, some
from tpu_compat.errors import CheckpointError, ConversionError
from tpu_compat.graph import gradients, walk
from tpu_compat.graph.anatomy import Lineage
from tpu_compat.modern import strategies
from tpu_compat.modern.runtime import GraphRuntime
from tpu_compat.task import v1_optimizers
from tpu_compat.task.keras_rule import KerasRule

_KEEP_IT = (
    "Keep the TF1 optimizer and swap the other parts, with task.replace(model=..., loss=...)."
)
# These touch only the listed rows of a sparse gradient. Of the Keras optimizers, only tf-keras's
# legacy ones do the same.
_ROW_WISE = ("Tf1Momentum", "RMSprop", "Adadelta", "Ftrl")


def to_keras_optimizer(
    task: Any, model: Any, checkpoint: Any = None, *, mapping: Any = None
) -> Any:
    """The Keras optimizer for `model` with the rule, schedule and clipping of `task`'s model_fn.

    With `checkpoint`, it also has that checkpoint's slots and step. `model` is a built Keras model,
    converted or hand-written; its weights are left as they are.

    Raises:
      ConversionError: if no Keras optimizer does the same, saying why.
    """
    flavour = keras_module(3 if keras_weights.is_keras_3(model) else 2)
    with scopes.detached():
        built, optimizer, applied = _find_optimizer(task)
        name, arguments = _recipe(optimizer)
        arguments.update(_clipping(built, applied), learning_rate=_rate(built, optimizer, flavour))
    sparse = any(isinstance(gradient, tf.IndexedSlices) for gradient, _ in applied)
    result = _construct(flavour, name, arguments, sparse)
    trainable = {id(weight) for weight in model.trainable_weights}
    weights = {n: w for n, w in keras_weights.named_weights(model).items() if id(w) in trainable}
    shapes = {variable.op.name: variable.shape.as_list() for _, variable in applied}
    pairing = pair_up(
        shapes, {n: list(w.shape) for n, w in weights.items()}, files.read_mapping(mapping)
    )
    if unpaired := [*pairing.missing, *pairing.misshapen]:
        raise ConversionError(
            f"The model_fn trains nothing like {some(unpaired)}. Check the shapes, or pass mapping=."
        )
    rule = KerasRule(result, {pairing.pairs[name]: weight for name, weight in weights.items()})
    for slot, variable in rule.state.items():
        if slot.endswith("/RMSProp"):
            keras_weights.assign(variable, np.ones(variable.shape))
    if checkpoint is not None:
        _restore(rule, state.locate(checkpoint), arguments, shapes)
    return result


def _find_optimizer(task: Any) -> tuple[modes.ModeGraph, Any, list[Any]]:
    apply, found = tf.train.Optimizer.apply_gradients, []

    def noted(optimizer: Any, pairs: Any, *args: Any, **kwargs: Any) -> Any:
        found.append((optimizer, [(g, v) for g, v in pairs if g is not None]))
        return apply(optimizer, found[-1][1], *args, **kwargs)

    with scopes.replaced(tf.train.Optimizer, "apply_gradients", noted):
        built = modes.build(modes.source_of(task), "train", any_batch=False)
    if len(found) != 1:
        cause = (
            f"uses {len(found)} optimizers"
            if found
            else "updates its variables with a rule of its own"
        )
        raise ConversionError(
            f"The model_fn {cause}, so no Keras optimizer does the same. {_KEEP_IT}"
        )
    if any(name.endswith("ExponentialMovingAverage") for name in built.variables):
        log.logger.warning(
            "the model_fn also keeps moving averages, and the Keras optimizer does not."
        )
    return built, *found[0]


def _recipe(optimizer: Any) -> tuple[str, dict[str, Any]]:
    def value(name: str) -> float:
        found = getattr(optimizer, f"_{name}")
        if tf.is_tensor(found) and (found := tf.get_static_value(found)) is None or callable(found):
            raise ConversionError(
                f"The optimizer's {name} changes over the run, which Keras's cannot. {_KEEP_IT}"
            )
        return float(found)

    kind, train = type(optimizer), tf.train
    if kind in (train.ProximalGradientDescentOptimizer, train.ProximalAdagradOptimizer):
        if not (value("l1_regularization_strength") or value("l2_regularization_strength")):
            kind = (
                train.AdagradOptimizer
                if kind is train.ProximalAdagradOptimizer
                else train.GradientDescentOptimizer
            )
    if kind is train.GradientDescentOptimizer:
        return "SGD", {}
    if kind is train.MomentumOptimizer:
        return "Tf1Momentum", dict(momentum=value("momentum"), nesterov=optimizer._use_nesterov)
    if kind is train.AdamOptimizer:
        return "Adam", dict(beta_1=value("beta1"), beta_2=value("beta2"), epsilon=value("epsilon"))
    if kind is train.AdagradOptimizer:
        return "Adagrad", dict(
            initial_accumulator_value=value("initial_accumulator_value"), epsilon=0.0
        )
    if kind is train.AdadeltaOptimizer:
        return "Adadelta", dict(rho=value("rho"), epsilon=value("epsilon"))
    if kind is train.RMSPropOptimizer:
        # Without momentum, the legacy Keras class moves epsilon outside the root.
        momentum = value("momentum") or 1e-30
        return "RMSprop", dict(
            rho=value("decay"),
            momentum=momentum,
            epsilon=value("epsilon"),
            centered=optimizer._centered,
        )
    if kind is train.FtrlOptimizer:
        same = ["learning_rate_power", "initial_accumulator_value", "beta"]
        same += [f"{each}_regularization_strength" for each in ("l1", "l2", "l2_shrinkage")]
        return "Ftrl", {name: value(name) for name in same}
    raise ConversionError(f"Keras has no counterpart of this {kind.__name__}. {_KEEP_IT}")


def _construct(flavour: Any, name: str, arguments: dict[str, Any], sparse: bool) -> Any:
    classes = flavour.keras.optimizers
    if sparse and name in _ROW_WISE:
        if not hasattr(flavour.Tf1Momentum, "get_slot"):
            raise ConversionError(
                f"On sparse gradients TF1's {name} updates only the rows that were used, and no "
                "Keras 3 optimizer does. Use a tf-keras model."
            )
        classes = classes.legacy
    return (flavour.Tf1Momentum if name == "Tf1Momentum" else getattr(classes, name))(**arguments)


def _rate(built: modes.ModeGraph, optimizer: Any, flavour: Any) -> Any:
    with scopes.building(built.graph):
        rate = v1_optimizers.rate_of(optimizer)
    if (constant := tf.get_static_value(rate)) is not None:
        return float(constant)
    lineage = Lineage.trace([rate], built.inputs)
    readers = [op for op in lineage.order if any(True for _ in walk.accesses(op))]
    if (
        lineage.inputs[rate.name]
        or lineage.variables[rate.name] - {"global_step"}
        or any(op.type != "ReadVariableOp" for op in readers)
    ):
        raise ConversionError(
            f"The learning rate is not a plain function of the global step. {_KEEP_IT}"
        )
    reads = [op.outputs[0].name for op in readers]
    return flavour.Tf1Schedule(packing.pack_graph(built.graph, [rate]), rate.name, reads)


def _clipping(built: modes.ModeGraph, applied: Sequence[Any]) -> dict[str, float]:
    """Feed the graph small and huge gradients, and see which of Keras's options does the same."""
    ends = [gradients.parts(gradient)[0] for gradient, _ in applied]
    calls = gradients.used_by(built.calls, walk.ancestors(ends))
    raw = {v.op.name: gradients.parts(g) for c in calls for v, g in zip(c.variables, c.gradients)}
    starts = [raw.get(variable.op.name, [None])[0] for _, variable in applied]
    if all(start is end for start, end in zip(starts, ends)):
        return {}
    rng = np.random.default_rng(0)
    runtime = GraphRuntime(built.graph, strategies.local())
    trials = []
    with contextlib.closing(runtime), contextlib.suppress(tf.errors.OpError, AttributeError):
        for scale in (1e6, 1e-6, 1.0):
            fed = [
                scale * rng.standard_normal([d or 2 for d in t.shape.as_list()], "f")
                for t in starts
            ]
            found = runtime.run(ends, {tensor.name: value for tensor, value in zip(starts, fed)})
            trials.append((fed, [value.numpy() for value in found]))
    if len(trials) == 3:
        huge = trials[0][1]
        limits = {
            "": 0.0,
            "global_clipnorm": _norm(huge),
            "clipnorm": _norm(huge[:1]),
            "clipvalue": max(float(np.abs(each).max()) for each in huge),
        }
        for option, limit in limits.items():
            limit = float(f"{limit:.6g}")
            pairs = (
                pair for fed, found in trials for pair in zip(_clip(option, limit, fed), found)
            )
            if all(np.allclose(ours, theirs, rtol=1e-4, atol=0) for ours, theirs in pairs):
                return {option: limit} if option else {}
    raise ConversionError(
        f"The model_fn changes its gradients in a way that is not plain clipping. {_KEEP_IT}"
    )


def _clip(option: str, limit: float, found: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    if option == "clipvalue":
        return [np.clip(each, -limit, limit) for each in found]
    if option == "clipnorm":
        return [each * min(1, limit / _norm([each])) for each in found]
    return [each * min(1, limit / _norm(found)) for each in found] if option else found


def _norm(arrays: Sequence[np.ndarray]) -> float:
    return math.sqrt(sum(float(np.square(each, dtype=np.float64).sum()) for each in arrays))


def _restore(rule: KerasRule, prefix: str, arguments: Mapping[str, Any], weights: Any) -> None:
    stored = state.shapes(prefix)
    by_owner = {"/".join(owner): name for name in stored if (owner := slot_owner(name, weights))}
    if missing := [name for name in rule.state if name not in by_owner]:
        raise CheckpointError(
            f"{prefix} lacks the slots {some(missing, 3)}. Pass a checkpoint that this task trained."
        )
    step = state.global_step(prefix)
    powers = state.read(prefix, [name for name in stored if name.endswith("beta2_power")])
    for power in powers.values():
        if not math.isclose(power, arguments["beta_2"] ** (step + 1), rel_tol=1e-2, abs_tol=1e-6):
            raise ConversionError(
                f"In {prefix}, Adam has taken another number of steps than the global step ({step}) "
                f"says, and Keras has one counter for both. {_KEEP_IT}"
            )
    values = state.read(prefix, [by_owner[name] for name in rule.state])
    for name, variable in rule.state.items():
        keras_weights.assign(variable, values[by_owner[name]])
    keras_weights.assign(rule.iterations, step)
