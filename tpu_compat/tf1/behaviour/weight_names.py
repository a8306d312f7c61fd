"""Keras weights get the names that 1.15's checkpoints hold."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from tpu_compat import internals, patching
from tpu_compat.checkpoints import respelling
from tpu_compat.tf1.behaviour.mending import Mend
from tpu_compat.types import KerasModel, Nest, Variable

# How to get from a weight's name to the one that tf-keras gives it, for the checkpoints that hold
# that one: a step for each change to the scope in which it is being made, outermost first.
_undo: contextvars.ContextVar[tuple[Callable[[str], str], ...]] = contextvars.ContextVar(
    "undo", default=()
)
_default_names: dict[str, str] = {}  # 1.15's: tf-keras's, for the classes where they differ


@contextlib.contextmanager
def _undone_by(step: Callable[[str], str]) -> Iterator[None]:
    token = _undo.set((*_undo.get(), step))
    try:
        yield
    finally:
        _undo.reset(token)


def _default_name(convert: Callable[[str], str], name: str) -> str:
    """A capital before a digit began a word, so a ConvLSTM2D was `conv_lst_m2d`."""
    words = re.sub(r".[A-Z][a-z0-9]+", lambda word: f"{word[0][0]}_{word[0][1:]}", name)
    # Keras would part the words that are parted already once more.
    old, new = convert(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", words).lower()), convert(name)
    if old != new:
        _default_names[old] = new
    return old


def _build_rnn(build: Callable[..., None], layer: KerasModel, input_shape: Nest) -> None:
    """A cell's weights lie directly in the layer's scope: `lstm/kernel`."""
    cells = layer.cells if hasattr(layer, "cells") else [layer.cell]
    names = {getattr(cell, "name", None) for cell in cells}
    outer = tf.get_current_name_scope()

    def scope(enter: Callable[[str], Any], name: str) -> AbstractContextManager[object]:
        if name not in names or tf.get_current_name_scope() != outer:
            return enter(name)
        return _undone_by(functools.partial(_put_back, f"{outer}/".lstrip("/"), name))

    with patching.intercepted(internals.keras_backend, "name_scope", scope):
        build(layer, input_shape)


def _put_back(outer: str, cell: str, name: str) -> str:
    return f"{outer}{cell}/{name.removeprefix(outer)}" if name.startswith(outer) else name


def _build_in_place(build: Callable[..., None], layer: KerasModel, inputs: Nest) -> None:
    """A loop's body and a cond's branch were in its name scope. Today they start afresh."""
    graph, outer = tf.compat.v1.get_default_graph(), ""
    while not layer.built and getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
        outer = f"{graph.get_name_scope()}/{outer}".lstrip("/")
    inner = tf.get_current_name_scope()
    if not outer or inner.startswith(outer):
        return build(layer, inputs)
    with tf.name_scope(f"{outer}{inner}/"), _undone_by(lambda name: name.removeprefix(outer)):
        build(layer, inputs)


def _add_weight(add: Callable[..., Variable], /, *args: Any, **kwargs: Any) -> Variable:
    weight = add(*args, **kwargs)
    if isinstance(weight, tf.Variable) and internals.variables.is_in_tf1_graph(weight):
        name = weight.op.name
        asked_for = kwargs.get("name", args[1] if args[1:] else None)
        if _undo.get() and asked_for and re.search(rf"/{re.escape(asked_for)}_\d+$", name):
            name = name.rpartition("_")[0]  # `kernel_1` is a second cell's `kernel`
        for step in reversed(_undo.get()):
            name = step(name)
        for old, new in _default_names.items():
            name = re.sub(rf"(?<![^/_]){old}(?=(_\d+)?/)", new, name)
        respelling.note(weight, name)
    return weight


_LAYER = internals.old_keras.IN_GRAPH_MODE["keras.layers.Layer"]
MENDS = [
    Mend(internals.old_keras.SNAKE_CASE, _default_name),
    Mend("keras.layers.RNN.build", _build_rnn),
    Mend("keras.layers.StackedRNNCells.build", _build_rnn),
    Mend(internals.old_keras.MAYBE_BUILD, _build_in_place),
    Mend(f"{_LAYER}.add_weight", _add_weight),
]
