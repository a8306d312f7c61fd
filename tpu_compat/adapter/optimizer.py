"""Turns a model_fn's TF1 optimizer into the Keras optimizer that continues the same run."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import files, internals, log, scopes
from tpu_compat.adapter import serialization
from tpu_compat.adapter.convert import keras_module
from tpu_compat.adapter.schedule import PackedRate
from tpu_compat.capture import modes
from tpu_compat.capture.model_fn import ModelFnCall
from tpu_compat.checkpoints import keras_weights, state
from tpu_compat.checkpoints.matching import pair_up, slot_owner
from tpu_compat.errors import CheckpointError, ConversionError, abbreviate
from tpu_compat.frontend.install import ensure_installed
from tpu_compat.graph import gradients, walk
from tpu_compat.graph.lineage import Lineage
from tpu_compat.graph.replay import Replay
from tpu_compat.internals.keras import is_keras_3
from tpu_compat.optimizers import table, tf1_optimizers
from tpu_compat.optimizers.keras_update import KerasUpdate
from tpu_compat.task.definition import Task
from tpu_compat.task.model_fns import source_of
from tpu_compat.types import (
    Gradient,
    KerasModel,
    KerasOptimizer,
    NameMapping,
    StrPath,
    Tensor,
    Tf1Optimizer,
    Variable,
)

_KEEP_IT = (
    "Keep the TF1 optimizer and swap the other parts, with task.replace(model=..., loss=...)."
)

ensure_installed()


def to_keras_optimizer(
    task: Task,
    model: KerasModel,
    checkpoint: StrPath | None = None,
    *,
    mapping: NameMapping | None = None,
) -> KerasOptimizer:
    """The Keras optimizer for `model` with the rule, schedule and clipping of `task`'s model_fn.

    With `checkpoint`, it also has that checkpoint's slots and step. `model` is a built Keras model,
    converted or hand-written; its weights are left as they are.

    Raises:
      ConversionError: if no Keras optimizer does the same, saying why.
    """
    flavour = keras_module(3 if is_keras_3(model) else 2)
    with scopes.detached():
        built, (optimizer, applied) = _find_optimizer(task)
        row = _row_for(optimizer)
        arguments = _keras_arguments(row, optimizer)
        arguments.update(_clipping(built, applied), learning_rate=_rate(built, optimizer, flavour))
    sparse = any(isinstance(gradient, tf.IndexedSlices) for gradient, _ in applied)
    result = _construct(flavour, row, arguments, sparse)
    trainable = {id(weight) for weight in model.trainable_weights}
    weights = {n: w for n, w in keras_weights.named_weights(model).items() if id(w) in trainable}
    shapes = {variable.op.name: variable.shape.as_list() for _, variable in applied}
    pairing = pair_up(
        shapes, {n: list(w.shape) for n, w in weights.items()}, files.read_mapping(mapping)
    )
    if unpaired := [*pairing.missing, *pairing.misshapen]:
        raise ConversionError(
            f"The model_fn trains nothing like {abbreviate(unpaired)}. Check the shapes, or pass mapping=."
        )
    update = KerasUpdate(result, {pairing.pairs[name]: weight for name, weight in weights.items()})
    update.start_as_tf1_does()
    if checkpoint is not None:
        _restore(update, state.locate(checkpoint), arguments, shapes)
    return result


def _find_optimizer(task: Task) -> tuple[ModelFnCall, tf1_optimizers.Application]:
    applications: list[tf1_optimizers.Application] = []
    noting = tf1_optimizers.noting_applications(applications)
    built = modes.capture_for_conversion(source_of(task), "train", observers=[noting])
    if len(applications) != 1:
        cause = (
            f"uses {len(applications)} optimizers"
            if applications
            else "updates its variables with a rule of its own"
        )
        raise ConversionError(
            f"The model_fn {cause}, so no Keras optimizer does the same. {_KEEP_IT}"
        )
    if any(name.endswith(table.TF1_AVERAGE) for name in built.variables):
        log.logger.warning(
            "the model_fn also keeps moving averages, and the Keras optimizer does not."
        )
    return built, applications[0]


def _row_for(optimizer: Tf1Optimizer) -> table.Row:
    for row in table.rows_for_tf1(optimizer):
        if all(_constant(optimizer, name) == value for name, value in row.when.items()):
            return row
    raise ConversionError(
        f"Keras has no counterpart of this {type(optimizer).__name__}. {_KEEP_IT}"
    )


def _keras_arguments(row: table.Row, optimizer: Tf1Optimizer) -> dict[str, Any]:
    arguments = {name: _constant(optimizer, source) for name, source in row.arguments.items()}
    return {**arguments, **{k: v for k, v in row.if_zero.items() if not arguments.get(k)}}


def _constant(optimizer: Tf1Optimizer, name: str) -> float:
    value = internals.optimizers.tf1_argument(optimizer, name)
    if tf.is_tensor(value) and (value := tf.get_static_value(value)) is None or callable(value):
        raise ConversionError(
            f"The optimizer's {name} changes over the run, which Keras's cannot. {_KEEP_IT}"
        )
    return value if isinstance(value, bool) else float(value)


def _construct(
    flavour: ModuleType, row: table.Row, arguments: Mapping[str, Any], sparse: bool
) -> KerasOptimizer:
    classes, name = flavour.keras.optimizers, row.keras_class
    if sparse and row.row_wise:
        if not hasattr(flavour.Tf1Momentum, "get_slot"):
            raise ConversionError(
                f"On sparse gradients TF1's {name} updates only the rows that were used, and no "
                "Keras 3 optimizer does. Use a tf-keras model."
            )
        classes = classes.legacy
    return getattr(flavour if hasattr(flavour, name) else classes, name)(**arguments)


def _rate(built: ModelFnCall, optimizer: Tf1Optimizer, flavour: ModuleType) -> float | PackedRate:
    with scopes.building(built.graph):
        rate = tf1_optimizers.rate_of(optimizer)
    assert rate is not None  # each optimizer of the table has one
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
    return flavour.Tf1Schedule(serialization.pack_graph(built.graph, [rate]), rate.name, reads)


def _clipping(built: ModelFnCall, applied: Sequence[tuple[Gradient, Variable]]) -> dict[str, float]:
    """Feed the graph small and huge gradients, and see which of Keras's options does the same."""
    ends = [gradients.parts(gradient)[0] for gradient, _ in applied]
    calls = gradients.used_by(built.gradient_calls, walk.ancestors(ends))
    raw = {v.op.name: gradients.parts(g) for c in calls for v, g in zip(c.variables, c.gradients)}
    starts: list[Tensor] = [raw[v.op.name][0] for _, v in applied if v.op.name in raw]
    if len(starts) == len(ends) and all(start is end for start, end in zip(starts, ends)):
        return {}
    if len(starts) == len(ends) and (trials := _try_out(starts, ends)):
        huge = trials[0].applied
        limits = {
            "": 0.0,
            "global_clipnorm": _norm(huge),
            "clipnorm": _norm(huge[:1]),
            "clipvalue": max(float(np.abs(each).max()) for each in huge),
        }
        for option, limit in limits.items():
            limit = float(f"{limit:.6g}")
            pairs = (
                pair for fed, clipped in trials for pair in zip(_clip(option, limit, fed), clipped)
            )
            if all(np.allclose(expected, actual, rtol=1e-4, atol=0) for expected, actual in pairs):
                return {option: limit} if option else {}
    raise ConversionError(
        f"The model_fn changes its gradients in a way that is not plain clipping. {_KEEP_IT}"
    )


class _Trial(NamedTuple):
    """Made-up gradients, and what the model_fn hands its optimizer for them."""

    fed: list[np.ndarray]
    applied: list[np.ndarray]


def _try_out(starts: Sequence[Tensor], ends: Sequence[Tensor]) -> list[_Trial]:
    """Huge, tiny and ordinary gradients. None at all if the result depends on anything else."""
    names = [tensor.name for tensor in starts]
    # Clipping is often built under control_dependencies(UPDATE_OPS), which would need a batch.
    computed = walk.data_ancestors(ends, names)
    if any(op.type in ("Placeholder", *walk.VARIABLE_OPS) for op in computed):
        return []
    waited_for = {control for op in computed for control in op.control_inputs} - set(computed)

    @tf.function(autograph=False)
    def transform(*values: Tensor) -> list[Tensor]:
        return Replay(dict(zip(names, values)), skipped=waited_for)(ends)

    rng, trials = np.random.default_rng(0), []
    for scale in (1e6, 1e-6, 1.0):
        fed = [
            scale * rng.standard_normal([d or 2 for d in t.shape.as_list()], "f") for t in starts
        ]
        applied = transform(*(tf.constant(value, t.dtype) for value, t in zip(fed, starts)))
        trials.append(_Trial(fed, [value.numpy() for value in applied]))
    return trials


def _clip(option: str, limit: float, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    if option == "clipvalue":
        return [np.clip(each, -limit, limit) for each in arrays]
    if option == "clipnorm":
        return [each * min(1, limit / _norm([each])) for each in arrays]
    return [each * min(1, limit / _norm(arrays)) for each in arrays] if option else arrays


def _norm(arrays: Sequence[np.ndarray]) -> float:
    return math.sqrt(sum(float(np.square(each, dtype=np.float64).sum()) for each in arrays))


def _restore(
    update: KerasUpdate, prefix: str, arguments: Mapping[str, Any], weights: Collection[str]
) -> None:
    stored = state.shapes(prefix)
    by_owner = {"/".join(owner): name for name in stored if (owner := slot_owner(name, weights))}
    if missing := [name for name in update.state if name not in by_owner]:
        raise CheckpointError(
            f"{prefix} lacks the slots {abbreviate(missing, 3)}. Pass a checkpoint that this task trained."
        )
    step = state.global_step(prefix)
    powers = state.read(prefix, [name for name in stored if name.endswith("beta2_power")])
    for power in powers.values():
        if not math.isclose(power, arguments["beta_2"] ** (step + 1), rel_tol=1e-2, abs_tol=1e-6):
            raise ConversionError(
                f"In {prefix}, Adam has taken another number of steps than the global step ({step}) "
                f"says, and Keras has one counter for both. {_KEEP_IT}"
            )
    values = state.read(prefix, [by_owner[name] for name in update.state])
    for name, variable in update.state.items():
        keras_weights.assign(variable, values[by_owner[name]])
    update.set_step(step)
