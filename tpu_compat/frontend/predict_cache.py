"""Keeps an estimator's PREDICT model loaded from one predict call to the next."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from types import CodeType
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from tpu_compat import internals, log, modern, scopes
from tpu_compat.capture import inputs as capture_inputs
from tpu_compat.capture import model_scope
from tpu_compat.capture.inputs import CalledInput
from tpu_compat.checkpoints import state
from tpu_compat.frontend import array_inputs
from tpu_compat.frontend.model_digest import digest_of
from tpu_compat.graph import pipelines, random_ops, walk
from tpu_compat.graph.captured import CapturedGraph, Inputs
from tpu_compat.modern import GraphRun, GraphRuntime
from tpu_compat.notes import Notes
from tpu_compat.types import Estimator, InputFn, Nest, Tensor


class _Batches(NamedTuple):
    """An input's flattened batches."""

    iterator: Iterator[tuple[Tensor, ...]]
    may_read_ahead: bool


@dataclasses.dataclass
class LoadedModel:
    """An open PREDICT run, and what it was loaded from."""

    version: object
    run: GraphRun
    digest: bytes | None
    # The code of input_fns that were seen to do nothing but batch some arrays.
    array_input_fns: set[CodeType] = dataclasses.field(default_factory=set)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # a copy of the estimator loads its own


@dataclasses.dataclass(frozen=True)
class _CacheNotes(Notes):
    """Kept with an estimator."""

    model: LoadedModel | None = None


def version_of(checkpoint: str | None, *settings: object) -> object:
    """Changes when a checkpoint is written again under the same name. None: nothing to keep."""
    if checkpoint is None:
        return None
    return checkpoint, state.fingerprint(checkpoint), settings


def can_keep(captured: CapturedGraph) -> bool:
    """Whether a second call would find the model just as a fresh one."""
    if captured.for_tpu or captured.hooks or captured.step_ops or not captured.inputs.datasets:
        return False
    inputs = captured.inputs
    order = walk.ancestors(walk.elements(captured.predictions), {t.name for t in inputs.tensors})
    made_by_input_fn = range(inputs.first_op, internals.graphs.position(inputs.tensors[0].op))
    nodes = (node for op in order for node in walk.nodes_of(op))
    return not (
        any(internals.graphs.position(op) in made_by_input_fn for op in order)
        or walk.written_by(order)
        or any(random_ops.has_stream(node) or "Mutable" in node.op for node in nodes)
    )


def predictions(
    estimator: Estimator,
    input_fn: InputFn,
    capture: Callable[[InputFn | CalledInput], CapturedGraph],
    make_run: Callable[[CapturedGraph], GraphRun],
    version: object,
    trusted: bool,
) -> Iterator[Nest]:
    """Batches of predictions, from the model of an earlier call if that gives the same.

    `trusted` is reuse_model: the user vouches for the model, so it is not captured or compared.
    """
    source: InputFn | CalledInput = input_fn
    loaded = _find(estimator, version)
    if loaded and trusted:
        source = _call_input_fn(estimator, loaded, input_fn)
        with _batches_for(estimator, loaded, source) as batches:
            if batches is not None:
                yield from modern.predict_from(loaded.run, *batches)
                return
    captured = capture(source)
    keepable = version is not None and can_keep(captured)
    digest = digest_of(captured) if keepable and not trusted else None
    if loaded and digest and digest == loaded.digest:
        with _fresh_batches(loaded, captured.inputs) as batches:
            if batches is not None:
                yield from modern.predict_from(loaded.run, *batches)
                return
    run = make_run(captured)
    if digest or (trusted and keepable):
        run.open()
        _CacheNotes.update(estimator, model=LoadedModel(version, run, digest))
        yield from modern.predict_from(run)
        return
    if trusted:
        log.once(
            "reuse_model has no effect on a predict without a checkpoint or a Dataset, on a "
            "TPU, or with hooks, state or random ops.",
            logging.WARNING,
        )
    yield from modern.predict(run)


def _find(estimator: Estimator, version: object) -> LoadedModel | None:
    loaded = _CacheNotes.of(estimator).model
    if loaded is not None and loaded.version != version:
        loaded = None
        _CacheNotes.update(estimator, model=None)
    return loaded


def _call_input_fn(estimator: Estimator, loaded: LoadedModel, input_fn: InputFn) -> CalledInput:
    """Making the global step takes longer than a prediction, and plain arrays do without it."""
    code = getattr(getattr(input_fn, "func", input_fn), "__code__", None)
    with model_scope.estimator_graph(estimator):
        if code not in loaded.array_input_fns:
            model_scope.add_global_step(estimator, "infer")
        called = capture_inputs.call_input_fn(estimator, input_fn, "infer")
    if code and array_inputs.is_arrays(called.result):
        loaded.array_input_fns.add(code)
    return called


@contextlib.contextmanager
def _batches_for(
    estimator: Estimator, loaded: LoadedModel, called: CalledInput
) -> Iterator[_Batches | None]:
    """The new input's batches, or None if they do not fit the loaded model."""
    captured = loaded.run.captured
    form = _form(captured.inputs, captured.features)
    if array_inputs.is_arrays(called.result):
        spec = called.result.element_spec
        features = spec[0] if isinstance(spec, list | tuple) and len(spec) == 2 else spec
        fits = (tf.nest.flatten(spec), features) == form
        yield _Batches(array_inputs.batches_of(called.result), True) if fits else None
        return
    with model_scope.estimator_graph(estimator, called.graph):
        model_scope.add_global_step(estimator, "infer")
        inputs, features, _ = capture_inputs.build_input(estimator, called, "infer")
        fits = bool(inputs.datasets) and _form(inputs, features) == form
    with _fresh_batches(loaded, inputs) if fits else contextlib.nullcontext() as batches:
        yield batches


@contextlib.contextmanager
def _fresh_batches(loaded: LoadedModel, inputs: Inputs) -> Iterator[_Batches | None]:
    """A newer graph's batches, or None if its input reads a variable, which nothing has loaded."""
    graph, pipeline = inputs.datasets[0].graph, set(walk.ancestors(inputs.datasets))
    if any(op.type in walk.VARIABLE_OPS for op in pipeline):
        yield None
        return
    tables = [
        initializer
        for initializer in walk.elements(graph.get_collection(tf.GraphKeys.TABLE_INITIALIZERS))
        if not pipeline.isdisjoint(walk.ancestors([initializer]))
    ]
    with contextlib.closing(GraphRuntime(graph, loaded.run.strategy)) as runtime:
        if tables:
            runtime.run(tables)
        with scopes.eager():
            (variant,) = runtime.run(inputs.datasets)
            dataset = internals.datasets.from_variant(variant, inputs.tensors)
        ahead = pipelines.may_read_ahead(inputs.datasets)
        yield _Batches(internals.datasets.flat_batches(dataset), ahead)


def _form(inputs: Inputs, features: Nest) -> tuple[list[tf.TypeSpec], Nest]:
    return [*map(tf.type_spec_from_value, inputs.tensors)], tf.nest.map_structure(
        tf.type_spec_from_value, features
    )
