"""All of a project, lifted and shaped: what the files are written from."""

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
from tpu_compat.porting import capturing, leftovers
from tpu_compat.porting.capturing import Pipeline, TracedMode
from tpu_compat.porting.code import dataflow
from tpu_compat.porting.code.expressions import (
    Block,
    Cases,
    Expr,
    Lit,
    Member,
    Part,
    Ref,
    Var,
    arguments,
    keyed,
    tupled,
    walk_block,
)
from tpu_compat.porting.lifting import table, variables
from tpu_compat.porting.lifting.holdings import Holdings, refusal
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.shaping import merging, regions
from tpu_compat.porting.shaping.classes import Classes
from tpu_compat.porting.shaping.regions import EVAL, PREDICT, TRAIN, Regions
from tpu_compat.porting.shaping.units import Held, Outliner
from tpu_compat.porting.tracing.records import Call, Place, Setting, leaves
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
class Program:
    """A project as statements."""

    holdings: Holdings
    training: TracedMode
    modes: Cases
    regions: Regions
    classes: Classes
    pipelines: dict[str, Pipeline]
    metrics: Block  # its result is a dict
    metric_names: dict[Member, str]
    trained_state: list[str]  # every variable that a checkpoint holds, or that a step uses
    connected: list[str]  # the trainable weights that the loss depends on
    served: dict[str, str]  # the weights that PREDICT restores from other variables
    settings: dict[str, object]  # constants of train.py
    fixed_batch: bool
    needs_batch_size: str  # how the model_fn fails with an open one, if it does
    # What the port lacks, and the original has. It is then never called the same.
    gaps: list[str]

    @property
    def has_labels(self) -> bool:
        return self.pipelines[TRAIN].has_labels


def read(original: Original, reserved: frozenset[str], plain: bool) -> Program:
    """With `plain`, it keeps the batch size, and uses no stock layer, optimizer or keras.ops."""
    source, prefix = original.source, original.checkpoint
    stored = [name for name in state.shapes(prefix) if counters.is_counter(name)] if prefix else []
    counts = (
        {name: float(value) for name, value in state.read(prefix, stored).items() if not value.ndim}
        if prefix
        else {}
    )
    holdings = Holdings(counts, uses_keras=not plain, reserved=reserved)
    traced, needs_batch_size = _trace(source, holdings, not plain)
    _describe(traced, holdings)
    leftovers.note_hooks(original.hooks, holdings)
    leftovers.note_hooks(original.listeners, holdings, "saving listener")
    leftovers.note_config(source.estimator.config, holdings)
    blocks, gaps = _lift_modes(traced, holdings)
    pipelines = _lift_inputs(source, blocks, holdings)
    whole, loss, predictions = _merge(blocks, traced)
    modes = frozenset(blocks)
    cut = regions.cut(whole, loss, predictions, modes)
    metrics, metric_names = (
        _metric_results(traced[EVAL], holdings, gaps) if EVAL in blocks else (Block([]), {})
    )
    saved = traced[TRAIN].call.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
    used = [e.name for e in walk_block(cut.step) if isinstance(e, Var)]
    trained_state = [*dict.fromkeys([*(each.op.name for each in saved), *used])]
    forward = [
        node for block in (cut.model, cut.loss) for node in block.nodes if TRAIN in node.cases
    ]
    connected = {name for node in forward for name in dataflow.reads(node.code)}
    has_batch_size = _mentions_batch_size([cut.model, cut.loss, cut.step])
    outliner = Outliner(cut.model, modes, holdings)
    root = outliner.root(_held_besides(cut, metrics, trained_state, outliner, holdings))
    return Program(
        holdings,
        traced[TRAIN],
        modes,
        cut,
        Classes(outliner.units, root, holdings),
        pipelines,
        metrics,
        metric_names,
        trained_state,
        [
            name
            for name, facts in holdings.variables.items()
            if facts.trainable and (name in connected or facts.regularizer)
        ],
        _served(traced),
        _settings(original, counts),
        has_batch_size or plain or bool(needs_batch_size),
        needs_batch_size,
        gaps,
    )


def _trace(
    source: ModelSource, holdings: Holdings, open_batch: bool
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
                return _trace(source, holdings, False)[0], f"the model_fn fails with {failure}"
            break
        else:
            if mode == TRAIN:
                raise capturing.ModelFnError(f"TRAIN fails with {failure}") from failure
            holdings.leave(None, f"{_LABELS[mode]} is not ported, since it fails with {failure}")
    return traced, ""


def _describe(traced: Mapping[str, TracedMode], holdings: Holdings) -> None:
    for each in traced.values():
        leftovers.note_mode(each, holdings)
        owners: dict[int, str] = {}  # of each initial value
        for variable, start in each.starts:
            name, owner = variable.op.name, owners.setdefault(id(start), variable.op.name)
            if name not in holdings.variables:
                holdings.variables[name] = variables.describe(variable, start, each.trace, holdings)
                if start is not None and owner != name:
                    holdings.variables[name].copies = owner
        dtypes = {t.dtype for op in each.trace.ops for t in op.outputs} | {
            t.dtype for t in each.call.inputs.values()
        }
        holdings.has_other_floats |= any(
            dtype.is_floating and dtype != tf.float32 for dtype in dtypes
        )


def _lift_modes(
    traced: Mapping[str, TracedMode], holdings: Holdings
) -> tuple[dict[str, Block], list[str]]:
    blocks, gaps = {}, []
    for mode, each in traced.items():
        try:
            blocks[mode] = capturing.lifted(functools.partial(_lift_mode, each, holdings), holdings)
        except ConversionError as error:
            if mode == TRAIN:
                raise
            gaps.append(f"{_LABELS[mode]} is not ported: {error}")
    return blocks, gaps


def _lift_mode(traced: TracedMode, holdings: Holdings, opened: set[Call]) -> Block:
    call, spec = traced.call, traced.call.spec
    lift = Lifter(traced.trace, holdings, call.mode, call.graph, opened)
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
        block = lift.finish(tupled(map(lift.value, results.values())), params)
    except table.Declined:
        raise refusal(
            place, f"a result of the model_fn in mode {call.mode} comes from outside it"
        ) from None
    block.keys = [*results]
    return block


def _merge(
    blocks: Mapping[str, Block], traced: Mapping[str, TracedMode]
) -> tuple[Block, Expr, dict[str, Expr]]:
    results = {mode: arguments(block.result) for mode, block in blocks.items()}
    whole, cases, loss, predictions = blocks[TRAIN], frozenset([TRAIN]), results[TRAIN][0], {}
    whole.result = None
    for mode in [*blocks][1:]:
        merger, new = merging.Merger(of_modes=True), frozenset([mode])
        merger.share_root(traced[TRAIN].trace.root, traced[mode].trace.root)
        merger.add(whole, blocks[mode], cases, new)
        if mode == EVAL:
            loss = merger.either(loss, results[mode][0], cases, new)
        else:
            predictions = dict(zip(blocks[mode].keys, map(merger.mapped, results[mode])))
        cases |= new
    whole.result = tupled([loss, *predictions.values()])
    merging.pass_through(whole)
    merging.name_choices(whole)
    loss, *values = arguments(whole.result)
    return whole, loss, dict(zip(predictions, values))


def _lift_inputs(
    source: ModelSource, blocks: Mapping[str, Block], holdings: Holdings
) -> dict[str, Pipeline]:
    pipelines = {
        mode: capturing.lift_input(source, mode, holdings)
        for mode in (TRAIN, EVAL)
        if mode in blocks
    }
    if EVAL in pipelines:
        holdings.leave(
            None,
            "eval_input() of inputs.py comes from the training's input_fn. "
            "If the original evaluates on other data, point it there",
        )
    return pipelines


def _metric_results(
    traced: TracedMode, holdings: Holdings, gaps: list[str]
) -> tuple[Block, dict[Member, str]]:
    """They are read after the last batch, and so can use nothing but variables."""
    values = {name: pair[0] for name, pair in traced.call.spec.eval_metric_ops.items()}
    lift = Lifter(traced.trace, holdings, EVAL, traced.call.graph)
    for key, result in holdings.metric_results.items():
        lift.known[key] = Ref(lift.add(result, "result", 0))
    written = {}
    lift.lift([])
    for name, value in values.items():
        try:
            lift.lift([value])
            written[name] = lift.value(value)
        except (ConversionError, table.Declined) as error:
            gaps.append(f"the metric {name} is not ported: {brief(error)}")
    names = {}
    for name, result in written.items():
        nodes = dataflow.ancestors(ref.node for ref in dataflow.refs(result))
        names.update({e.member: name for e in walk_block(Block([*nodes])) if isinstance(e, Part)})
    return lift.finish(keyed(written.items())), names


def _held_besides(
    cut: Regions, metrics: Block, trained_state: list[str], outliner: Outliner, holdings: Holdings
) -> list[Held]:
    """What the model keeps although it does not use it: for the loss, or because a checkpoint has it."""
    held: list[Held] = [outliner.held(e) for e in walk_block(cut.loss) if isinstance(e, Var | Part)]
    for expr in (
        e for block in (cut.step, cut.evaluation, metrics) if block for e in walk_block(block)
    ):
        if isinstance(expr, Part) and expr.member.kind == "table":
            held.append(expr.member)
    evaluated = [e for block in (cut.evaluation, metrics) if block for e in walk_block(block)]
    held += [outliner.held(e) for e in evaluated if isinstance(e, Var) and e.name in trained_state]
    return held + [
        outliner.held(Var(name)) for name in trained_state if holdings.variables[name].trainable
    ]


def _mentions_batch_size(blocks: list[Block]) -> bool:
    sources = (
        e.source for block in blocks for e in walk_block(block) if isinstance(e, Lit) and e.source
    )
    return any(
        isinstance(leaf, Setting) and leaf.name == "batch_size"
        for each in sources
        for leaf in leaves(each)
    )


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
