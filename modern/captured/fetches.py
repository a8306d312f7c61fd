"""Decides when, in a call, each thing that a hook or a summary asks for is computed."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from typing import NamedTuple

import tensorflow as tf

from tpu_compat import internals, log
from tpu_compat.graph import walk
from tpu_compat.graph.captured import CapturedGraph
from tpu_compat.modern.replay.random_streams import hidden_streams
from tpu_compat.types import Element, Op, Tensor


class FetchPlan(NamedTuple):
    """A call's fetches, split in two."""

    before_step: list[Element]  # they only read variables
    in_step: list[Element]  # they need the batch, or have an effect


class FetchPlanner:
    """Remembers its plans, since a hook asks for the same again and again."""

    def __init__(self, captured: CapturedGraph, step: Sequence[Op]) -> None:
        self._inputs = captured.inputs.tensors
        self._input_names = {tensor.name for tensor in self._inputs}
        self._step = set(step)
        self._plans: dict[tuple[tuple[str, ...], ...], FetchPlan] = {}
        # A seeded op inside a loop keeps its stream in its kernel, and each trace has its own.
        self._hidden_streams = hidden_streams(step)
        self._kept: dict[str, Element] = {}
        self._fetch_sets: set[tuple[str, ...]] = set()

    @property
    def needs_one_trace(self) -> bool:
        return bool(self._hidden_streams)

    def plan(self, extras: Sequence[Element], fed: Collection[str]) -> FetchPlan:
        key = (tuple(extra.name for extra in extras), tuple(fed))
        if key not in self._plans:
            plan = FetchPlan([], [])
            for extra in extras:
                order = walk.ancestors([extra], {*fed, *self._input_names})
                in_step = walk.uses(order, [extra], self._inputs) or any(map(_has_effect, order))
                (plan.in_step if in_step else plan.before_step).append(extra)
            self._plans[key] = plan
        plan = self._plans[key]
        if self.needs_one_trace:
            return plan._replace(in_step=self._with_earlier_fetches(plan.in_step))
        return plan

    def _with_earlier_fetches(self, extras: list[Element]) -> list[Element]:
        """Keep fetching what was fetched once, so that the step is not traced a second time."""
        for extra in extras:
            if extra.name not in self._kept:
                order = walk.ancestors([extra], self._input_names, self._step)
                if not any(map(_has_effect, order)):
                    self._kept[extra.name] = extra
        wanted = [*self._kept.values(), *(e for e in extras if e.name not in self._kept)]
        self._fetch_sets.add(tuple(extra.name for extra in wanted))
        if len(self._fetch_sets) > 1:
            log.once(
                f"a hook fetches something new in mid-run, so the seeded draws of {self._hidden_streams[0].name} "
                "start again, and from here on differ from the legacy backend's.",
                logging.WARNING,
            )
        return wanted


def by_name(elements: Sequence[Element], values: Sequence[Tensor]) -> dict[str, Tensor]:
    """`values` has one for each tensor among `elements`, and none for an op."""
    return dict(zip((e.name for e in elements if not isinstance(e, tf.Operation)), values))


def _has_effect(op: Op) -> bool:
    """Whether running `op` outside the step could change anything, or draw another number."""
    if not internals.graphs.is_stateful(op) or op.type in (
        "VarHandleOp",
        "ReadVariableOp",
        "VarIsInitializedOp",
    ):
        return False
    inner = {node.op for node in walk.inner_nodes(op)}
    return not inner or not inner <= {"ReadVariableOp", "Identity", "Const"}
