"""Builds one mode of an estimator for the CPU, to be looked at or taken apart and never run.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.capture import model_scope
from tpu_compat.capture.model_fn import ModelFnCall, bound_model_fn, capture_model_fn
from tpu_compat.capture.tpu_use import on_cpu
from tpu_compat.errors import ConversionError
from tpu_compat.internals import estimator_lib
from tpu_compat.types import Estimator, InputFn, Tensor

# No author's scope has this name. One that did would get a suffix, and so would its variables.
_INPUT = "model_fn.input"


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """An estimator and an input_fn: all that it takes to build a model_fn's graphs."""

    estimator: Estimator
    input_fn: InputFn
    owns_model_dir: bool = False


def capture_mode(
    source: ModelSource,
    mode: str,
    *,
    make_input: Callable[[Tensor], Tensor] | None = None,
    for_session: bool = False,
    ordered: bool = False,
    observers: Iterable[AbstractContextManager[object]] = (),
) -> ModelFnCall:
    """`make_input` gives what the model_fn gets in place of each of the input_fn's tensors.

    With `ordered`, the step's races are settled, as they are for a run.
    """
    estimator = source.estimator
    with contextlib.ExitStack() as stack:
        stack.enter_context(on_cpu(estimator))
        stack.enter_context(internals.graphs.as_one_shard())
        stack.enter_context(model_scope.estimator_graph(estimator, for_session=for_session))
        model_scope.add_global_step(estimator, mode)
        result = estimator._call_input_fn(source.input_fn, mode)
        features, labels, _ = estimator_lib.util.parse_input_fn_result(result)
        labels = None if mode == "infer" else labels
        if make_input:
            features, labels = tf.nest.map_structure(
                lambda leaf: make_input(leaf) if tf.is_tensor(leaf) else leaf, (features, labels)
            )
        if not (for_session or ordered):
            # Entered here, it also leaves the order of the step's reads and writes to the caller.
            stack.enter_context(model_scope.model_fn_scope())
        return capture_model_fn(bound_model_fn(estimator, mode), features, labels, mode, observers)


def capture_for_conversion(
    source: ModelSource,
    mode: str,
    *,
    open_batch: bool = False,
    observers: Iterable[AbstractContextManager[object]] = (),
) -> ModelFnCall:
    """On placeholders, and with errors that tell someone who is porting what to do."""
    placeholder = functools.partial(placeholder_like, open_batch=open_batch)
    try:
        call = capture_mode(source, mode, make_input=placeholder, observers=observers)
        if call.spec.mode != mode:
            raise ValueError(f"it returns a spec for mode {call.spec.mode!r}")
    except Exception as error:
        if isinstance(error, KeyError) and error.args == ("batch_size",):
            raise ConversionError(
                "The code reads params['batch_size']: pass batch_size=."
            ) from error
        if mode != "infer":
            raise
        raise ConversionError(
            f"The model_fn fails in PREDICT mode ({type(error).__name__}: {error}), and the "
            "predictions are what defines the model. Add a branch that returns "
            "EstimatorSpec(mode, predictions=...) before it uses the labels."
        ) from error
    return call


def placeholder_like(leaf: Tensor, open_batch: bool) -> Tensor:
    spec = tf.type_spec_from_value(leaf)
    if open_batch and spec.shape.rank:
        spec = internals.graphs.with_open_batch(spec)
    return tf.nest.map_structure(
        lambda part: tf.placeholder(part.dtype, part.shape, _INPUT), spec, expand_composites=True
    )
