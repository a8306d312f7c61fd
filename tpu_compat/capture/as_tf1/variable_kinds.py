"""Notes which of a model_fn's variables TF 1.15 would have made as reference variables.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals, patching
from tpu_compat.graph.variable_uses import VariableNotes
from tpu_compat.notes import Notes
from tpu_compat.types import Variable

# TensorFlow's own switches are on from the start, so they do not tell what the script asked for.
asked = types.SimpleNamespace(resources=False, control_flow_v2=False)
_SWITCHES = {
    "resource_variables": ["resources"],
    "control_flow_v2": ["control_flow_v2"],
    "v2_behavior": ["resources", "control_flow_v2"],
}


def attach() -> None:
    def noting(switch: Callable[[], None], settings: dict[str, bool]) -> Callable[[], None]:
        @functools.wraps(switch)
        def call() -> None:
            vars(asked).update(settings)
            switch()

        return call

    for topic, keys in _SWITCHES.items():
        for name, on in ((f"enable_{topic}", True), (f"disable_{topic}", False)):
            patching.permanent(tf, name, noting(getattr(tf, name), dict.fromkeys(keys, on)))
    # Only the class of reference variables has kept it.
    resource = internals.resource_variable_ops.BaseResourceVariable
    patching.permanent(resource, "initialized_value", tf.Variable.initialized_value)
    internals.variables.bind_as_documented()


@dataclasses.dataclass(frozen=True)
class _GraphNotes(Notes):
    """Kept with a graph."""

    kinds_are_noted: bool = False


def stands_for_reference(variable: Variable) -> bool:
    """Outside a model_fn, only the switch and the present scope tell."""
    if not internals.variables.is_in_tf1_graph(variable):
        return False
    if _GraphNotes.of(variable.graph).kinds_are_noted:
        return VariableNotes.of(variable.op).stands_for_reference
    return not (asked.resources or tf.get_variable_scope().use_resource)


@contextlib.contextmanager
def noting_references() -> Iterator[None]:
    """Enter it inside the scope that makes every variable a resource variable."""
    names: set[str] = set()
    _GraphNotes.update(tf.get_default_graph(), kinds_are_noted=True)

    def create_and_note(create: Callable[..., Variable], **keywords: Any) -> Variable:
        resource = keywords.get("use_resource", True)  # TF2's class has no such keyword
        if resource is None:
            resource = tf.get_variable_scope().use_resource or asked.resources
        variable = create(**keywords)
        if internals.variables.is_in_tf1_graph(variable):
            # A slot is of the kind of the variable that it is named after.
            if not resource or variable.op.name.rpartition("/")[0] in names:
                names.add(variable.op.name)
                VariableNotes.update(variable.op, stands_for_reference=True)
        return variable

    default = patching.intercepted(
        internals.resource_variables_toggle,
        "resource_variables_enabled",
        lambda enabled: asked.resources,
    )
    with default, tf.variable_creator_scope(create_and_note):
        yield
