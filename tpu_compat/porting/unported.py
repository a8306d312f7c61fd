"""Lists what the original does besides its steps, which a port leaves to a person."""

from __future__ import annotations

import tensorflow.compat.v1 as tf

from tpu_compat.graph import walk
from tpu_compat.graph.blame import users_frames
from tpu_compat.porting.capturing import TracedMode
from tpu_compat.porting.ir.shared import SharedState
from tpu_compat.types import Nest

_UNPORTED_SETTINGS = ("train_distribute", "eval_distribute")


def note_config(config: tf.estimator.RunConfig, shared: SharedState) -> None:
    for name in _UNPORTED_SETTINGS:
        if getattr(getattr(config, name), "num_replicas_in_sync", 1) > 1:
            shared.leave(
                None,
                f"the RunConfig's {name} is not ported. The port takes the steps of one device",
            )


def note_mode(traced: TracedMode, run_by_hooks: Nest, shared: SharedState) -> None:
    spec, trace = traced.call.spec, traced.trace
    for op in trace.ops:
        place = trace.place_of(op)
        if (
            op.type == "Assert"
            and _is_the_authors(op)
            and any(t.op.type != "Const" for t in op.inputs)
        ):
            shared.leave(place, "an assertion is not ported")
    if spec.mode == "train":
        live = set(walk.ancestors(walk.elements([spec.loss, spec.train_op, run_by_hooks])))
        for op in trace.ops:
            is_update = op.type.startswith("ResourceApply") or op.type.startswith(
                "ResourceSparseApply"
            )
            if is_update and op.graph is traced.call.graph and op not in live:
                shared.leave(
                    trace.place_of(op),
                    "a second training op, which the train_op does not run, is not ported",
                )


def _is_the_authors(op: tf.Operation) -> bool:
    """Whether the project called tf.assert_... itself, and no function of TensorFlow's did."""
    frames = list(op.traceback or ())
    own = users_frames(frames)
    later = frames[frames.index(own[-1]) + 1 :] if own else []
    called = [
        frame.name
        for frame in later
        if "/util/" not in frame.filename and "tpu_compat" not in frame.filename
    ]
    return bool(called) and called[0].lower().startswith("assert")
