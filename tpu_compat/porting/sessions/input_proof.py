"""Holds a port's inputs.py, and the plan of its train.py, against the batches and runs of a recording."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat import patching
from tpu_compat.errors import brief
from tpu_compat.parity.judge.ledger import Ledger
from tpu_compat.parity.reference.input_conditions import ScriptConditions
from tpu_compat.parity.report import Stage
from tpu_compat.parity.sessions import recorder
from tpu_compat.parity.sessions.following import Message
from tpu_compat.parity.sessions.judge import judge_batch
from tpu_compat.parity.tolerance import Gap
from tpu_compat.porting.sessions.signatures import INFEED
from tpu_compat.types import Nest

_Batch = list[np.ndarray]


class _Enough(BaseException):
    """Ends a plan that has made as many calls as the recording has."""


class InputProof:
    """`scope` is that of the port's parity.py."""

    def __init__(self, scope: Mapping[str, Any], ledger: Ledger) -> None:
        self._scope, self._ledger = scope, ledger
        self._inputs: Mapping[int | str, str] = scope.get("INPUTS", {})
        self._functions = {name: getattr(scope["inputs"], name) for name in self._inputs.values()}
        self._open: dict[int | str, tuple[int, Iterator[Nest]]] = {}
        self._draws = False
        self._trial: Message = None
        # The method of each run that the plan should make, with its batches where they are known.
        self._calls: list[tuple[str, _Batch | None]] = []
        self._has_ended = False

    def hear(self, message: Message) -> None:
        if message["kind"] == "trial" and message["purpose"] == recorder.ORDINARY:
            self._trial = message
        elif message["kind"] == "run":
            trial, self._trial = self._trial, None
            if message["key"] in self._scope["RUNS"]:
                self._follow(message, trial)
        elif message["kind"] == "end":
            self._has_ended = message["has_ended"]

    def _dataset(self, name: str) -> tf.data.Dataset:
        conditions = ScriptConditions(shuffling=name not in self._scope.get("QUEUED", ()))
        with conditions.building():
            dataset = self._functions[name]()
        if conditions.shuffles and name in self._scope.get("QUEUED", ()):
            self._ledger.skip(f"the shuffles of {name}: the original's queues ran without theirs")
        self._draws |= bool(conditions.draws.inputs.built)
        return dataset

    def _next(self, key: int | str, starts: int) -> _Batch:
        if self._open.get(key, (0,))[0] != starts:
            self._open[key] = starts, iter(self._dataset(self._inputs[key]))
        return [each.numpy() for each in tf.nest.flatten(next(self._open[key][1]))]

    def _follow(self, message: Message, trial: Message) -> None:
        run, ledger, where = self._scope["RUNS"][message["key"]], self._ledger, message["where"]
        sources = [*message["sources"], *[(INFEED, 1)] * (INFEED in run["takes"])]
        if not all(each and each[0] in self._inputs for each in sources):
            return ledger.skip(f"the batches at {where}: the port has no input for them")
        ended = message.get("error", [""])[0] == "OutOfRangeError"
        for turn in range(run.get("times", 1)):
            try:
                own = [each for source in sources for each in self._next(*source)]
            except StopIteration:
                return (
                    None
                    if ended
                    else ledger.fail("inputs", where, "only the port's input has ended")
                )
            except tf.errors.OpError as error:
                return ledger.fail("inputs", where, f"the port's input fails with {brief(error)}")
            if ended and sources:
                return ledger.fail("inputs", where, "only the original's input has ended")
            # A pipeline that begins again has by then made a number of draws that its threads decide.
            is_known = trial and sources and not (self._draws and any(e[1] > 1 for e in sources))
            expected = None
            if is_known:
                pulled = trial["given"][len(trial["flags"]) :]
                expected = [
                    *pulled,
                    *itertools.chain(*trial["infeed"][turn] if trial["infeed"] else ()),
                ]
                judge_batch(ledger, where, expected, own)
            self._calls += [(run["method"], expected)] * ("error" not in message)
        return None

    def finish(self) -> None:
        """The plan drives a Trainer that only notes its calls."""
        train, ledger = self._scope["train"], self._ledger
        if not hasattr(train, "plan") or ledger.has_parted:
            return
        ledger.report.stages["calls"] = Stage()
        expected = [each for each in self._calls if each[0] in self._scope["PLANNED"]]
        made: list[str] = []

        def note(method: str, *batches: Nest) -> None:
            made.append(method)
            if len(made) > len(expected) or expected[len(made) - 1][0] != method:
                raise _Enough
            if (batch := expected[len(made) - 1][1]) is not None:
                own = [np.asarray(each) for each in tf.nest.flatten(batches)]
                judge_batch(ledger, f"call {len(made)} of the plan", batch, own)

        names = {each["method"] for each in self._scope["RUNS"].values()}
        trainer = types.SimpleNamespace(**{n: lambda *args, n=n: note(n, *args) for n in names})
        with contextlib.ExitStack() as stack:
            for name in self._inputs.values():
                fixed = functools.partial(self._dataset, name)
                stack.enter_context(patching.scoped(self._scope["inputs"], name, fixed))
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            stack.enter_context(contextlib.suppress(_Enough, tf.errors.OutOfRangeError))
            for _ in train.plan(trainer):
                pass
        wanted = [method for method, _ in expected]
        for at, pair in enumerate(
            itertools.zip_longest(wanted, made if self._has_ended else made[: len(wanted)])
        ):
            if pair[0] != pair[1]:
                detail = " against ".join(each or "nothing" for each in pair)
                return ledger.fail(
                    "calls", f"call {at + 1}", detail, "the plan is not the script's loop"
                )
            ledger.enter("calls", str(pair[0]), Gap(0, 0))
        return None
