"""Reads from a model_fn's graphs which moving averages it keeps, and which it serves."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals, patching
from tpu_compat.capture.model_fn import ModelFnCall
from tpu_compat.checkpoints.views import AVERAGE
from tpu_compat.graph import walk
from tpu_compat.internals.variables import stored_as
from tpu_compat.types import Op, Variable


@dataclasses.dataclass
class Kept:
    """One call of ExponentialMovingAverage.apply on variables."""

    average: tf.train.ExponentialMovingAverage
    variables: list[Variable]
    update: Op


@contextlib.contextmanager
def noting(kept: list[Kept]) -> Iterator[None]:
    def noted(apply: Callable[..., Op], average: Any, var_list: Any = None) -> Op:
        update = apply(average, var_list)
        listed = tf.trainable_variables() if var_list is None else var_list
        if variables := [each for each in listed if hasattr(each, "trainable")]:
            kept.append(Kept(average, variables, update))
        return update

    with patching.intercepted(tf.train.ExponentialMovingAverage, "apply", noted):
        yield


def settings(built: ModelFnCall, kept: Sequence[Kept]) -> dict[str, Any] | str:
    """The arguments of an averaging optimizer that does the same, or why there is none."""
    if len(kept) != 1 or kept[0].average.name != AVERAGE:
        return "it keeps several kinds, or under a name of its own"
    decay, count = internals.optimizers.average_arguments(kept[0].average)
    decay = tf.get_static_value(decay) if tf.is_tensor(decay) else decay
    if decay is None:
        return "their decay changes over the run"
    written = {each.name for each in walk.written_by(walk.ancestors([kept[0].update]))}
    if not all(each.op.name in written for each in kept[0].variables if each.trainable):
        return "they are not made to wait for the update, so TF1 itself had no fixed order"
    if count is None:
        return {"average_decay": float(decay)}
    step = tf.train.get_global_step(built.graph)
    if count is not step:
        return "their num_updates is not the global step"
    return {"average_decay": float(decay), "average_count": 0 if step.op.name in written else -1}


def served(call: ModelFnCall) -> set[str]:
    """The checkpoint's names for the averages that this mode's results come from."""
    lineage = call.lineage()
    used = set().union(*(lineage.variables[end.name] for end in call.ends))
    saver = call.spec.scaffold.saver
    listed = internals.variables.saved_by(saver) if saver else None
    renamed = {}
    for name, given in listed.items() if isinstance(listed, Mapping) else ():
        for variable in given if isinstance(given, list | tuple) else [given]:
            renamed[variable.name.rpartition(":")[0] or variable.name] = name
    stored = (renamed.get(n) or stored_as(v).name for n, v in call.variables.items() if n in used)
    return {name for name in stored if name.endswith(f"/{AVERAGE}")}
