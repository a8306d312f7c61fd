"""Fits the graphs that a model_fn imports to the rest of its graph.

This covers import_graph_def, import_meta_graph, SavedModels and hub modules.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals, patching
from tpu_compat.graph.imported import flow, functions, references
from tpu_compat.graph.variable_uses import VariableNotes
from tpu_compat.types import Element, Graph, Op, Tensor, Variable


@contextlib.contextmanager
def fitted() -> Iterator[None]:
    """Imported variables become resource variables, as all of a model_fn's own are."""
    graph, imports = tf.get_default_graph(), _Imports()
    with (
        internals.graphs.intercept_imports(imports.import_graph),
        internals.graphs.intercept_meta_imports(imports.import_meta_graph),
        patching.intercepted(internals.ops, "get_from_proto_function", imports.collection_reader),
        patching.intercepted(tf.Graph, "get_tensor_by_name", imports.find_tensor),
        internals.graphs.tensor_arrays_by_handle(),
    ):
        yield
    _mark_control_flow(graph, imports.happened)


class _Imports:
    """What one model_fn has imported."""

    def __init__(self) -> None:
        self.happened = False
        self.reads: dict[Op, Tensor] = {}  # of each variable that was a reference variable
        self._added: list[Op] = []

    def import_graph(
        self, load: Callable[..., Any], graph_def: tf.GraphDef, **options: Any
    ) -> list[Element] | None:
        self.happened = True
        if not isinstance(graph_def, tf.GraphDef):
            return load(graph_def, **options)
        graph_def = functions.without_clashes(graph_def)
        if not references.has_references(graph_def):
            return load(graph_def, **options)
        replaced = {tf.compat.as_str(key).partition(":")[0] for key in options["input_map"] or ()}
        new = references.as_resources(graph_def, replaced)
        asked = options.pop("return_elements")
        names = [*new.reads, *new.added]
        found = load(new.graph_def, return_elements=[*names, *(asked or ())], **options)
        ops = dict(zip(names, found))
        self._added += [ops[name] for name in new.added]
        for name, read in new.reads.items():
            self.reads[ops[name]] = ops[read].outputs[0]
            VariableNotes.update(ops[name], stands_for_reference=True)
            internals.variables.name_resource(ops[name])
        return None if asked is None else list(map(self._value_of, found[len(names) :]))

    def import_meta_graph(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._added.clear()
        result = load(*args, **kwargs)
        for op in self._added:
            internals.graphs.join_context_of(op.inputs[0].op, op)
        return result

    def collection_reader(self, find: Callable[[str], Any], key: str) -> Any:
        read = find(key)
        if read is None or key not in internals.variables.COLLECTIONS:
            return read

        def read_variable(proto: Any, import_scope: str | None = None) -> Variable:
            name = internals.ops.prepend_name_scope(proto.variable_name, import_scope)
            op = tf.get_default_graph().as_graph_element(name).op
            if op in self.reads:
                suffix = self.reads[op].name.removeprefix(op.name)
                proto.snapshot_name = proto.variable_name.partition(":")[0] + suffix
                proto.is_resource = True
            return read(proto, import_scope=import_scope)

        return read_variable

    def find_tensor(self, find: Callable[..., Tensor], graph: Graph, name: str) -> Tensor:
        return self._value_of(find(graph, name))

    def _value_of(self, element: Element) -> Element | Variable:
        """Whoever asks for `w:0` wants to compute with it, or to train it, and not its handle."""
        if not isinstance(element, tf.Tensor) or element.op not in self.reads:
            return element
        known = (each for each in tf.global_variables() if each.op is element.op)
        return next(known, self.reads[element.op])


def _mark_control_flow(graph: Graph, imported: bool) -> None:
    """Only what tf.cond or tf.while_loop has built knows that it lies inside one."""
    ops, is_marked = graph.get_operations(), internals.graphs.in_tf1_control_flow
    if any(op.type == "Switch" and (imported or not is_marked(op)) for op in ops):
        structure = flow.Flow()
        structure.add(ops)
        for op in filter(structure.is_enclosed, ops):
            internals.graphs.mark_in_tf1_control_flow(op)
