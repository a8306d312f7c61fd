"""Finds the values of a converted model's weights and tables, as Estimator's predict would."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import log, scopes
from tpu_compat.adapter import packing
from tpu_compat.adapter.modes import ModeGraph
from tpu_compat.checkpoints import state
from tpu_compat.checkpoints.matching import some
from tpu_compat.errors import CheckpointError
from tpu_compat.modern import strategies
from tpu_compat.modern.runtime import GraphRuntime
from tpu_compat.modern.session import GraphSession


def read_state(
    built: ModeGraph, names: Sequence[str], tables: Sequence[Any], checkpoint: str | None
) -> tuple[dict[str, np.ndarray], dict[str, list[str]]]:
    """The values of the named variables of one mode's graph, and the packed contents of `tables`."""
    variables, scaffold = {name: built.variables[name] for name in names}, built.spec.scaffold
    runtime = GraphRuntime(built.graph, strategies.local())
    session = GraphSession(built.graph, runtime.run)
    with contextlib.closing(runtime), scopes.building(built.graph):
        saved = {id(variable) for variable in tf.global_variables()}
        stored = [variable for variable in variables.values() if id(variable) in saved]
        if checkpoint is None and variables:
            session.run(
                scaffold.init_op or tf.global_variables_initializer(), scaffold.init_feed_dict
            )
            if scaffold.init_fn:
                scaffold.init_fn(session)
        elif checkpoint and stored:
            own = scaffold.saver if built.spec.mode == "infer" else None
            _check_fit(own._var_list if own else stored, checkpoint)
            try:
                (own or tf.train.Saver(stored)).restore(session, checkpoint)
            except tf.errors.OpError as error:
                raise state.damaged(checkpoint, state.damage(checkpoint) or error.message) from None
        session.run([v.initializer for v in variables.values() if id(v) not in saved])
        if tables:
            session.run(tf.tables_initializer())
        exports = {
            op.name: tf.raw_ops.LookupTableExportV2(
                table_handle=op.outputs[0],
                Tkeys=op.get_attr("key_dtype"),
                Tvalues=op.get_attr("value_dtype"),
            )
            for op in tables
        }
        values, contents = session.run(
            [variables, {name: list(each) for name, each in exports.items()}]
        )
    return values, {
        name: [
            packing.pack_bytes(tf.make_tensor_proto(a, t.dtype).SerializeToString())
            for a, t in zip(arrays, exports[name])
        ]
        for name, arrays in contents.items()
    }


def _check_fit(wanted: Any, checkpoint: str) -> None:
    if not isinstance(wanted, Mapping):
        wanted = {
            _stored_as(variable)[0]: variable for variable in wanted if hasattr(variable, "op")
        }
    elif any(name.endswith("ExponentialMovingAverage") for name in wanted):
        log.logger.info(
            "the weights are the moving averages, which the model_fn's PREDICT restores."
        )
    stored = state.shapes(checkpoint)
    if missing := [name for name in wanted if name not in stored]:
        raise CheckpointError(
            f"{checkpoint} lacks {len(missing)} of the model's {len(wanted)} variables ({some(missing, 3)}); "
            f"it has {some(sorted(stored), 3)}. Pass the checkpoint that this model_fn trained, with "
            "the same params."
        )
    for name, variable in wanted.items():
        if hasattr(variable, "op") and (shape := _stored_as(variable)[1]) != list(stored[name]):
            raise CheckpointError(
                f"{name} has shape {shape} in the model and {stored[name]} in {checkpoint}. Pass the "
                "params and the input that the checkpoint was trained with."
            )


def _stored_as(variable: Any) -> tuple[str, list[int]]:
    """A part of a partitioned variable is stored under the whole one's name."""
    whole = getattr(variable, "_save_slice_info", None)
    return (
        (whole.full_name, list(whole.full_shape))
        if whole
        else (variable.op.name, variable.shape.as_list())
    )
