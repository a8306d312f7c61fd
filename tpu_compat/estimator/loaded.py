"""Keeps an estimator's PREDICT model loaded from one predict call to the next."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import scopes
from tpu_compat.estimator import array_inputs, capture
from tpu_compat.graph import walk
from tpu_compat.graph.captured import CapturedGraph
from tpu_compat.modern import feeding
from tpu_compat.modern.graph_run import GraphRun
from tpu_compat.modern.runtime import GraphRuntime


@dataclasses.dataclass
class LoadedModel:
    version: Any
    run: GraphRun
    # The code of input_fns that were seen to do nothing but batch some arrays.
    array_input_fns: set[Any] = dataclasses.field(default_factory=set)

    def __reduce__(self) -> Any:
        return type(None), ()  # a copy of the estimator loads its own


def version_of(checkpoint: str | None, *settings: Any) -> Any:
    """Changes when a checkpoint is written again under the same name. None: nothing to keep."""
    if checkpoint is None:
        return None
    with tf.io.gfile.GFile(checkpoint + ".index", "rb") as index:  # it has each tensor's checksum
        return checkpoint, index.read(), settings


def can_keep(captured: CapturedGraph) -> bool:
    """Whether a second call would find the model just as a fresh one."""
    if captured.for_tpu or captured.hooks or captured.step_ops or not captured.inputs.datasets:
        return False
    inputs = captured.inputs
    order = walk.ancestors(walk.elements(captured.predictions), {t.name for t in inputs.tensors})
    made_by_input_fn = range(inputs.first_op, inputs.tensors[0].op._id)
    nodes = (node for op in order for node in [op.node_def, *walk.inner_nodes(op)])
    return not (
        any(op._id in made_by_input_fn for op in order)
        or any(writes for op in order for _, writes in walk.accesses(op))
        or any("seed2" in node.attr or "Mutable" in node.op for node in nodes)
    )


def keep(estimator: Any, version: Any, run: GraphRun) -> None:
    estimator._tpu_compat_loaded = LoadedModel(version, run)


def find(estimator: Any, version: Any) -> LoadedModel | None:
    loaded = vars(estimator).pop("_tpu_compat_loaded", None)
    if loaded is not None and loaded.version == version:
        estimator._tpu_compat_loaded = loaded
        return loaded
    return None


def call_input_fn(estimator: Any, loaded: LoadedModel, input_fn: Any) -> capture.CalledInput:
    """Making the global step takes longer than a prediction, and plain arrays do without it."""
    code = getattr(getattr(input_fn, "func", input_fn), "__code__", None)
    with capture.new_graph(estimator, "infer", bare=code in loaded.array_input_fns):
        called = capture.call_input_fn(estimator, input_fn, "infer")
    if code and array_inputs.is_arrays(called.result):
        loaded.array_input_fns.add(code)
    return called


@contextlib.contextmanager
def batches_for(estimator: Any, loaded: LoadedModel, called: capture.CalledInput) -> Iterator[Any]:
    """The new input's batches, or None if they do not fit the loaded model."""
    captured = loaded.run.captured
    form = _form(captured.inputs, captured.features)
    if array_inputs.is_arrays(called.result):
        spec = called.result.element_spec
        features = spec[0] if isinstance(spec, list | tuple) and len(spec) == 2 else spec
        fits = (tf.nest.flatten(spec), features) == form
        yield array_inputs.batches_of(called.result) if fits else None
        return
    with capture.new_graph(estimator, "infer", called.graph) as graph:
        inputs, features, _ = capture.build_input(estimator, called, "infer")
        fits = inputs.datasets and _form(inputs, features) == form
        fits = fits and len(tf.global_variables()) == 1 and not tf.local_variables()
        tables = graph.get_collection(tf.GraphKeys.TABLE_INITIALIZERS)
    if not fits:
        yield None
        return
    with contextlib.closing(GraphRuntime(graph, loaded.run.strategy)) as runtime:
        if tables:
            runtime.run(walk.elements(tables))
        with scopes.eager():
            (variant,) = runtime.run(inputs.datasets)
            dataset = feeding.dataset_from_variant(variant, inputs.tensors)
        yield feeding.flat_batches(dataset)


def _form(inputs: Any, features: Any) -> Any:
    return [*map(tf.type_spec_from_value, inputs.tensors)], tf.nest.map_structure(
        tf.type_spec_from_value, features
    )
