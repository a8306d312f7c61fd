"""Gives the graphs that TF1 code makes for its own Sessions 1.15's variables and control flow.

Those are its `tf.Graph()`s and the global default graph. An Estimator's graphs are not among them.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable

import tensorflow.compat.v1 as tf

from tpu_compat import internals, options, patching
from tpu_compat.capture.as_tf1.variable_kinds import asked
from tpu_compat.graph import walk
from tpu_compat.notes import Notes
from tpu_compat.tf1.dialect import callers, import_hook
from tpu_compat.types import Graph


@dataclasses.dataclass(frozen=True)
class _SessionNotes(Notes):
    """Kept with a graph."""

    made_by_tf1: bool = False


def attach() -> None:
    make = tf.Graph.__init__

    @functools.wraps(make)
    def make_and_note(graph: Graph) -> None:
        make(graph)
        caller = sys._getframe(1).f_globals
        if not import_hook.is_exempt(caller) and import_hook.follows_1_15(caller):
            _SessionNotes.update(graph, made_by_tf1=True)

    def resources(enabled: Callable[[], bool]) -> bool:
        return enabled() and (asked.resources or not is_session_graph(tf.get_default_graph()))

    def functional(enabled: Callable[[Graph], bool], graph: Graph) -> bool:
        is_old = not (asked.control_flow_v2 or graph.building_function) and is_session_graph(graph)
        return enabled(graph) and not is_old

    patching.permanent(tf.Graph, "__init__", make_and_note)
    for owner, name, decide in (
        (internals.resource_variables_toggle, "resource_variables_enabled", resources),
        (internals.control_flow_util, "EnableControlFlowV2", functional),
    ):
        patching.permanent(owner, name, functools.partial(decide, getattr(owner, name)))


def is_session_graph(graph: Graph) -> bool:
    """The stand-in for a TPU runs functions, which need what TF2 has."""
    if options.process_defaults.get("replicas") or tf.executing_eagerly_outside_functions():
        return False
    graph = walk.outermost(graph)
    if not _SessionNotes.of(graph).made_by_tf1 and internals.graphs.is_global_default(graph):
        _SessionNotes.update(graph, made_by_tf1=callers.on_behalf_of_tf1())
    return _SessionNotes.of(graph).made_by_tf1
