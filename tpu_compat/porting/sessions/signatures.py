"""Decides what each run's method takes and gives, and what these are called."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat.parity.sessions import runs
from tpu_compat.porting.ir import naming
from tpu_compat.porting.ir.shared import SharedState
from tpu_compat.porting.sessions import wording
from tpu_compat.porting.sessions.watching import Seen, SeenRun
from tpu_compat.porting.sessions.wording import Wording
from tpu_compat.porting.tracing.records import key_of
from tpu_compat.types import Nest, Tensor

INFEED = "shards"  # the parameter for what the host puts into a TPU's infeed
NAMELESS = "value"


@dataclasses.dataclass
class Signature:
    """How a method stands for a run. A number is a place among the run's values or its fetches."""

    takes: dict[str, Nest]
    gives: Nest  # it may also have a dict of tags, for a summary
    kept: list[bool] | None  # of the names that the statement unpacks into, those that stay
    texts: dict[str, str | None]  # the script's own expression for each parameter
    pulls: list[str]  # the parameters that take a batch
    fixed: dict[str, bool]  # the switches that it was fed
    times: int = 1  # how often the method is called for one run
    method: str = ""


class Signatures:
    """Of one script."""

    def __init__(self, seen: Seen, shared: SharedState) -> None:
        self._seen, self._shared = seen, shared

    def _short(self, variable: str) -> str:
        return naming.snake(self._shared.variables[variable].telling_name.rpartition("/")[2])

    def name_of(self, tensor: Tensor) -> str:
        names = [
            name for _, name in self._seen.tracer.trace.names.get(key_of(tensor), ()) if name != "_"
        ]
        given = tensor.op.name.rpartition("/")[2] if "Placeholder" in tensor.op.type else ""
        own = NAMELESS if given.startswith("Placeholder") else given or NAMELESS
        return naming.snake(names[0] if names else own)

    def of_run(self, seen: SeenRun) -> Signature:
        run, words = seen.run, Wording(seen.line)
        signature = Signature({}, None, None, {}, [], {})
        places = {tensor.name: at for at, tensor in enumerate([*run.feeds, *run.pulled])}

        def take(wish: str, tensors: Nest, text: str | None) -> str:
            name = naming.fresh(wish, [*self._shared.reserved, *signature.takes])
            signature.takes[name] = _plain(tensors, lambda each: places[each.name])
            signature.texts[name] = text
            return name

        for index, key in enumerate(run.request.feed_dict):
            tensors = _plain(key, functools.partial(_tensors_of, run.graph))
            first, *others = leaves = tf.nest.flatten(tensors)
            variable = run.variable_at(first)
            wish = self._short(variable) if variable else self.name_of(first)
            if not others and (flag := seen.trial["flags"][places[first.name]]) is not None:
                signature.fixed[wish] = flag
            elif any(map(run.uses, leaves)):
                is_load = not words.call and len(run.writes) == 1
                text = words.assigned_text() if is_load else words.fed_text(index)
                wish = "value" if is_load else (others and words.fed_name(index)) or wish
                take(wish, tensors, text)
        for tensor in run.constants:
            take("value", tensor, words.assigned_text())
        for op in run.pulls:
            signature.pulls.append(
                take("batch", self._seen.batches.get(op, tuple(op.outputs)), None)
            )
        for each in self._seen.devices.among(run.ops):
            signature.times = each.times
            if each.infeed:
                signature.takes[INFEED] = INFEED
                signature.pulls.append(INFEED)
        self._choose_results(seen, words, signature)
        return signature

    def _choose_results(self, seen: SeenRun, words: Wording, signature: Signature) -> None:
        run = seen.run

        def result(at: int) -> Nest:
            element = run.fetches[at]
            if runs.is_summary(element):
                return {tag: tag for tag in run.scalars([element]) if tag in seen.trial["scalars"]}
            is_unwanted = words.discards and run.waits_for_a_write(element)
            return None if isinstance(element, tf.Operation) or is_unwanted else at

        def is_empty(part: Nest) -> bool:
            return not isinstance(part, dict) and all(e is None for e in tf.nest.flatten(part))

        whole = _plain(run.request.like_fetches(range(len(run.fetches))), result)
        if isinstance(whole, tuple) and (words.discards or words.unpacks(len(whole))):
            signature.kept = [not is_empty(each) for each in whole]
            parts = tuple(each for each in whole if not is_empty(each))
            whole = parts[0] if len(parts) == 1 else parts or None
        signature.gives = None if is_empty(whole) and words.discards else whole

    def purpose(self, seen: SeenRun) -> wording.Purpose:
        run, names = seen.run, Wording(seen.line).fetch_names()
        places = run.request.like_fetches(range(len(run.fetches)))
        items = places if len(names) > 1 and isinstance(places, list | tuple) else [places]
        firsts = [
            (n, run.fetches[at]) for n, e in zip(names, items) for at in tf.nest.flatten(e)[:1]
        ]
        acting = [
            name
            for name, each in firsts
            if isinstance(each, tf.Operation)
            and each not in run.set_up
            or run.writes
            and not run.trains
            and run.waits_for_a_write(each)
        ]
        effect = next(filter(None, acting), "")
        if run.writes and not (effect or run.trains):
            written = self._short(run.writes[0]) if len(run.writes) == 1 else "variables"
            effect = f"set_{written}"
        tensors = [(name, each) for name, each in firsts if isinstance(each, tf.Tensor)]
        result = next((name for name, _ in tensors if name), "")
        if not result and tensors:
            variable = run.variable_at(tensors[0][1])
            result = self._short(variable) if variable else self.name_of(tensors[0][1])
        return wording.Purpose(seen.line, seen.trains, effect, result)


def _tensors_of(graph: Any, key: Any) -> Nest:
    """Of one key of a feed_dict."""
    if isinstance(key, tf.SparseTensor):
        return key.indices, key.values, key.dense_shape
    return graph.as_graph_element(key)


def _plain(structure: Nest, leaf: Callable[[Any], Nest]) -> Nest:
    """In tuples and dicts alone, since a port knows none of the script's classes."""
    if isinstance(structure, Mapping):
        return {key: _plain(each, leaf) for key, each in structure.items()}
    if isinstance(structure, list | tuple):
        return tuple(_plain(each, leaf) for each in structure)
    return None if structure is None else leaf(structure)
