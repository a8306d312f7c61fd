"""Lists what the original does besides its steps, which a port leaves to a person."""

from __future__ import annotations

import contextlib
import inspect
import os
import traceback
from collections.abc import Sequence

import tensorflow.compat.v1 as tf

from tpu_compat.graph import walk
from tpu_compat.graph.blame import users_frames
from tpu_compat.porting.capturing import TracedMode
from tpu_compat.porting.ir.shared import SharedState, Unported
from tpu_compat.types import Hook, Listener

# The port's own loop does their work.
_COVERED = ("ExamplesPerSecondHook", "StepCounterHook", "NanTensorHook")
_UNPORTED_SETTINGS = {
    "keep_checkpoint_every_n_hours": 10000,
    "save_summary_steps": 100,
    "train_distribute": None,
    "eval_distribute": None,
}


def note_hooks(hooks: Sequence[Hook | Listener], shared: SharedState, kind: str = "hook") -> None:
    for hook in hooks:
        name, where = type(hook).__name__, ""
        with contextlib.suppress(OSError, TypeError, StopIteration):
            method = next(v for v in vars(type(hook)).values() if inspect.isfunction(v)).__code__
            if users_frames([traceback.FrameSummary(method.co_filename, 0, "")]):
                where = f"{os.path.basename(method.co_filename)}:{method.co_firstlineno}"
        what = "the host_call" if name == "_OutfeedHostCallHook" else f"the {kind} {name}"
        feature = Unported(where, f"{what} is not ported. Its work belongs in train() of train.py")
        if name not in _COVERED and feature not in shared.unported:
            shared.unported.append(feature)


def note_config(config: tf.estimator.RunConfig, shared: SharedState) -> None:
    """Those of its settings that train.py has no constant for, where they are not the defaults."""
    for name, default in _UNPORTED_SETTINGS.items():
        if getattr(config, name) not in (default, None):
            shared.leave(None, f"the RunConfig's {name} is not ported")


def note_mode(traced: TracedMode, shared: SharedState) -> None:
    spec, trace = traced.call.spec, traced.trace
    note_hooks(
        [hook for name in spec._fields if "hooks" in name for hook in getattr(spec, name) or ()],
        shared,
    )
    for op in trace.ops:
        place = trace.place_of(op)
        if "Summary" in op.type and "Writer" not in op.type and place.line and spec.mode == "train":
            shared.leave(
                place, "a summary is not ported. The port writes the loss and the learning rate"
            )
        if (
            op.type == "Assert"
            and _is_the_authors(op)
            and any(t.op.type != "Const" for t in op.inputs)
        ):
            shared.leave(place, "an assertion is not ported")
    if spec.mode == "train":
        live = set(walk.ancestors(walk.elements([spec.loss, spec.train_op])))
        for op in trace.ops:
            is_update = op.type.startswith("ResourceApply") or op.type.startswith(
                "ResourceSparseApply"
            )
            if is_update and op.graph is traced.call.graph and op not in live:
                shared.leave(
                    trace.place_of(op),
                    "a second training op, which the train_op does not run, is not ported",
                )
    if spec.mode == "infer" and set(spec.export_outputs or ()) - {
        tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY
    }:
        shared.leave(None, "export_outputs are not ported. The SavedModel gives the predictions")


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
