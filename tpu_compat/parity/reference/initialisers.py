"""What a graph's initialisers give: by themselves, and from fixed draws, which show their parameters.

This module also runs on Python 3.7 with TF 1.15, for the recorder.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat.graph import random_ops, walk
from tpu_compat.parity import arrays
from tpu_compat.parity.draws import numbers
from tpu_compat.types import Graph, Op, Session, Tensor, Variable

if TYPE_CHECKING:
    from tpu_compat.parity.reference.messages import Arrays

# Where a variable's first value comes from.
CONSTANT = "constant"
DRAWN = "drawn"  # by TensorFlow, so that a key can decide it
SAMPLED = "sampled"  # by Python, so that it is another at each build
LOADED = "loaded"  # by a hook, a scaffold or a warm start
_FROM_OUTSIDE = re.compile(r"Restore|LoadAndRemap|ReadFile|Table|Iterator|Queue|^Placeholder(V2)?$")


class Initialisers:
    """Of some variables of one graph. They are computed in a Session of their own."""

    def __init__(self, session: Session, variables: Mapping[str, Variable]) -> None:
        self._session = session
        self._starts: dict[str, Tensor] = {}
        self._draws: dict[str, list[Op]] = {}
        for name, variable in variables.items():
            # After init_from_checkpoint, TF 1.15 has a tensor there.
            assign = walk.op_of(getattr(variable, "values", [variable])[0].initializer)
            above = walk.ancestors(assign.inputs[1:])
            if len(assign.inputs) == 2 and not any(_FROM_OUTSIDE.search(op.type) for op in above):
                self._starts[name] = assign.inputs[1]
                self._draws[name] = [op for op in above if random_ops.is_random(op.type)]

    def values(self, keyed: bool) -> Arrays:
        """Without the variables that are filled from outside the graph."""

        def fetch(names: list[str]) -> Arrays:
            draws = {op for name in names for op in self._draws[name]} if keyed else ()
            feeds = {op.outputs[0]: _keyed(op) for op in draws if _can_be_keyed(op)}
            return self._session.run({name: self._starts[name] for name in names}, feeds)

        return arrays.in_groups(self._starts, fetch)

    def origins(self, first: Arrays | None, twin: Graph | None) -> dict[str, str]:
        """Where each of `values` comes from.

        Args:
          first: the values that the training starts from, unless a checkpoint gave them.
          twin: another build of the same model.
        """
        origins, patterned = {}, {}
        values = self.values(keyed=False)
        for name in values:
            draws = self._draws[name]
            origins[name] = DRAWN if draws else CONSTANT
            # The graph has a seed, so a fresh Session draws what the training's drew.
            repeats = all(
                random_ops.is_seeded(op.node_def) or "Stateless" in op.type for op in draws
            )
            if draws and (first is None or not repeats):
                continue
            value = values[name]
            if first is not None and repeats and not _is_close(value, first[name]):
                origins[name] = LOADED
            elif (
                not draws
                and np.asarray(value).dtype.kind == "f"
                and np.any(value)
                and not np.isin(value, (0, 1)).all()
            ):
                patterned[name] = np.ravel(value)[:64].copy()
        if twin and patterned:
            listed = twin.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
            with of(twin, {v.op.name: v for v in listed if v.op.name in patterned}) as again:
                for name, value in again.values(keyed=False).items():
                    if not _is_close(np.ravel(value)[:64], patterned[name]):
                        origins[name] = SAMPLED
        return origins


@contextlib.contextmanager
def of(graph: Graph, variables: Mapping[str, Variable]) -> Iterator[Initialisers]:
    config = tf.ConfigProto(allow_soft_placement=True)
    config.graph_options.place_pruned_graph = True  # the rest may be meant for a TPU
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with contextlib.closing(tf.Session(graph=graph, config=config)) as session:
        yield Initialisers(session, variables)


def _is_close(one: np.ndarray, other: np.ndarray) -> bool:
    if np.shape(one) != np.shape(other) or np.asarray(one).dtype.kind != "f":
        return np.array_equal(one, other)
    return np.array_equal(one, other) or np.allclose(one, other, 1e-4, 1e-7, equal_nan=True)


def _keyed(op: Op) -> np.ndarray:
    [drawn] = op.outputs
    kind = str(numbers.kind_of(op.type))
    return numbers.floats(kind, numbers.FIXED, drawn.shape.as_list(), drawn.dtype.as_numpy_dtype)


def _can_be_keyed(op: Op) -> bool:
    drawn = op.outputs[0]
    is_float = numbers.kind_of(op.type) in numbers.FLOAT_KINDS
    return is_float and drawn.shape.is_fully_defined() and op.graph.is_feedable(drawn)
