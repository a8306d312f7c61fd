"""Finds out how a model_fn clips its gradients, by trying it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat.capture.model_fn import ModelFnCall
from tpu_compat.graph import gradients, walk
from tpu_compat.graph.replay import Replay
from tpu_compat.types import Gradient, Tensor, Variable


def keras_option(
    built: ModelFnCall, applied: Sequence[tuple[Gradient, Variable]]
) -> dict[str, float] | None:
    """Feed the graph small and huge gradients, and see which of Keras's options does the same."""
    ends = [gradients.parts(gradient)[0] for gradient, _ in applied]
    calls = gradients.used_by(built.gradient_calls, walk.ancestors(ends))
    raw = {v.op.name: gradients.parts(g) for c in calls for v, g in zip(c.variables, c.gradients)}
    starts: list[Tensor] = [raw[v.op.name][0] for _, v in applied if v.op.name in raw]
    if len(starts) == len(ends) and all(start is end for start, end in zip(starts, ends)):
        return {}
    if len(starts) == len(ends) and (trials := _try_out(starts, ends)):
        huge = trials[0].applied
        limits = {
            "": 0.0,
            "global_clipnorm": _norm(huge),
            "clipnorm": _norm(huge[:1]),
            "clipvalue": max(float(np.abs(each).max()) for each in huge),
        }
        for option, limit in limits.items():
            limit = float(f"{limit:.6g}")
            pairs = (
                pair for fed, clipped in trials for pair in zip(_clip(option, limit, fed), clipped)
            )
            if all(np.allclose(expected, actual, rtol=1e-4, atol=0) for expected, actual in pairs):
                return {option: limit} if option else {}
    return None


class _Trial(NamedTuple):
    """Made-up gradients, and what the model_fn hands its optimizer for them."""

    fed: list[np.ndarray]
    applied: list[np.ndarray]


def _try_out(starts: Sequence[Tensor], ends: Sequence[Tensor]) -> list[_Trial]:
    """Huge, tiny and ordinary gradients. None at all if the result depends on anything else."""
    names = [tensor.name for tensor in starts]
    # Clipping is often built under control_dependencies(UPDATE_OPS), which would need a batch.
    computed = walk.data_ancestors(ends, names)
    if any(op.type in ("Placeholder", *walk.VARIABLE_OPS) for op in computed):
        return []
    waited_for = {control for op in computed for control in op.control_inputs} - set(computed)

    def transform(*values: Tensor) -> list[Tensor]:
        return Replay(dict(zip(names, values)), skipped=waited_for)(ends)

    rng, trials, traced = np.random.default_rng(0), [], None
    for scale in (1e6, 1e-6, 1.0):
        fed = [
            scale * rng.standard_normal([d or 2 for d in t.shape.as_list()], "f") for t in starts
        ]
        given = [tf.constant(value, t.dtype) for value, t in zip(fed, starts)]
        traced = traced or tf.function(transform, autograph=False).get_concrete_function(*given)
        applied = traced(*given)
        trials.append(_Trial(fed, [value.numpy() for value in applied]))
    return trials


def _clip(option: str, limit: float, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    if option == "clipvalue":
        return [np.clip(each, -limit, limit) for each in arrays]
    if option == "clipnorm":
        return [each * min(1, limit / _norm([each])) for each in arrays]
    return [each * min(1, limit / _norm(arrays)) for each in arrays] if option else arrays


def _norm(arrays: Sequence[np.ndarray]) -> float:
    return math.sqrt(sum(float(np.square(each, dtype=np.float64).sum()) for each in arrays))
