"""Takes a script's Estimator calls: notes each, and makes the first few of a kind, cut short."""

from __future__ import annotations

import ast
import collections
import contextlib
import functools
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import devices, patching, scripts
from tpu_compat.capture.modes import ModelSource
from tpu_compat.capture.notes import EstimatorNotes
from tpu_compat.checkpoints import state
from tpu_compat.internals import estimator_lib
from tpu_compat.keeping import guard
from tpu_compat.launch.script import require_params
from tpu_compat.options import check_length, whole_steps
from tpu_compat.parity.reference import determinism, recorder
from tpu_compat.porting import capturing, serving
from tpu_compat.porting.ir.shared import Unported
from tpu_compat.porting.rehearsal import hooks, short_calls
from tpu_compat.porting.rehearsal.calls import MODES, Call, Rehearsal, Statement
from tpu_compat.porting.rehearsal.inputs import MOST_INPUTS
from tpu_compat.porting.rehearsal.reach import Reach
from tpu_compat.porting.rehearsal.short_calls import BATCHES, Outcome
from tpu_compat.porting.rehearsal.stage import Stage
from tpu_compat.porting.tracing.tracer import is_projects
from tpu_compat.task.requests import serving_input
from tpu_compat.types import Estimator, Hook, InputFn, Listener, Nest, StrPath

MOST_CALLS, _MOST_WAITS = 2000, 200
# How many calls of one kind and input are really made. A second one shows state that is left over.
_REAL = {"train": 2, "evaluate": 2, "predict": 1, "export": 1}


class Enough(BaseException):
    """Ends the script. It is no Exception, so that the script's own handlers let it pass."""


class StandIn:
    """It fills in the `rehearsal`. `passed` has the kinds of the calls before its plan begins."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        self._run = rehearsal
        self.passed: list[str] = []
        self.together: Statement | None = None  # the train_and_evaluate that is being made
        self.is_busy = False  # with a call, whose own inner calls are left alone
        self._made: collections.Counter[str] = collections.Counter()
        self._models: dict[object, object] = {}  # a digest of the step, by what the model_fn saw
        self._last_steps: dict[Hook, int] = {}  # a StopAtStepHook counts from its first training
        self._waits = 0

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        base = estimator_lib.estimator.Estimator
        handlers: list[tuple[object, str, Callable[..., Any]]] = [
            (base, "train", self._train),
            (base, "evaluate", self._evaluate),
            (base, "predict", self._predict),
            (base, "_export_all_saved_models", self._export),
            (estimator_lib.training._TrainingExecutor, "run", self._train_and_evaluate),
            (time, "sleep", self._sleep),
        ]

        def in_place_of(own: Callable[..., Any], handler: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(own)
            def either(*args: Any, **kwargs: Any) -> Any:
                return own(*args, **kwargs) if self.is_busy else handler(own, *args, **kwargs)

            return either

        def read_state(read: Callable[..., Any], *args: Any) -> Any:
            return self._run.stage.read_state(read, *args) if self._run.stage else read(*args)

        with contextlib.ExitStack() as stack:
            for owner, name, handler in handlers:
                stack.enter_context(
                    patching.scoped(owner, name, in_place_of(getattr(owner, name), handler))
                )
            stack.enter_context(patching.intercepted(state, "poll_state", read_state))
            yield

    def _sleep(self, sleep: Callable[[float], None], seconds: float) -> None:
        caller = sys._getframe(2).f_globals
        if not self._run.calls or not (
            is_projects(caller) or caller["__name__"].endswith("checkpoint_utils")
        ):
            return sleep(seconds)
        self._waits += 1
        if self._waits > _MOST_WAITS:
            self._run.shared.gap(
                Unported("", "the script waits, as for new checkpoints, and the port does not")
            )
            raise Enough("it keeps waiting")

    def _busy(self) -> contextlib.AbstractContextManager[None]:
        return patching.scoped(self, "is_busy", True)

    def _begin(
        self, kind: str, estimator: Estimator, input_fn: InputFn, checkpoint: StrPath | None = None
    ) -> Call | None:
        """None for a call that is passed over."""
        directions, site = (
            self._run.directions,
            self.together.site if self.together else self._run.source.site(kind),
        )
        if not self._run.stage and directions.at not in (None, kind):
            self.passed.append(kind)
            if len(self.passed) > MOST_CALLS:
                raise Enough("it does not end")
            return None
        if len(self._run.statements) >= MOST_CALLS or len(self._run.inputs.by_name) > MOST_INPUTS:
            raise Enough(f"it makes over {MOST_CALLS} calls, or has over {MOST_INPUTS} inputs")
        if directions.params:
            require_params(estimator, input_fn)
            scripts.add_params(estimator, directions.params)
        if not self._run.stage:
            guard.script_has_stopped(estimator.model_dir)
            if config := estimator.config.session_config:
                devices.configure(
                    config
                )  # its CPU devices cannot be added after the first operation
            given = directions.checkpoint
            start = state.locate(given) if given else state.trained(estimator.model_dir)
            self._run.stage = Stage(
                os.path.join(self._run.folder, "run"),
                estimator.model_dir,
                start,
                directions.results is not None,
            )
        if not (self._run.stage.is_for(estimator.model_dir) or checkpoint):
            self._run.shared.gap(
                Unported(site.where, f"this {kind} is of another model_dir, and is not ported")
            )
            return None
        if kind == "train" and "://" not in os.fspath(estimator.model_dir):
            os.makedirs(
                estimator.model_dir, exist_ok=True
            )  # the script may write its results there
        model_fn = EstimatorNotes.of(estimator).model_fn or estimator._model_fn
        self._waits = 0
        return Call(
            kind,
            ModelSource(estimator, input_fn),
            site,
            Reach(model_fn, estimator._params),
            estimator._params,
        )

    def _record(self, call: Call) -> None:
        if not self.together:
            self._run.statements.append(Statement(call.site))
        self._run.statements[-1].calls.append(call)

    def _is_real(self, call: Call) -> bool:
        self._made[call.function] += 1
        return (
            self._run.directions.results is None and self._made[call.function] <= _REAL[call.kind]
        )

    def _take_input(self, call: Call, given: Sequence[Hook] | None) -> None:
        call.hooks = [*(given or ())]
        with self._busy():
            call.input = self._run.inputs.of(call.source, MODES[call.kind], call.hooks)

    def _checkpoint(self, call: Call, given: StrPath | None) -> str | None:
        """The one that the call uses. It gets a keyword for one that is not the newest."""
        assert self._run.stage
        has_trained = any(each.kind == "train" for each in self._run.calls)
        if not given or (self._run.directions.checkpoint and not has_trained):
            return None
        prefix = state.locate(given)
        step = self._run.stage.step_of(prefix)
        if step is None:
            call.keywords["checkpoint"] = prefix if "://" in prefix else os.path.abspath(prefix)
        elif step != self._run.stage.step:
            call.keywords["checkpoint"] = step
            if step == 0:
                what = "this call takes the checkpoint of step 0, which the port does not write"
                self._run.shared.gap(Unported(call.site.where, what))
        return self._run.stage.behind(prefix)

    @contextlib.contextmanager
    def _really(
        self, call: Call, checkpoint: str | None = None, planned: int | None = None
    ) -> Iterator[list[Hook]]:
        assert self._run.stage
        estimator, input_fn, mode = call.source.estimator, call.source.input_fn, MODES[call.kind]
        call.outcome = Outcome(checkpoint or self._run.stage.newest())
        prefix = os.path.join(self._run.stage.folder, f"call-{len(self._run.calls)}")
        with self._busy():
            if self._made[call.function] == 1:
                call.survey = recorder.survey(
                    estimator, input_fn, mode, planned or determinism.LONG_RUN, call.hooks
                )
            with short_calls.conditions(
                estimator, call.hooks, call.outcome, prefix, mode == "train"
            ) as given:
                yield given

    def _train(
        self,
        train: Callable[..., Estimator],
        estimator: Estimator,
        input_fn: InputFn,
        hooks: Sequence[Hook] | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Sequence[Listener] | None = None,
    ) -> Estimator:
        check_length(steps, max_steps)
        if not (call := self._begin("train", estimator, input_fn)):
            return estimator
        assert self._run.stage
        self._take_input(call, hooks)
        self._require_same_model(call)
        call.keywords.update(steps=whole_steps(steps), max_steps=whole_steps(max_steps))
        now, end = self._run.stage.step, self._end_of(call, self._run.stage.step)
        if self._is_real(call):
            # One that has nothing left to do takes its steps all the same, which are then dropped.
            limit = end if end and end > now else None
            with self._really(call, planned=limit and limit - now) as given:
                train(estimator, input_fn, given, None, limit)
            assert call.outcome
            call.outcome.max_steps, self._run.results["weights"] = limit, call.outcome.end
        if isinstance(call.site.loop, ast.While):
            end = self._where_input_ends(call, now, end)
        if end is None or end > now:
            reached = state.global_step(call.outcome.end) if call.outcome else now + BATCHES
            weights = (
                call.outcome.end
                if call.outcome
                else self._run.stage.weights or self._run.results["weights"]
            )
            self._run.stage.advance(
                max(end or 0, reached if call.outcome or not end else 0), weights
            )
            self._run.stage.show(now, estimator.config, is_real=bool(call.outcome))
        call.hooks = [*call.hooks, *(saving_listeners or ())]
        self._record(call)
        return estimator

    def _end_of(self, call: Call, now: int) -> int | None:
        """The global step at which the whole training would end, unless its input does so first."""
        end = now + steps if (steps := call.keywords["steps"]) else call.keywords["max_steps"]
        for hook in call.hooks if end is None or end > now else ():
            for stop in hooks.stopping([hook]):
                last = stop.keywords.get("last_step")
                if count := stop.keywords.get("num_steps"):
                    last = self._last_steps.setdefault(hook, now + count)
                if last is not None:  # a hook is first asked after a step
                    end = max(now + 1, min(last, end or last))
        return end

    def _where_input_ends(self, call: Call, now: int, end: int | None) -> int | None:
        """A `while` loop may go by the global step, which a short input keeps below the call's limit."""
        most = min(end - now if end else short_calls.MOST_COUNTED, short_calls.MOST_COUNTED)
        key = f"{call.function} in {most} steps"
        if most > 0 and key not in self._run.results:
            with self._busy():
                source = call.source
                count = short_calls.batches_in(source.estimator, source.input_fn, call.hooks, most)
            self._run.results[key] = count
        if most > 0 and self._run.results[key] < most:
            return now + self._run.results[key]
        call.has_unknown_end = end is None
        return end

    def _require_same_model(self, call: Call) -> None:
        """The port has one training step, and a script may change a rate or its params between calls."""
        first = next((each for each in self._run.calls if each.kind == "train"), None)
        if first is None or call.reach.key in (first.reach.key, *self._models):
            return
        with self._busy():
            if first.reach.key not in self._models:
                first.reach.restore()
                with patching.scoped(first.source.estimator, "_params", first.params):
                    self._models[first.reach.key] = capturing.step_digest(
                        first.source.estimator, call.source.input_fn
                    )
                call.reach.restore()
            self._models[call.reach.key] = capturing.step_digest(
                call.source.estimator, call.source.input_fn
            )
        if self._models[call.reach.key] != self._models[first.reach.key]:
            what = "a later training builds another step than the first, which alone is ported"
            self._run.shared.gap(Unported(call.site.where, what))

    def _evaluate(
        self,
        evaluate: Callable[..., dict[str, Any]],
        estimator: Estimator,
        input_fn: InputFn,
        steps: int | None = None,
        hooks: Sequence[Hook] | None = None,
        checkpoint_path: StrPath | None = None,
        name: str | None = None,
    ) -> dict[str, Any]:
        if not (call := self._begin("evaluate", estimator, input_fn, checkpoint_path)):
            return collections.defaultdict(int)
        assert self._run.stage
        self._take_input(call, hooks)
        steps = whole_steps(steps)
        call.keywords.update(steps=steps, name=name)
        checkpoint = self._checkpoint(call, checkpoint_path)
        if self._is_real(call):
            with self._really(call, checkpoint, steps) as given:
                metrics = evaluate(
                    estimator, input_fn, min(steps or BATCHES, BATCHES), given, checkpoint, name
                )
            assert call.outcome
            call.outcome.result = self._run.results[call.function] = metrics
        self._record(call)
        step = call.keywords.get("checkpoint", self._run.stage.step)
        step = state.global_step(step) if isinstance(step, str) else step
        return {**self._run.results[call.function], "global_step": np.int64(step)}

    def _predict(
        self,
        predict: Callable[..., Any],
        estimator: Estimator,
        input_fn: InputFn,
        predict_keys: Sequence[str] | None = None,
        hooks: Sequence[Hook] | None = None,
        checkpoint_path: StrPath | None = None,
        yield_single_examples: bool = True,
    ) -> Iterator[Nest]:
        """After the few real batches, the last row stands for the rest, since scripts count them."""
        if not (call := self._begin("predict", estimator, input_fn, checkpoint_path)):
            return
        self._take_input(call, hooks)
        call.keywords["keys"] = [*predict_keys] if predict_keys else None
        checkpoint = self._checkpoint(call, checkpoint_path)
        if self._is_real(call):
            with self._really(call, checkpoint) as given:
                batches = predict(estimator, input_fn, predict_keys, given, checkpoint, False)
                with short_calls.abandoning(estimator), contextlib.closing(batches):
                    first = [*itertools.islice(batches, BATCHES)]
            assert call.outcome
            call.outcome.result = self._run.results[call.function] = first
        self._record(call)
        first = self._run.results[call.function]
        items = [row for batch in first for row in _rows(batch)] if yield_single_examples else first
        sizes = [1 if yield_single_examples else len(_rows(each)) for each in items]

        @functools.cache
        def total() -> int:
            with self._busy():
                return (
                    len(items)
                    if len(first) < BATCHES
                    else short_calls.rows_in(estimator, input_fn, not yield_single_examples)
                )

        for at in itertools.count():
            if at >= len(items) and at >= total():
                break
            is_last = at + 1 >= len(items) and at + 1 >= total()
            call.taken = None if is_last else (call.taken or 0) + sizes[min(at, len(items) - 1)]
            yield items[min(at, len(items) - 1)]

    def _export(
        self,
        export: Callable[..., bytes],
        estimator: Estimator,
        export_dir_base: StrPath,
        input_receiver_fn_map: Mapping[str, Callable[[], Any]],
        assets_extra: Mapping[str, str] | None = None,
        as_text: bool = False,
        checkpoint_path: StrPath | None = None,
        **more: Any,
    ) -> bytes:
        receiver_fn = input_receiver_fn_map.get("infer")
        if receiver_fn is None or len(input_receiver_fn_map) > 1:
            self._run.shared.gap(
                Unported(
                    self._run.source.site("export").where, "only an export for serving is ported"
                )
            )
        made_up = receiver_fn and serving_input(estimator, receiver_fn)
        if not made_up or not (call := self._begin("export", estimator, made_up, checkpoint_path)):
            return os.fsencode(export_dir_base)
        assert self._run.stage and receiver_fn
        call.receiver = self._receiver(receiver_fn, assets_extra)
        checkpoint = self._checkpoint(call, checkpoint_path)
        if self._is_real(call):
            call.outcome = Outcome(checkpoint or self._run.stage.newest())
            # A TPUEstimator tells an export by this, and we have called input_fns by themselves.
            estimator._is_input_fn_invoked = None
            with self._busy(), short_calls.on_legacy(estimator, self._run.stage.folder):
                base = os.path.join(self._run.folder, call.receiver.name)
                path = export(
                    estimator, base, {"infer": receiver_fn}, assets_extra, False, checkpoint, **more
                )
            call.outcome.result = self._run.results[call.function] = os.fsdecode(path)
        self._record(call)
        return os.fsencode(self._run.results[call.function])

    def _receiver(
        self, receiver_fn: Callable[[], Any], assets_extra: Mapping[str, str] | None
    ) -> serving.Receiver:
        key = Reach(receiver_fn, assets_extra).key
        if key not in self._run.receivers:
            name = "signatures" + f"_{len(self._run.receivers) + 1}" * bool(self._run.receivers)
            self._run.receivers[key] = serving.lift_receiver(
                name, receiver_fn, assets_extra, self._run.shared
            )
        return self._run.receivers[key]

    def _train_and_evaluate(self, run: object, executor: Any) -> tuple[Any, list[bytes]]:
        estimator, first, then = executor._estimator, executor._train_spec, executor._eval_spec
        statement = Statement(self._run.source.site("evaluate"), eval_spec=then)
        self._run.statements.append(statement)
        exports = []
        with patching.scoped(self, "together", statement):
            estimator.train(
                first.input_fn, [*first.hooks], None, first.max_steps, [*first.saving_listeners]
            )
            metrics = estimator.evaluate(then.input_fn, then.steps, then.hooks, None, then.name)
            for exporter in then.exporters:
                if not serving.is_stock_exporter(exporter):
                    what = f"the exporter {type(exporter).__name__} is not ported"
                    self._run.shared.gap(Unported(statement.site.where, what))
                    continue
                receiver_fn, assets = serving.parts_of(exporter)
                statement.exporters.append((exporter, self._receiver(receiver_fn, assets)))
                if first.max_steps or type(exporter).__name__ != "FinalExporter":
                    exports.append(
                        estimator.export_saved_model(estimator.model_dir, receiver_fn, assets)
                    )
        return metrics, exports


def _rows(batch: Nest) -> list[Nest]:
    columns = map(np.atleast_1d, tf.nest.flatten(batch))
    return [tf.nest.pack_sequence_as(batch, [*row]) for row in zip(*columns)]
