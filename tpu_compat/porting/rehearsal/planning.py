"""Makes a port's plan of a rehearsal's record."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import itertools
import os
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import internals, patching
from tpu_compat.capture.modes import ModelSource
from tpu_compat.checkpoints import counters, state
from tpu_compat.errors import ConversionError, abbreviate
from tpu_compat.internals import estimator_lib
from tpu_compat.options import whole_steps
from tpu_compat.porting import serving, structures
from tpu_compat.porting.ir.plan import Code, Invocation, invocation
from tpu_compat.porting.ir.shared import Unported
from tpu_compat.porting.rehearsal import hooks, rolling
from tpu_compat.porting.rehearsal.calls import MODES, Call, Rehearsal, Statement
from tpu_compat.porting.rehearsal.inputs import Input
from tpu_compat.scripts import Request
from tpu_compat.task.signatures import call_with_named
from tpu_compat.types import Estimator, EstimatorSpec, Nest, Params, RunConfig


class Original:
    """What is to be ported: a rehearsed script.

    Attributes:
      leading: its first training, or else its first call. The model is read from that one.
      checkpoint: where it starts, if not from initial values.
      source: the leading estimator, with an input_fn that suits each mode.
      inputs: the port's function for each mode of that input_fn.
      statements: its plan.
      turns: the place of each of the rehearsal's statements among the plan's calls.
    """

    def __init__(self, rehearsal: Rehearsal) -> None:
        assert rehearsal.stage
        self.rehearsal, calls = rehearsal, rehearsal.calls
        self.leading = leading = next((each for each in calls if each.kind == "train"), calls[0])
        self.checkpoint = rehearsal.stage.start
        own = leading.keywords.get("checkpoint")
        if isinstance(own, str):  # of a script that does not train
            self.checkpoint = own
            for each in calls:
                each.keywords = {
                    k: v for k, v in each.keywords.items() if (k, v) != ("checkpoint", own)
                }
        self._first = {MODES[each.kind]: each for each in reversed(calls) if each.input}
        leading.reach.restore()
        self._choose_inputs()
        self._files: dict[object, str] = {}
        self._shared_hooks = hooks.shared(each.hooks for each in calls if each.kind == "train")
        plan = self._rolled()
        self.statements, self.turns = plan.statements, plan.turns
        self._note_gaps()

    @property
    def hooks(self) -> list[Any]:
        return [*self.leading.hooks] if self.leading.kind == "train" else []

    @property
    def request(self) -> Request:
        """The leading call, as a command that stops there would get it."""
        leading = self.leading
        limits = {key: leading.keywords.get(key) for key in ("steps", "max_steps")}
        own = [each for each in leading.hooks if isinstance(each, tf.train.SessionRunHook)]
        given = {**limits, "hooks": own, "checkpoint_path": self.checkpoint}
        return Request(self.source.estimator, MODES[leading.kind], self.source.input_fn, given)

    def _choose_inputs(self) -> None:
        """A mode is read on its own call's input, where that has other features than the training's."""
        leading, lift = self.leading, self.rehearsal.inputs.of
        main = leading.input or lift(leading.source, "infer")
        self.inputs: dict[str, Input] = dict.fromkeys(("train", "eval", "infer"), main)
        own = {}
        for mode in ("eval", "infer"):
            call = self._first.get(mode)
            if call and call.input and _needs_its_own(call.input, main, mode):
                self.inputs[mode], own[mode] = call.input, call.source.input_fn
            elif "mode" in internals.function_utils.fn_args(leading.source.input_fn):
                with contextlib.suppress(Exception):  # the mode is then left out, with its error
                    if _needs_its_own(other := lift(leading.source, mode), main, mode):
                        self.inputs[mode] = other

        def input_fn(mode: str, params: Params, config: RunConfig) -> Nest:
            chosen = own.get(mode, leading.source.input_fn)
            return call_with_named(chosen, mode=mode, params=params, config=config)

        self.source = ModelSource(leading.source.estimator, input_fn) if own else leading.source

    @contextlib.contextmanager
    def as_at_its_calls(self) -> Iterator[None]:
        """Meanwhile, each mode is built with the flags and params that its first call had."""

        base = estimator_lib.estimator.Estimator
        build = base._call_model_fn

        def call(
            estimator: Estimator, features: Nest, labels: Nest, mode: str, config: RunConfig
        ) -> EstimatorSpec:
            if estimator is not self.source.estimator:
                return build(estimator, features, labels, mode, config)
            first = self._first.get(mode, self.leading)
            first.reach.restore()
            try:
                with patching.scoped(estimator, "_params", first.params):
                    return build(estimator, features, labels, mode, config)
            finally:
                self.leading.reach.restore()

        with patching.scoped(base, "_call_model_fn", call):
            yield

    def _rolled(self) -> rolling.Rolled:
        rehearsal, shared = self.rehearsal, self.rehearsal.shared
        placed = [(each.site, self._invocation(each)) for each in rehearsal.statements]
        loops = {site.loop: site for site, _ in placed if site.loop}
        cut_short = {placed[-1][0].loop} if rehearsal.was_cut_short else set()
        for level, test, ends_loop in rehearsal.source.conditions():
            text = textwrap.shorten(ast.unparse(test.test), 100)  # type: ignore[attr-defined]
            condition = f"`{text}` depends on a call's result"
            if not ends_loop:
                shared.gap(
                    Unported(level.where(test), f"{condition}, and decides which calls are made")
                )
                continue
            around = [
                loop
                for loop, site in loops.items()
                if any(e.scope is level.scope for e in site.levels)
            ]
            cut_short.update(around)
            shared.unported.append(
                Unported(level.where(test), f"{condition}. The port goes on regardless")
            )
        plan = rolling.rolled(placed, {each for each in cut_short if each})
        endless = (each.site.loop for each in rehearsal.calls if each.has_unknown_end)
        doubts = dict.fromkeys(
            plan.seen_once, "this loop was left in its first pass, so the later ones were not seen"
        ) | dict.fromkeys(
            [*plan.unknown, *filter(None, endless)], "the number of this loop's passes is not known"
        )
        for loop, what in doubts.items():
            level = next(each for each in loops[loop].levels if loop in each.path)
            shared.gap(Unported(level.where(loop), what))
        return plan

    def _invocation(self, statement: Statement) -> Invocation:
        first, *later = statement.calls
        if statement.eval_spec is None or first.kind != "train" or not later:
            made = invocation(first.kind, Code(first.function), **self._keywords(first))
        else:
            spec, shared = statement.eval_spec, self.rehearsal.shared
            made = invocation(
                "train_and_evaluate",
                Code(first.function),
                Code(later[0].function),
                **self._keywords(first),
                eval_steps=whole_steps(spec.steps),
                name=spec.name,
                throttle_secs=spec.throttle_secs,
                exporters=[
                    serving.exporter_of(each, receiver, shared)
                    for each, receiver in statement.exporters
                ],
            )
        for call in statement.calls:
            if refusal := (call.input or call.receiver).refusal:  # type: ignore[union-attr]
                why = Unported(call.site.where, f"this {call.kind} is not ported: {refusal}")
                return dataclasses.replace(made, missing=str(why))
        return made

    def _keywords(self, call: Call) -> dict[str, Any]:
        if call.kind == "train":
            return {**call.keywords, "hooks": hooks.stopping(call.hooks, self._shared_hooks)}
        if call.kind != "predict" or not call.input:
            return call.keywords
        key = call.function, repr(call.keywords)
        file = self._files.setdefault(
            key, f"predictions_{len(self._files) + 1}.jsonl" * bool(self._files)
        )
        adapter = call.input.pipeline and structures.adapter(
            call.input.features, self.inputs["infer"].features
        )
        prepare = Code(f"lambda features: {adapter}") if adapter else None
        return {**call.keywords, "rows": call.taken, "file": file or None, "prepare": prepare}

    def _note_gaps(self) -> None:
        shared, calls = self.rehearsal.shared, self.rehearsal.calls
        seen = {(type(hook), call.kind): hook for call in calls for hook in call.hooks}
        for (_, kind), hook in seen.items():
            hooks.note_unported([hook], shared, kind == "train")
        trainings = [each for each in calls if each.kind == "train"]
        for earlier, later in itertools.pairwise(trainings[:2]):
            if earlier.outcome and later.outcome and later.hooks:
                if changed := _changed(earlier.outcome.end, later.outcome.start):
                    what = f"a hook sets {abbreviate(changed, 3)} anew at each training, and the port does so once"
                    shared.gap(Unported(later.site.where, what))
        specs = (each.outcome.spec for each in trainings if each.outcome and each.outcome.spec)
        if hooks.shared(map(hooks.of_spec, specs)):
            what = "the model_fn gives every training one stopping hook, and the port gives each its own"
            shared.gap(Unported(self.leading.site.where, what))
        shared.unported += self.rehearsal.source.around()

    def require_leading_input(self) -> None:
        refusal: ConversionError | None = self.inputs["train"].refusal
        if refusal:
            raise refusal


def _needs_its_own(own: Input, main: Input, mode: str) -> bool:
    if own.refusal or main.refusal or not structures.is_alike(own.features, main.features):
        return False
    forms = [
        structures.form_of([each.features, each.labels if mode == "eval" else None])
        for each in (own, main)
    ]
    return forms[0] != forms[1]


def _changed(before: str | None, after: str | None) -> list[str]:
    """The variables in which two checkpoints differ, but for those that count steps."""
    if not before or not after or not os.path.exists(f"{before}.index"):
        return []
    names = [
        n for n in state.shapes(before) if not counters.is_counter(n) and n in state.shapes(after)
    ]
    return [
        n
        for n in names
        if not np.array_equal(state.read(before, [n])[n], state.read(after, [n])[n])
    ]
