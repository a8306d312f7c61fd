"""Gives each random op of a TF1 graph a seed of its own, also in conds, loops and other functions.

Under a graph's seed, TensorFlow 2 numbers the ops of each function from 0. Two RNNs, or two dropouts
under a `training` tensor, would then draw the same masks. In TF 1.15 they lay in one graph, and
an op's seed was the number of ops before it. A Session program gets that number.
"""

from __future__ import annotations

from collections.abc import MutableMapping

from tpu_compat import internals
from tpu_compat.capture.as_tf1.session_graphs import is_session_graph
from tpu_compat.graph import walk
from tpu_compat.types import Graph


def attach() -> None:
    internals.graphs.count_seeds_with(_SeedCounts)


class _SeedCounts:
    """Stands in for TensorFlow's count of each graph's random ops. TF2 code keeps its own."""

    def __init__(self, counts: MutableMapping[Graph, int]) -> None:
        self._counts = counts

    def setdefault(self, graph: Graph, start: int) -> int:
        count = self._counts.setdefault(_owner(graph), start)
        return graph.version if is_session_graph(graph) else count

    def __getitem__(self, graph: Graph) -> int:
        return self._counts[_owner(graph)]

    def __setitem__(self, graph: Graph, count: int) -> None:
        self._counts[_owner(graph)] = count


def _owner(graph: Graph) -> Graph:
    return graph if internals.ops.executing_eagerly_outside_functions() else walk.outermost(graph)
