"""The front end: traces a project's modes and its input, and lifts them into a Program."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import tensorflow.compat.v1 as tf

from tpu_compat import internals, scopes
from tpu_compat.capture.modes import ModelSource
from tpu_compat.checkpoints import counters, state
from tpu_compat.errors import ConversionError, brief
from tpu_compat.graph import walk
from tpu_compat.parity.reference import model_end
from tpu_compat.porting import capturing, serving, summaries, unported
from tpu_compat.porting.capturing import TracedMode
from tpu_compat.porting.ir import dataflow, naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.modes import EVAL, PREDICT, TRAIN
from tpu_compat.porting.ir.origins import Place
from tpu_compat.porting.ir.plan import Plan, calls_in
from tpu_compat.porting.ir.program import METRICS, EarlierStep, Program
from tpu_compat.porting.ir.shared import SharedState, Unported, refusal
from tpu_compat.porting.lifting import environment, table, variables
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.rehearsal import hooks
from tpu_compat.porting.rehearsal.calls import MODES
from tpu_compat.porting.rehearsal.planning import Original
from tpu_compat.porting.summaries import Summary
from tpu_compat.porting.tracing.records import Call
from tpu_compat.types import EstimatorSpec, Op, Tensor

_LABELS = {EVAL: "EVAL", PREDICT: "PREDICT"}


@dataclasses.dataclass
class Project:
    """A Program, with what else is known of its original."""

    program: Program
    training: TracedMode
    predicting: TracedMode  # or the training, if PREDICT does not build
    needs_batch_size: str  # how the model_fn fails with an open one, if it does


def read(
    original: Original, plain: bool, runs_on_jax: Callable[[ir.Invoke], object] | None = None
) -> Project:
    """Read the project. With `plain`, it keeps the batch size, and uses no stock layer, optimizer or keras.ops."""
    original.require_leading_input()
    source, prefix, rehearsal = original.source, original.checkpoint, original.rehearsal
    stored = [name for name in state.shapes(prefix) if counters.is_counter(name)] if prefix else []
    counts = (
        {name: float(value) for name, value in state.read(prefix, stored).items() if not value.ndim}
        if prefix
        else {}
    )
    shared = rehearsal.inputs.state(counts, uses_keras=not plain)
    shared.runs_on_jax = runs_on_jax
    with original.as_at_its_calls():
        traced, needs_batch_size = _trace(source, shared, not plain)
    runs = hooks.earlier_runs(traced[TRAIN].call.spec)
    shared.runs_ops_again = len(set(runs)) < len(runs)
    _describe(traced, shared)
    unported.note_config(source.estimator.config, shared)
    spec = traced[TRAIN].call.spec
    training_hooks = [*original.hooks, *hooks.of_spec(spec)]
    reported = summaries.chosen(traced[TRAIN], training_hooks, shared)
    outputs = (
        _outputs(traced[PREDICT].call.spec, bool(rehearsal.receivers)) if PREDICT in traced else {}
    )
    blocks = _lift_modes(traced, shared, reported, outputs)
    saved = traced[TRAIN].call.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
    program = Program(
        shared,
        dict(blocks),
        frozenset(blocks),
        stored=[each.op.name for each in saved],
        served=_served(traced),
        plan=_plan(original, traced, blocks.keys(), outputs, shared),
        fixed_batch=plain or bool(needs_batch_size),
    )
    program.earlier_steps = _earlier_steps(runs)
    if PREDICT in blocks:
        program.predictions = [*model_end.by_prediction_name(traced[PREDICT].call.spec.predictions)]
    if reported:
        steps = hooks.summary_steps(source.estimator, training_hooks)
        program.plan.config = program.plan.config.updated(save_summary_steps=steps)
    if EVAL in blocks:
        program.functions[METRICS] = _metric_results(traced[EVAL], shared)
    environment.read_at_run_time(program, traced[TRAIN].trace.authors)
    return Project(program, traced[TRAIN], traced.get(PREDICT, traced[TRAIN]), needs_batch_size)


def _earlier_steps(runs: Sequence[tuple[Op, ...]]) -> list[EarlierStep]:
    steps: dict[tuple[Op, ...], EarlierStep] = {}
    for ops in (each for each in runs if each not in steps):
        wish = naming.snake(ops[0].name.partition("/")[0]).removesuffix("_train")
        name = naming.fresh(f"{wish}_step", ["train_step", *(e.name for e in steps.values())])
        written = frozenset(each.name for each in walk.written_by(walk.ancestors(ops)))
        steps[ops] = EarlierStep(name, written)
    return [steps[each] for each in runs]


def _outputs(spec: EstimatorSpec, exports: bool) -> dict[str, Tensor]:
    with scopes.building(walk.elements(spec.predictions)[0].graph):
        predictions = model_end.named_predictions(spec.predictions)
    return predictions | (serving.exported_tensors(spec, predictions) if exports else {})


def _plan(
    original: Original,
    traced: Mapping[str, TracedMode],
    modes: Collection[str],
    outputs: Mapping[str, Tensor],
    shared: SharedState,
) -> Plan:
    estimator, rehearsal, spec = (
        original.source.estimator,
        original.rehearsal,
        traced[TRAIN].call.spec,
    )
    plan = Plan(
        original.statements,
        config=hooks.run_config(estimator, [*original.hooks, *hooks.of_spec(spec)], spec),
        hooks=hooks.stopping(hooks.of_spec(spec)),
        seed=estimator.config.tf_random_seed,
        by_cores=hasattr(estimator, "_ctx"),
        pipelines={name: e.pipeline for name, e in rehearsal.inputs.by_name.items() if e.pipeline},
        proof_inputs={mode: each.name for mode, each in original.inputs.items()},
    )
    for why in filter(None, (each.missing for each in calls_in(plan.statements))):
        shared.gap(Unported("", why))
    for call in rehearsal.calls:
        if (mode := MODES[call.kind]) not in modes:
            shared.gap(
                Unported(
                    call.site.where, f"this {call.kind} needs {_LABELS[mode]}, which is not ported"
                )
            )
    for receiver in rehearsal.receivers.values():
        if PREDICT in modes and not receiver.refusal:
            predicting = traced[PREDICT].call
            plan.servings[receiver.name] = serving.serving_of(
                receiver, predicting.spec, predicting.features, outputs
            )
    return plan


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
        unported.note_mode(each, hooks.earlier_runs(each.call.spec), shared)
        hooks.note_unported(hooks.of_spec(each.call.spec), shared, each.call.mode == TRAIN)
        owners: dict[int, str] = {}  # of each initial value
        for variable, start in each.starts:
            name, owner = variable.op.name, owners.setdefault(id(start), variable.op.name)
            if name not in shared.variables:
                shared.variables[name] = variables.describe(variable, start, each.trace, shared)
                if start is not None and owner != name:
                    shared.variables[name].copies = owner
        spec = each.call.spec
        ops = walk.ancestors(walk.elements([spec.loss, spec.train_op, spec.predictions]))
        dtypes = {t.dtype for op in ops for t in op.outputs}
        dtypes |= {
            each.dtype for each in (*each.call.inputs.values(), *each.call.variables.values())
        }
        shared.has_other_floats |= any(
            dtype.is_floating and dtype != tf.float32 for dtype in dtypes
        )


def _lift_modes(
    traced: Mapping[str, TracedMode],
    shared: SharedState,
    reported: Sequence[Summary],
    outputs: Mapping[str, Tensor],
) -> dict[str, ir.Block]:
    blocks = {}
    for mode, each in traced.items():
        build = functools.partial(
            _lift_mode, each, shared, reported if mode == TRAIN else (), outputs
        )
        try:
            blocks[mode] = capturing.lifted(build, shared)
        except ConversionError as error:
            if mode == TRAIN:
                raise
            shared.gap(Unported("", f"{_LABELS[mode]} is not ported: {error}"))
    return blocks


def _lift_mode(
    traced: TracedMode,
    shared: SharedState,
    reported: Sequence[Summary],
    outputs: Mapping[str, Tensor],
    opened: set[Call],
) -> ir.Block:
    call, spec = traced.call, traced.call.spec
    lift = Lifter(traced.trace, shared, call.mode, call.graph, opened)
    place = Place(traced.trace.root, "", 0)
    params = [
        lift.parameter(value, hint, place)
        for hint, value in (("features", call.features), ("labels", call.labels))
    ]
    if call.mode == PREDICT:
        results = outputs
        effects = []
    else:
        results = {"loss": spec.loss}
        updates = (
            [each[1] for each in spec.eval_metric_ops.values()]
            if call.mode == EVAL
            else [hooks.earlier_runs(spec), spec.train_op]
        )
        effects = [walk.op_of(each) for each in walk.elements(updates)]
    shown = [each.value for each in reported if not lift.variable_read(each.value)]
    lift.lift([*results.values(), *effects, *shown])
    summaries.lift(reported, lift)
    try:
        values = {key: lift.value(each) for key, each in results.items()}
    except table.Declined:
        what = f"a result of the model_fn in mode {call.mode} comes from outside it"
        raise refusal(place, what) from None
    for key, value in values.items() if call.mode == PREDICT else ():
        if isinstance(value, ir.Ref) and not (value.path or value.node.is_parameter):
            value.node.hint = key.rpartition("/")[2] if key != "predictions" else value.node.hint
    return lift.finish(ir.keyed(values.items()) if call.mode == PREDICT else values["loss"], params)


def _metric_results(traced: TracedMode, shared: SharedState) -> ir.Block:
    """The metrics' values. They are read after the last batch, and so can use nothing but variables."""
    values = {name: pair[0] for name, pair in traced.call.spec.eval_metric_ops.items()}
    lift = Lifter(traced.trace, shared, EVAL, traced.call.graph)
    for key, result in shared.metric_results.items():
        lift.known[key] = ir.Ref(lift.add(result, "result", 0))
    written: dict[str, ir.Expr] = {}
    lift.lift([])
    for name, value in values.items():
        try:
            if not tf.is_symbolic_tensor(value):  # a variable
                written[name] = ir.invoke("tf.identity", lift.argument(value))
                continue
            lift.lift([value])
            written[name] = lift.value(value)
        except (ConversionError, table.Declined) as error:
            shared.gap(Unported("", f"the metric {name} is not ported: {brief(error)}"))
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
