"""Finds the values of a converted model's weights and tables, as Estimator's predict would."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import internals, log, scopes
from tpu_compat.adapter import serialization
from tpu_compat.capture.model_fn import ModelFnCall
from tpu_compat.checkpoints import respelling, state
from tpu_compat.errors import CheckpointError, abbreviate
from tpu_compat.internals.variables import stored_as
from tpu_compat.modern import GraphRuntime, GraphSession, strategies
from tpu_compat.types import Op, Variable


def read_state(
    built: ModelFnCall,
    names: Sequence[str],
    tables: Sequence[Op],
    checkpoint: str | None,
    serves: bool,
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
            checkpoint = respelling.fitted(checkpoint, built.graph)
            own = scaffold.saver if serves else None
            _check_fit(internals.variables.saved_by(own) if own else stored, checkpoint)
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
            serialization.pack_bytes(tf.make_tensor_proto(a, t.dtype).SerializeToString())
            for a, t in zip(arrays, exports[name])
        ]
        for name, arrays in contents.items()
    }


def _check_fit(wanted: Sequence[Variable] | Mapping[str, Variable], checkpoint: str) -> None:
    if not isinstance(wanted, Mapping):
        wanted = {
            stored_as(variable).name: variable for variable in wanted if hasattr(variable, "op")
        }
    elif any(name.endswith("ExponentialMovingAverage") for name in wanted):
        log.logger.info(
            "the weights are the moving averages, which the model_fn's PREDICT restores."
        )
    stored = state.shapes(checkpoint)
    if missing := [name for name in wanted if name not in stored]:
        raise CheckpointError(
            f"{checkpoint} lacks {len(missing)} of the model's {len(wanted)} variables ({abbreviate(missing, 3)}); "
            f"it has {abbreviate(sorted(stored), 3)}. Pass the checkpoint that this model_fn trained, with "
            "the same params."
        )
    for name, variable in wanted.items():
        if hasattr(variable, "op") and (shape := stored_as(variable).shape) != list(stored[name]):
            raise CheckpointError(
                f"{name} has shape {shape} in the model and {stored[name]} in {checkpoint}. Pass the "
                "params and the input that the checkpoint was trained with."
            )
