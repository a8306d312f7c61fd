"""The conditions of a parity run: a scratch model_dir, a seed, no side effects.

This module also runs on Python 3.7 with TF 1.15, for the recorder.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals, patching
from tpu_compat.checkpoints.counters import is_beta_power
from tpu_compat.graph import gradients, model_boundary, walk
from tpu_compat.graph.hooks import hooks_with_effects
from tpu_compat.internals import estimator_lib
from tpu_compat.types import (
    Element,
    Estimator,
    EstimatorSpec,
    ModelFn,
    Op,
    Session,
    Tensor,
    Variable,
)

# The length of the run, where nobody says.
LONG_RUN = 1_000_000
SEED = 1
STEP = "global_step"


def seed_of(estimator: Estimator) -> int:
    """With a seed, even the draws that cannot be keyed are the same on both backends."""
    seed = estimator._config.tf_random_seed
    return SEED if seed is None else seed


@contextlib.contextmanager
def redirected(estimator: Estimator, scratch: str) -> Iterator[None]:
    """Point an estimator at a scratch folder for a while. It is not copyable: closures hold it."""
    config = estimator._config.replace(
        model_dir=scratch,
        tf_random_seed=seed_of(estimator),
        save_checkpoints_steps=None,
        save_checkpoints_secs=None,
        save_summary_steps=None,
        log_step_count_steps=None,
    )
    changes = {"_config": config, "_model_dir": scratch}
    if hasattr(estimator, "_ctx"):
        changes.update(_log_every_n_steps=None, _log_every_n_secs=None)
        loop = estimator._iterations_per_training_loop
        changes["_iterations_per_training_loop"] = loop._replace(value=1, unit="count")
    with contextlib.ExitStack() as stack:
        for name, value in changes.items():
            stack.enter_context(patching.scoped(estimator, name, value))
        yield


def without_side_effects(spec: EstimatorSpec) -> EstimatorSpec:
    changes: dict[str, Any] = {
        name: tuple(hooks_with_effects(getattr(spec, name)))
        for name in spec._fields
        if "hooks" in name
    }
    if getattr(spec, "host_call", None) is not None:
        changes["host_call"] = None
    return spec._replace(**changes)


def without_host_call() -> contextlib.AbstractContextManager[None]:
    """For the candidate. Its capture makes a host_call part of the step, where no hook shows it."""

    def call(call_model_fn: ModelFn, *args: Any, **kwargs: Any) -> EstimatorSpec:
        return without_side_effects(call_model_fn(*args, **kwargs))

    return patching.intercepted(estimator_lib.tpu_estimator._ModelFnWrapper, "_call_model_fn", call)


def report_loss_first(loss: Tensor, calls: Sequence[gradients.GradientCall]) -> None:
    """Have the gradients wait for the loss, where TF 1.15 has reference variables.

    An update would otherwise overtake the sum of a regulariser, which no gradient needs. That race
    changes only the loss that is reported, so settling it hides nothing of the training.
    """
    before = set(walk.ancestors([loss]))
    if any(op.type == "VariableV2" for op in before):
        for cut in (gradients.parts(g)[0].op for call in calls for g in call.gradients):
            if cut not in before:
                internals.graphs.add_control_input(cut, loss.op)


def overtaken(order: Sequence[Op], taken: Sequence[Tensor], loss: Tensor) -> str:
    """A reference variable that may be updated before the backward pass has read it, or ""."""
    backward = set(walk.ancestors(taken)).difference(walk.ancestors([loss]))
    bits: dict[Op, int] = {}  # one for each op of the backward pass that reads a variable
    readers: dict[Op, int] = collections.defaultdict(int)
    for op in (each for each in backward if not each.type.startswith(("Shape", "Size"))):
        for source in (t.op.inputs[0].op for t in op.inputs if t.op.type == "Identity"):
            if source.type == "VariableV2":
                readers[source] |= bits.setdefault(op, 1 << len(bits))
    done: dict[Op, int] = {}  # the readers that it waits for
    for op in order if bits else ():
        earlier = (done.get(each, 0) for each in walk.needs(op))
        done[op] = functools.reduce(operator.or_, earlier, bits.get(op, 0))
        for variable in (each.op for each in internals.graphs.references_taken(op)):
            if readers.get(variable, 0) & ~done[op]:
                return variable.name
    return ""


def read_step_first(roots: Sequence[Element], inputs: Mapping[str, Tensor]) -> None:
    """Have the global step's increment wait for those reads of it that need no batch.

    In BERT's optimizer and its many copies, nothing orders the two, and TF 1.15 takes the learning
    rate of this step or of the next by chance. Both backends read first.
    """
    step = tf.train.get_global_step()
    order = [op for op in walk.ancestors(roots) if model_boundary.is_visible(op)]
    handle = walk.handle_of(step)
    # A reference variable's snapshot shares its memory, so the reading is done by what follows it.
    views = [handle, *(op.outputs[0] for op in handle.consumers() if op.type == "Identity")]
    users = [op for op in order if any(t is view for t in op.inputs for view in views)]
    writes = [op for op in users if op.type.startswith("Assign") and op.inputs[0] is handle]
    late = {*writes, *(tensor.op for tensor in inputs.values())}
    for read in (op for op in users if late.isdisjoint(walk.ancestors([op]))):
        for write in writes:
            internals.graphs.add_control_input(write, read)


def assign(session: Session, variable: Variable, value: float) -> None:
    """Works on a finalised graph."""
    for copy in getattr(variable, "values", [variable]):  # a MirroredStrategy's has several
        start = walk.op_of(copy.initializer)
        session.run(start, {start.inputs[1]: value})


def counters_of(session: Session, variables: Mapping[str, Variable]) -> dict[str, Any]:
    """Adam's powers of beta, and the global step, as they stand."""
    powers = {name: variable for name, variable in variables.items() if is_beta_power(name)}
    return session.run({**powers, STEP: tf.train.get_global_step(session.graph)})


def jump_to(
    session: Session, variables: Mapping[str, Variable], known: Mapping[str, float], step: int
) -> None:
    """Set the global step, and Adam's own clock with it. `known` came from counters_of."""
    for name in known.keys() - {STEP}:
        assign(
            session, variables[name], float(known[name]) ** ((step + 1) / (int(known[STEP]) + 1))
        )
    assign(session, tf.train.get_global_step(session.graph), step)
