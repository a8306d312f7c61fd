"""The front end: traces a project's modes and its input, and lifts them into a Program."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.capture.modes import ModelSource
from tpu_compat.checkpoints import counters, state
from tpu_compat.errors import ConversionError, brief
from tpu_compat.graph import walk
from tpu_compat.parity.reference import model_end
from tpu_compat.porting import capturing, unported
from tpu_compat.porting.capturing import Pipeline, TracedMode
from tpu_compat.porting.ir import dataflow, naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.modes import EVAL, PREDICT, TRAIN
from tpu_compat.porting.ir.origins import Place
from tpu_compat.porting.ir.program import METRICS, Program
from tpu_compat.porting.ir.shared import SharedState, refusal
from tpu_compat.porting.lifting import environment, table, variables
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.tracing.records import Call
from tpu_compat.types import Hook, Listener

_LABELS = {EVAL: "EVAL", PREDICT: "PREDICT"}


@dataclasses.dataclass(frozen=True)
class Original:
    """What is to be ported."""

    source: ModelSource
    checkpoint: str | None
    max_steps: int | None = None
    added_steps: int | None = None
    hooks: Sequence[Hook] = ()
    listeners: Sequence[Listener] = ()


@dataclasses.dataclass
class Project:
    """A Program, with what else is known of its original."""

    program: Program
    training: TracedMode
    has_labels: bool
    input_origin: str  # the file and the name of the input_fn
    settings: dict[str, object]  # constants of train.py
    needs_batch_size: str  # how the model_fn fails with an open one, if it does
    # What the port lacks, and the original has. It is then never called the same.
    gaps: list[str]


def read(original: Original, reserved: frozenset[str], plain: bool) -> Project:
    """Read the project. With `plain`, it keeps the batch size, and uses no stock layer, optimizer or keras.ops."""
    source, prefix = original.source, original.checkpoint
    stored = [name for name in state.shapes(prefix) if counters.is_counter(name)] if prefix else []
    counts = (
        {name: float(value) for name, value in state.read(prefix, stored).items() if not value.ndim}
        if prefix
        else {}
    )
    shared = SharedState(counts, uses_keras=not plain, reserved=reserved)
    traced, needs_batch_size = _trace(source, shared, not plain)
    _describe(traced, shared)
    unported.note_hooks(original.hooks, shared)
    unported.note_hooks(original.listeners, shared, "saving listener")
    unported.note_config(source.estimator.config, shared)
    blocks, gaps = _lift_modes(traced, shared)
    pipelines = _lift_inputs(source, blocks, shared)
    saved = traced[TRAIN].call.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
    program = Program(
        shared,
        dict(blocks),
        frozenset(blocks),
        stored=[each.op.name for each in saved],
        served=_served(traced),
        pipelines={mode: each.block for mode, each in pipelines.items()},
        fixed_batch=plain or bool(needs_batch_size),
    )
    if EVAL in blocks:
        program.functions[METRICS] = _metric_results(traced[EVAL], shared, gaps)
    environment.read_at_run_time(program, traced[TRAIN].trace.authors)
    given, settings = pipelines[TRAIN], _settings(original, counts)
    return Project(
        program, traced[TRAIN], given.has_labels, given.origin, settings, needs_batch_size, gaps
    )


def _trace(
    source: ModelSource, shared: SharedState, open_batch: bool
) -> tuple[dict[str, TracedMode], str]:
    """Each mode that builds. If one does so only with a fixed batch size, also how it fails without."""
    traced = {}
    for mode in (TRAIN, EVAL, PREDICT):
        for is_open in dict.fromkeys([open_batch, False]):
            try:
                traced[mode] = capturing.trace_mode(source, mode, is_open)
            except capturing.ModelFnError as error:
                failure = error
                continue
            if is_open != open_batch:
                return _trace(source, shared, False)[0], f"the model_fn fails with {failure}"
            break
        else:
            if mode == TRAIN:
                raise capturing.ModelFnError(f"TRAIN fails with {failure}") from failure
            shared.leave(None, f"{_LABELS[mode]} is not ported, since it fails with {failure}")
    return traced, ""


def _describe(traced: Mapping[str, TracedMode], shared: SharedState) -> None:
    for each in traced.values():
        unported.note_mode(each, shared)
        owners: dict[int, str] = {}  # of each initial value
        for variable, start in each.starts:
            name, owner = variable.op.name, owners.setdefault(id(start), variable.op.name)
            if name not in shared.variables:
                shared.variables[name] = variables.describe(variable, start, each.trace, shared)
                if start is not None and owner != name:
                    shared.variables[name].copies = owner
        dtypes = {t.dtype for op in each.trace.ops for t in op.outputs} | {
            t.dtype for t in each.call.inputs.values()
        }
        shared.has_other_floats |= any(
            dtype.is_floating and dtype != tf.float32 for dtype in dtypes
        )


def _lift_modes(
    traced: Mapping[str, TracedMode], shared: SharedState
) -> tuple[dict[str, ir.Block], list[str]]:
    blocks, gaps = {}, []
    for mode, each in traced.items():
        try:
            blocks[mode] = capturing.lifted(functools.partial(_lift_mode, each, shared), shared)
        except ConversionError as error:
            if mode == TRAIN:
                raise
            gaps.append(f"{_LABELS[mode]} is not ported: {error}")
    return blocks, gaps


def _lift_mode(traced: TracedMode, shared: SharedState, opened: set[Call]) -> ir.Block:
    call, spec = traced.call, traced.call.spec
    lift = Lifter(traced.trace, shared, call.mode, call.graph, opened)
    place = Place(traced.trace.root, "", 0)
    params = [
        lift.parameter(value, hint, place)
        for hint, value in (("features", call.features), ("labels", call.labels))
    ]
    if call.mode == PREDICT:
        results = model_end.named_predictions(spec.predictions)
        effects = []
    else:
        results = {"loss": spec.loss}
        updates = (
            [each[1] for each in spec.eval_metric_ops.values()]
            if call.mode == EVAL
            else spec.train_op
        )
        effects = [walk.op_of(each) for each in walk.elements(updates)]
    lift.lift([*results.values(), *effects])
    try:
        values = {key: lift.value(each) for key, each in results.items()}
    except table.Declined:
        what = f"a result of the model_fn in mode {call.mode} comes from outside it"
        raise refusal(place, what) from None
    return lift.finish(ir.keyed(values.items()) if call.mode == PREDICT else values["loss"], params)


def _lift_inputs(
    source: ModelSource, blocks: Mapping[str, ir.Block], shared: SharedState
) -> dict[str, Pipeline]:
    pipelines = {
        mode: capturing.lift_input(source, mode, shared) for mode in (TRAIN, EVAL) if mode in blocks
    }
    if EVAL in pipelines:
        shared.leave(
            None,
            "eval_input() of inputs.py comes from the training's input_fn. "
            "If the original evaluates on other data, point it there",
        )
    return pipelines


def _metric_results(traced: TracedMode, shared: SharedState, gaps: list[str]) -> ir.Block:
    """The metrics' values. They are read after the last batch, and so can use nothing but variables."""
    values = {name: pair[0] for name, pair in traced.call.spec.eval_metric_ops.items()}
    lift = Lifter(traced.trace, shared, EVAL, traced.call.graph)
    for key, result in shared.metric_results.items():
        lift.known[key] = ir.Ref(lift.add(result, "result", 0))
    written = {}
    lift.lift([])
    for name, value in values.items():
        try:
            lift.lift([value])
            written[name] = lift.value(value)
        except (ConversionError, table.Declined) as error:
            gaps.append(f"the metric {name} is not ported: {brief(error)}")
    for name, result in written.items():
        nodes = dataflow.ancestors(ref.node for ref in dataflow.refs(result))
        for member in dataflow.members((node.code for node in nodes), ir.Kind.METRIC):
            member.hint = naming.snake(name)
    return lift.finish(ir.keyed(written.items()))


def _served(traced: Mapping[str, TracedMode]) -> dict[str, str]:
    for mode in (PREDICT, EVAL):
        saver = mode in traced and traced[mode].call.spec.scaffold.saver
        restored = internals.variables.saved_by(saver) if saver else None
        if isinstance(restored, Mapping):
            return {
                v.op.name: name
                for name, v in restored.items()
                if hasattr(v, "op") and v.op.name != name
            }
    return {}


def _settings(original: Original, counts: Mapping[str, float]) -> dict[str, object]:
    config = original.source.estimator.config
    added = original.added_steps and int(counts.get("global_step", 0)) + original.added_steps
    loop = getattr(getattr(config, "tpu_config", None), "iterations_per_loop", None)
    steps = config.save_checkpoints_steps
    settings = {
        "MAX_STEPS": int(original.max_steps or added or 0) or "math.inf",
        "STEPS_PER_CALL": max(loop, 100) if isinstance(loop, int) else 100,
        "STEPS_BETWEEN_CHECKPOINTS": steps and int(steps),
        "SECONDS_BETWEEN_CHECKPOINTS": None
        if steps
        else float(config.save_checkpoints_secs or 600),
        "SEED": config.tf_random_seed,
    }
    kept = {"CHECKPOINTS_KEPT": config.keep_checkpoint_max or None}
    return {name: value for name, value in settings.items() if value is not None} | kept
