"""Builds a model_fn's modes and its input_fn under the tracer, and lifts what they built."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2

from tpu_compat import internals, patching, scopes
from tpu_compat.capture import model_scope
from tpu_compat.capture.model_fn import ModelFnCall
from tpu_compat.capture.modes import ModelSource, capture_mode, placeholder_like
from tpu_compat.capture.tpu_use import on_cpu, runs_on_tpu
from tpu_compat.errors import TpuCompatError
from tpu_compat.graph import pipelines, walk
from tpu_compat.graph.hooks import hooks_with_effects
from tpu_compat.graph.lineage import named_leaves
from tpu_compat.internals import estimator_lib
from tpu_compat.parity.reference import model_end
from tpu_compat.porting import rules
from tpu_compat.porting.ir import constants
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.origins import Place, TensorKey
from tpu_compat.porting.ir.plan import Pipeline
from tpu_compat.porting.ir.shared import SharedState, refusal
from tpu_compat.porting.lifting import table
from tpu_compat.porting.lifting.lifter import Lifter, Reopen
from tpu_compat.porting.passes import seed_inputs
from tpu_compat.porting.tracing import functions
from tpu_compat.porting.tracing.records import Body, Call, Trace, key_of
from tpu_compat.porting.tracing.tracer import Tracer
from tpu_compat.types import Dataset, Estimator, Graph, Hook, InputFn, Nest, Op, Tensor, Variable


@dataclasses.dataclass
class TracedMode:
    """One call of the model_fn."""

    call: ModelFnCall
    trace: Trace
    starts: list[tuple[Variable, Tensor | None]]  # each variable, with its own initial value


class ModelFnError(TpuCompatError, ValueError):
    """The original itself does not build in some mode."""


def trace_mode(source: ModelSource, mode: str, open_batch: bool) -> TracedMode:
    tracer, starts = Tracer(table.FOR_CALLS), []

    def create_and_note(create: Callable[..., Variable], **keywords: Any) -> Variable:
        variable = create(**keywords)
        if internals.variables.is_in_tf1_graph(variable):
            starts.append((variable, variable.initial_value))
        return variable

    observers = [
        _as_on_its_tpu(runs_on_tpu(source.estimator, mode)),
        _entering(lambda: tf.variable_creator_scope(create_and_note)),
        patching.intercepted(internals.gen_array_ops, "placeholder_with_default", _fixed),
        _entering(lambda: functions.recording(tracer)),
    ]
    make_input = functools.partial(placeholder_like, open_batch=open_batch)
    build = functools.partial(capture_mode, source, mode, make_input=make_input, ordered=True)
    try:
        call = build(observers=observers)
    except Exception:
        try:
            build(observers=[_as_on_its_tpu(runs_on_tpu(source.estimator, mode))])
        except Exception as error:
            raise ModelFnError(model_end.located(error)) from error
        raise  # it builds without the tracer, so the fault is ours
    if call.spec.mode != mode:
        raise ModelFnError(f"a spec for mode {call.spec.mode!r}")
    tracer.trace.place_delayed_reads()
    made = {id(variable) for variable, _ in starts}
    earlier = [(v, v.initial_value) for v in call.variables.values() if id(v) not in made]
    return TracedMode(call, tracer.trace, earlier + starts)


def _fixed(make: Callable[..., Tensor], input: Any, shape: Any, name: str | None = None) -> Tensor:
    """Nothing feeds a port, so a switch such as `is_training` is its default, and no layer needs a cond."""
    is_scalar = tf.TensorShape(shape).rank == 0 and not tf.is_tensor(input)
    return tf.constant(input, name=name) if is_scalar else make(input, shape, name)


@contextlib.contextmanager
def _entering(make: Callable[[], Any]) -> Iterator[None]:
    """For a context that must be made in the model_fn's graph."""
    with make():
        yield


def _as_on_its_tpu(is_on_tpu: bool) -> contextlib.AbstractContextManager[None]:
    """The graph is built for the CPU, but must say where the TPU's cores add up their gradients."""

    def add(add_item: Callable[..., None], params: Any, key: str, value: object) -> None:
        add_item(params, key, is_on_tpu if key == "use_tpu" else value)

    return patching.intercepted(estimator_lib.tpu_estimator, "_add_item_to_params", add)


def lifted(build: Callable[[set[Call]], ir.Block], shared: SharedState) -> ir.Block:
    """`build` is told which calls to open. It is asked again until its statements have an order."""
    opened: set[Call] = set()
    members, holders = dict(shared.members), dict(shared.holders)
    while True:
        try:
            return build(opened)
        except Reopen as request:
            opened.update(request.calls)
            shared.members, shared.holders = dict(members), dict(holders)


def step_digest(estimator: Estimator, input_fn: InputFn) -> int:
    """Equal for two builds of the training step that have the same ops and constants."""
    make_input = functools.partial(placeholder_like, open_batch=False)
    with scopes.detached():
        spec = capture_mode(ModelSource(estimator, input_fn), "train", make_input=make_input).spec
    ops = walk.ancestors(walk.elements([spec.loss, spec.train_op]))
    nodes = (node for op in ops for node in walk.nodes_of(op))
    return hash(
        tuple(
            (node.op, node.op == "Const" and node.attr["value"].SerializeToString())
            for node in nodes
        )
    )


def lift_input(
    source: ModelSource, mode: str, hooks: Sequence[Hook], shared: SharedState
) -> tuple[Pipeline, Nest, Nest]:
    """The pipeline, and its features and labels."""
    estimator, tracer = source.estimator, Tracer(table.FOR_CALLS)
    with on_cpu(estimator), model_scope.estimator_graph(estimator) as graph:
        with _noting_iterators(tracer) as pulls, functions.recording(tracer):
            result = estimator._call_input_fn(source.input_fn, mode)
        fed = _fed_by(hooks) if any(op.type == "Placeholder" for op in tracer.trace.ops) else {}
        features, labels, _ = estimator_lib.util.parse_input_fn_result(result)
    trace = tracer.trace
    place = trace.place_of(trace.ops[-1]) if trace.ops else Place(trace.root, "", 0)
    is_dataset = isinstance(result, tf2.data.Dataset)
    authors = place.scope.chain()[1:]
    origin = f"{authors[0].file}: {authors[0].name}" if authors else "the input_fn"
    arrays = next(
        filter(None, (trace.call_around(op, rules.datasets.ARRAYS) for op in trace.ops)), None
    )
    if arrays and not pulls:
        batch = arrays.result
        pulls = [
            (
                None,
                Body(
                    graph, batch if type(batch) is tuple else (batch,), None, "prepare", arrays.end
                ),
            )
        ]
    if not is_dataset and len(pulls) != 1:
        what = "the input_fn takes its batches from queues, constants or several iterators"
        raise refusal(place, what, "Have it return one tf.data.Dataset.")

    def build(opened: set[Call]) -> ir.Block:
        lift = Lifter(trace, shared, "input", graph, opened, portable=False)
        for key, value in fed.items():
            stored = constants.stored(value, place, "rows", shared)
            lift.known[key] = ir.Ref(lift.add(stored, lift.name_of(key[0].outputs[0]), 0, place))
        dataset = result if is_dataset else pulls[0][0]
        lift.lift([] if dataset is None else [internals.datasets.variant_of(dataset)])
        try:
            written = rules.datasets.from_arrays(lift, arrays) if arrays else lift.argument(dataset)
        except table.Declined:
            raise refusal(place, f"the input is a {type(dataset).__name__}") from None
        written = written if is_dataset else _mapped(lift, written, graph, pulls[0][1], result)
        if dataset is not None and _gains_by_prefetching(dataset, trace.ops):
            written = ir.method(written, "prefetch", ir.Const(2))
        return lift.finish(written)

    block = lifted(build, shared)
    seed_inputs.keep_in_step(block)
    if (seed := estimator.config.tf_random_seed) is not None:
        seed_inputs.seed_apart(block, seed)
    return Pipeline(block, origin, mode), features, labels


def _gains_by_prefetching(dataset: Dataset, ops: Sequence[Op]) -> bool:
    """Unless it does so already, or someone could tell that it was read ahead.

    `ops` are all of the input_fn's, since what follows get_next becomes a part of the pipeline.
    """
    before = walk.ancestors([internals.datasets.variant_of(dataset)])
    has_one = any(op.type == "PrefetchDataset" for op in before)
    others = (op for op in ops if "Iterator" not in op.type)
    return not has_one and not pipelines.any_observable([*before, *others])


def _fed_by(hooks: Sequence[Hook]) -> dict[TensorKey, np.ndarray]:
    """What the hooks feed to start the input's iterator. The model, which they may want too, is not there."""
    fed = {}

    def run(fetches: Nest, feed_dict: Mapping[Any, Any] | None = None, **_: Any) -> None:
        for key, value in (feed_dict or {}).items():
            tensor = tf.get_default_graph().as_graph_element(key)
            fed[key_of(tensor)] = np.asarray(value, tensor.dtype.as_numpy_dtype)

    for hook in hooks_with_effects(hooks):
        session = types.SimpleNamespace(run=run, graph=tf.get_default_graph())
        with contextlib.suppress(Exception):
            hook.begin()
        with contextlib.suppress(Exception):
            hook.after_create_session(session, None)
    return fed


@contextlib.contextmanager
def _noting_iterators(tracer: Tracer) -> Iterator[list[tuple[Any, Body]]]:
    """Each get_next's Dataset, with what it gave and the turn at which it did."""
    pulls: list[tuple[Any, Body]] = []
    sources: dict[int, Any] = {}

    def make(build: Callable[..., Any], dataset: Any, *args: Any, **kwargs: Any) -> Any:
        iterator = build(dataset, *args, **kwargs)
        sources[id(iterator)] = dataset
        return iterator

    def pull(get_next: Callable[..., Nest], iterator: Any, *args: Any, **kwargs: Any) -> Nest:
        batch = get_next(iterator, *args, **kwargs)
        given = tf.nest.map_structure(lambda leaf: leaf, batch)
        body = Body(
            tf.get_default_graph(),
            given if type(given) is tuple else (given,),
            None,
            "prepare",
            len(tracer.trace.ops),
        )
        pulls.extend(
            [(sources[id(iterator)], body)] if id(iterator) in sources else [(None, body)] * 2
        )
        return batch

    with (
        internals.datasets.intercept_iterators(make),
        patching.intercepted(tf.data.Iterator, "get_next", pull),
    ):
        yield pulls


def _mapped(lift: Lifter, dataset: ir.Expr, graph: Graph, body: Body, result: Nest) -> ir.Expr:
    """What the input_fn does to a batch after get_next."""
    if isinstance(result, list | tuple) and len(result) == 2:
        result = result[0] if result[1] is None else tuple(result)
    given = body.arguments if body.arguments[1:] else body.arguments[0]
    before, after = (named_leaves(each) for each in (given, result))
    if before.keys() == after.keys() and all(before[key] is after[key] for key in before):
        return dataset
    # From the first op on: noise that was built before get_next is drawn for each batch too.
    body.result, body.first, body.end = result, 0, len(lift.trace.ops)
    function = rules.flow.function(lift, body, body.arguments, [result], lambda results: results[0])
    return ir.method(dataset, "map", function)
