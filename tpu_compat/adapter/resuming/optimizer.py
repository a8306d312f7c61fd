"""Turns a model_fn's TF1 optimizer into the Keras optimizer that continues the same run."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Collection, Hashable, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import internals, log, scopes
from tpu_compat.adapter import serialization
from tpu_compat.adapter.convert import keras_module
from tpu_compat.adapter.resuming import averages, clipping, own_rule
from tpu_compat.adapter.schedule import PackedRate
from tpu_compat.capture import modes
from tpu_compat.capture.model_fn import ModelFnCall
from tpu_compat.checkpoints import keras_weights, mappings, state, transfer
from tpu_compat.checkpoints.layouts import Layout
from tpu_compat.checkpoints.names import slot_owner
from tpu_compat.checkpoints.pairing import forget_bias
from tpu_compat.checkpoints.pairing.keras_layers import Structure
from tpu_compat.checkpoints.pairing.weights import pair_up
from tpu_compat.checkpoints.views import View
from tpu_compat.errors import CheckpointError, ConversionError, abbreviate
from tpu_compat.frontend.install import ensure_installed
from tpu_compat.graph import gradients, walk
from tpu_compat.graph.lineage import Lineage
from tpu_compat.graph.ordering import without_waiting
from tpu_compat.internals.keras import is_keras_3
from tpu_compat.internals.variables import stored_as
from tpu_compat.optimizers import table, tf1_optimizers
from tpu_compat.optimizers.keras_update import KerasUpdate
from tpu_compat.optimizers.tf1_optimizers import Application
from tpu_compat.task.definition import Task
from tpu_compat.task.model_fns import source_of
from tpu_compat.types import (
    KerasModel,
    KerasOptimizer,
    NameMapping,
    StrPath,
    Tensor,
    Tf1Optimizer,
    Variable,
    Weight,
)

_KEEP_IT = (
    "Keep the TF1 optimizer and swap the other parts, with task.replace(model=..., loss=...)."
)

ensure_installed()


@dataclasses.dataclass
class _Rule:
    """A TF1 update, in the terms of the Keras class that does the same."""

    row: table.Row
    arguments: dict[str, Any]
    excluded: Collection[str] | None = None  # the variables that it does not decay, if it decays
    slots: Mapping[str, str] = dataclasses.field(default_factory=dict)  # the checkpoint's names


def to_keras_optimizer(
    task: Task,
    model: KerasModel,
    checkpoint: StrPath | None = None,
    *,
    mapping: NameMapping | None = None,
) -> KerasOptimizer:
    """The Keras optimizer for `model` with the rule, schedule, clipping and constraints of `task`'s model_fn.

    With `checkpoint`, it also has that checkpoint's slots and step. `model` is a built Keras model,
    converted or hand-written; its weights are left as they are. Under Keras 3 it keeps the
    model_fn's moving averages too.

    Raises:
      ConversionError: if no Keras optimizer does the same, saying why.
    """
    return build_optimizer(task, model, checkpoint, mapping, needs_averages=False)


def build_optimizer(
    task: Task,
    model: KerasModel,
    checkpoint: StrPath | None,
    mapping: NameMapping | None,
    needs_averages: bool,
) -> KerasOptimizer:
    flavour = keras_module(3 if is_keras_3(model) else 2)
    applications: list[Application] = []
    kept: list[averages.Kept] = []
    with scopes.detached():
        observers = [tf1_optimizers.noting_applications(applications), averages.noting(kept)]
        built = modes.capture_for_conversion(source_of(task), "train", observers=observers)
        rule = _rule_of(built, applications, flavour)
    applied = applications[0].pairs
    trained = {stored_as(variable).name: variable for _, variable in applied}
    averaged = {stored_as(variable).name for each in kept for variable in each.variables}
    treatments = {
        name: (name in (rule.excluded or ()), name in averaged, variable.constraint)
        for name, variable in trained.items()
    }
    layouts = _layouts(built, model, mapping, treatments, checkpoint)
    named = keras_weights.named_weights(model)
    trainable = {id(weight) for weight in model.trainable_weights}
    by_id = {id(weight): name for name, weight in named.items()}
    names = [by_id[id(weight)] for weight in model.trainable_weights]
    _refuse_other_norms(rule, [layouts[name] for name in names])
    if rule.excluded is not None:
        places = [at for at, name in enumerate(names) if layouts[name].names[0] in rule.excluded]
        rule.arguments["excluded_at"] = places
    sparse = any(isinstance(gradient, tf.IndexedSlices) for gradient, _ in applied)
    averaging = _averaging(built, kept, flavour, needs_averages)
    cls = _class_for(flavour, rule.row, sparse)
    result = (flavour.averaging(cls) if averaging else cls)(**rule.arguments, **averaging)
    if averaging:
        chosen = {stored_as(variable).name for variable in kept[0].variables}
        result.choose_averaged([named[n] for n, each in layouts.items() if each.names[0] in chosen])
    others = {str(layouts[n]): named[n] for n in layouts if id(named[n]) not in trainable}
    update = KerasUpdate(result, {str(layouts[name]): named[name] for name in names}, others)
    update.start_as_tf1_does()
    if checkpoint is not None:
        _restore(update, state.locate(checkpoint), rule, layouts)
    for name in names:
        _keep_constraint(named[name], layouts[name], trained)
    return result


def _rule_of(built: ModelFnCall, applications: list[Application], flavour: ModuleType) -> _Rule:
    refusal = "The model_fn {}, so no Keras optimizer does the same. " + _KEEP_IT
    own = refusal.format("updates its variables with a rule of its own")
    if len(applications) != 1:
        several = refusal.format(f"uses {len(applications)} optimizers")
        raise ConversionError(several if applications else own)
    optimizer, applied, is_stock = applications[0]
    with scopes.building(built.graph):
        rate = tf1_optimizers.rate_of(optimizer)
    if not is_stock:
        found = rate is not None and own_rule.adam_weight_decay(built, applications[0], rate)
        if not found:
            raise ConversionError(own)
        rule = _Rule(table.ADAM_WEIGHT_DECAY, found.arguments, found.excluded, found.slots)
    else:
        row = _row_for(optimizer)
        rule = _Rule(row, _keras_arguments(row, optimizer))
        if row.decay:
            decay = internals.optimizers.tf1_argument(optimizer, row.decay)
            with scopes.building(built.graph):
                decay = tf.convert_to_tensor(decay() if callable(decay) else decay)
            rule.arguments["decay_rate"] = _schedule(built, decay, flavour, "weight decay")
            spared = (v for _, v in applied if internals.optimizers.spares(optimizer, v))
            rule.excluded = {stored_as(variable).name for variable in spared}
            _warn_of_early_decay(built, applications[0])
    assert rate is not None  # each optimizer of the table has one
    option = clipping.keras_option(built, applied)
    if option is None:
        raise ConversionError(
            f"The model_fn changes its gradients in a way that is not plain clipping. {_KEEP_IT}"
        )
    rule.arguments.update(option, learning_rate=_schedule(built, rate, flavour, "learning rate"))
    return rule


def _warn_of_early_decay(built: ModelFnCall, application: Application) -> None:
    """contrib's AdamW does not make its decay wait for the gradients."""
    weights = {variable.op for _, variable in application.pairs}
    late = {gradients.parts(gradient)[0].op for gradient, _ in application.pairs}
    for op in walk.ancestors(walk.elements(built.spec.train_op)):
        if not late.isdisjoint(walk.needs(op)):
            late.add(op)
        elif not weights.isdisjoint(walk.written_by([op])):
            return log.once(
                "nothing orders the model_fn's weight decay and its forward pass, so TF1 may take "
                "its gradients at decayed weights. The Keras optimizer decays after the gradients.",
                logging.WARNING,
            )


def _row_for(optimizer: Tf1Optimizer) -> table.Row:
    for row in table.rows_for_tf1(type(optimizer)):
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


def _class_for(flavour: ModuleType, row: table.Row, sparse: bool) -> Any:
    classes, name = flavour.keras.optimizers, row.keras_class
    if hasattr(flavour, name):
        return getattr(flavour, name)
    if sparse and name in getattr(flavour, "FOR_SPARSE", ()):
        return flavour.FOR_SPARSE[name]
    if sparse and row.row_wise:
        if not hasattr(flavour.Tf1Momentum, "get_slot"):
            raise ConversionError(
                f"On sparse gradients TF1's {name} updates only the rows that were used, and no "
                "Keras 3 optimizer does. Use a tf-keras model."
            )
        classes = classes.legacy
    return getattr(classes, name)


def _schedule(
    built: ModelFnCall, rate: Tensor, flavour: ModuleType, what: str
) -> float | PackedRate:
    if (constant := tf.get_static_value(rate)) is not None:
        return float(constant)
    batch = {tensor.op.name for tensor in built.inputs.values()}
    from_batch = any(op.name in batch for op in walk.data_ancestors([rate]))
    with scopes.building(built.graph):
        rate = without_waiting(rate, batch)
    lineage = Lineage.trace([rate], built.inputs)
    readers = [op for op in lineage.order if any(True for _ in walk.accesses(op))]
    if (
        from_batch
        or lineage.inputs[rate.name]
        or lineage.variables[rate.name] - {"global_step"}
        or any(op.type != "ReadVariableOp" for op in readers)
    ):
        raise ConversionError(f"The {what} is not a plain function of the global step. {_KEEP_IT}")
    reads = [op.outputs[0].name for op in readers]
    return flavour.Tf1Schedule(serialization.pack_graph(built.graph, [rate]), rate.name, reads)


def _layouts(
    built: ModelFnCall,
    model: KerasModel,
    mapping: NameMapping | None,
    trained: Mapping[str, Hashable],
    checkpoint: StrPath | None,
) -> dict[str, Layout]:
    """For each weight that has a variable. Each trainable one must have one that is trained.

    `trained` says how the update treats each variable. Order may pair those that are treated alike.
    """
    weights = keras_weights.named_weights(model)
    listed = built.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
    shapes = dict(map(stored_as, listed))
    shapes = {name: shape for name, shape in shapes.items() if transfer.is_models(name, shapes)}
    pairing = pair_up(
        shapes,
        {name: list(weight.shape) for name, weight in weights.items()},
        mappings.read(mapping),
        Structure.of(model, weights),
        forget_bias.in_ops(built.graph.get_operations(), walk.inner_nodes),
    )
    trainable = {id(weight) for weight in model.trainable_weights}
    if unpaired := [
        name
        for name, weight in weights.items()
        if id(weight) in trainable
        and (name not in pairing.layouts or pairing.layouts[name].names[0] not in trained)
    ]:
        raise ConversionError(
            f"The model_fn trains nothing like {abbreviate(unpaired)}. Check the shapes, or pass mapping=."
        )
    transfer.trust_converted(pairing, weights)
    if checkpoint is not None and pairing.ambiguous:
        # A weight that holds its variable's stored value is that variable, and takes its slots.
        prefix = state.locate(checkpoint)
        doubted = {name: pairing.layouts[name] for name in pairing.ambiguous}
        stored = state.read(prefix, {each for layout in doubted.values() for each in layout.names})
        with scopes.eager():
            for name, layout in doubted.items():
                if np.array_equal(weights[name].numpy(), layout.apply(stored.__getitem__)):
                    del pairing.ambiguous[name]
        transfer.refuse_guesses(pairing, prefix, transfer.GET_A_MAPPING)
    guessed = [pairing.layouts[name].names[0] for name in pairing.ambiguous]
    kinds = {(tuple(shapes[name]), trained.get(name)) for name in guessed}
    if len(kinds) > len({shape for shape, _ in kinds}):
        transfer.refuse_guesses(pairing, "the model_fn", transfer.GET_A_MAPPING)
    return pairing.layouts


def _refuse_other_norms(rule: _Rule, layouts: list[Layout]) -> None:
    """Keras takes these over one weight, and TF1 over one variable."""
    by_norm = "clipnorm" in rule.arguments or rule.row.keras_class == "Tf1Lars"
    decays = rule.arguments.get("decay_rate") or rule.arguments.get("weight_decay_rate")
    for layout in layouts:
        if by_norm and not layout.is_whole:
            raise ConversionError(
                f"The update takes the norm of each variable, and Keras's weight is {layout}. {_KEEP_IT}"
            )
        if (
            decays
            and layout != layout.without_offset()
            and layout.names[0] not in (rule.excluded or ())
        ):
            raise ConversionError(
                f"The update decays {layout.names[0]}, and Keras's weight has the forget_bias in it, "
                f"which would decay too. {_KEEP_IT}"
            )


def _averaging(
    built: ModelFnCall, kept: list[averages.Kept], flavour: ModuleType, needed: bool
) -> dict[str, Any]:
    if not kept:
        return {}
    found = averages.settings(built, kept) if hasattr(flavour, "averaging") else "it is tf-keras's"
    if not isinstance(found, str):
        return found
    problem = f"model_fn also keeps moving averages, and the Keras optimizer does not: {found}."
    if needed:
        raise ConversionError(
            f"The {problem} To go on without them, use load_tf1_weights with averaged=False, and "
            "to_keras_optimizer."
        )
    log.logger.warning(f"the {problem}")
    return {}


def _keep_constraint(weight: Weight, layout: Layout, trained: Mapping[str, Variable]) -> None:
    """A weight with a constraint of its own keeps that."""
    constraints = [trained[name].constraint for name in layout.names]
    if weight.constraint is None and any(constraints):
        if not layout.is_plain:
            raise ConversionError(
                f"{layout.names[0]} has a constraint, and Keras lays it out otherwise. Give the Keras "
                "layer a constraint of its own."
            )
        log.logger.info(f"{layout} keeps its TF1 constraint, which a saved model will not hold.")
        internals.keras.set_constraint(weight, lambda w: constraints[0](tf.convert_to_tensor(w)))


def _restore(update: KerasUpdate, prefix: str, rule: _Rule, layouts: Mapping[str, Layout]) -> None:
    view = View.of(layouts, state.shapes(prefix))
    stored, weights = view.shapes, set(view.by_weight.values())
    by_owner = {owner: name for name in stored if (owner := slot_owner(name, weights))}
    sources = {}
    for name in update.state:
        weight, _, slot = name.rpartition("/")
        sources[name] = by_owner.get((weight, rule.slots.get(slot, slot)), "")
    if missing := [name for name, source in sources.items() if not source]:
        raise CheckpointError(
            f"{prefix} lacks the slots {abbreviate(missing, 3)}. Pass a checkpoint that this task trained."
        )
    step = state.global_step(prefix)
    powers = state.read(prefix, [name for name in stored if name.endswith("beta2_power")])
    if powers and "beta_2" not in rule.arguments:
        raise CheckpointError(
            f"{prefix} was trained with Adam, and this task has another optimizer. Pass a "
            "checkpoint that this task trained."
        )
    for power in powers.values():
        expected = rule.arguments["beta_2"] ** (step + 1)
        if not math.isclose(power, expected, rel_tol=1e-2, abs_tol=1e-6):
            raise ConversionError(
                f"In {prefix}, Adam has taken another number of steps than the global step ({step}) "
                f"says, and Keras has one counter for both. {_KEEP_IT}"
            )
    values = state.read(prefix, view.sources(sources.values()))
    for name, variable in update.state.items():
        keras_weights.assign(variable, view.layout(sources[name]).apply(values.__getitem__))
    update.set_step(step)
