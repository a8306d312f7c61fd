"""Has a Session program build its graphs as a model_fn's are, so that a `tf.function` can hold them."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals, patching
from tpu_compat.capture import model_scope
from tpu_compat.capture.as_tf1 import control_flow, variable_kinds
from tpu_compat.types import Graph


@contextlib.contextmanager
def for_functions(*observers: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
    """Each observer is entered in each graph of the script's, as that is made."""
    with contextlib.ExitStack() as stack:

        def prepare(graph: Graph) -> None:
            with graph.as_default():
                for scope in (
                    model_scope.resource_variables,
                    variable_kinds.noting_references,
                    *observers,
                ):
                    stack.enter_context(scope())

        def make(initialize: Callable[[Graph], None], graph: Graph) -> None:
            initialize(graph)
            frame: Any = sys._getframe(1)
            while frame.f_globals is vars(patching):
                frame = frame.f_back
            if type(graph) is tf.Graph and not frame.f_globals["__name__"].startswith("tpu_compat"):
                prepare(graph)

        util = internals.control_flow_util
        for scope in (
            patching.intercepted(util, "EnableControlFlowV2", lambda *_: True),
            patching.intercepted(tf.Graph, "get_tensor_by_name", _variable_for_handle),
            control_flow.bodies_as_outside(),
            control_flow.sparse_loop_gradients(),
            control_flow.all_rows_after_two_gathers(),
        ):
            stack.enter_context(scope)
        prepare(tf.get_default_graph())
        stack.enter_context(patching.intercepted(tf.Graph, "__init__", make))
        yield


def _variable_for_handle(find: Callable[..., Any], graph: Graph, name: str) -> Any:
    """Whoever asks for `w:0` wants to compute with it, or to assign it."""
    found = find(graph, name)
    known = (
        graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES) if found.dtype == tf.resource else ()
    )
    return next((each for each in known if each.handle is found), found)
