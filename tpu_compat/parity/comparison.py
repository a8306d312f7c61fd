"""Takes the reference's messages, live or from a recording, and builds the report."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tpu_compat import scopes
from tpu_compat.errors import ComparisonError, PairingError
from tpu_compat.parity import conditions
from tpu_compat.parity.candidate import Candidate
from tpu_compat.parity.ledger import Ledger
from tpu_compat.parity.phase import Phase
from tpu_compat.parity.report import Report
from tpu_compat.parity.training_phase import TrainingPhase

_STAGE_OF = {"train": "forward", "eval": "metrics", "infer": "predictions"}


class Comparison:
    def __init__(
        self,
        make_candidate: Callable[[str], Candidate],
        mapping: Any = None,
        same_graph: bool = False,
    ) -> None:
        """`same_graph`: both sides build one model_fn, on one replica and without jit=True."""
        self._make_candidate = make_candidate
        self._mapping = mapping
        self._same_streams = same_graph
        self._ledger = Ledger(Report())
        self._phase: Phase | None = None
        self._phases = 0

    def __call__(self, message: Mapping[str, Any]) -> None:
        with scopes.eager():
            try:
                self._take(message)
            except PairingError as error:
                self._ledger.fail("variables", *error.finding)
            except Exception as error:
                # Once they have parted, or after the part that was asked for, a failure is a result.
                if self._phases <= 1 and self._ledger.report.first_difference is None:
                    raise
                self._give_up(message, error)

    def report(self) -> Report:
        report = self._ledger.report
        judged = ("loss", "update", "metrics", "predictions")
        if report.first_difference is None and not any(report.stages[s].compared for s in judged):
            why = "; ".join(report.not_compared) or "the input gave no batch"
            raise ComparisonError(f"Nothing could be compared: {why}.")
        return report

    def close(self) -> None:
        phase, self._phase = self._phase, None
        if phase is not None:
            phase.close()

    def _take(self, message: Mapping[str, Any]) -> None:
        kind, phase = message["kind"], self._phase
        if kind == "start":
            self._ledger.report.reference = f"legacy (TF {message['tensorflow']})"
            self._ledger.report.candidate = f"modern (TF {tf.__version__})"
            self._same_streams &= message["tensorflow"] == tf.__version__
        elif kind == "step" and phase:
            phase.step(message)
        elif kind == "result" and phase:
            phase.judge_metrics(message["metrics"])
        elif kind in ("phase", "skipped", "end"):
            self._finish_phase()
            if kind == "phase":
                self._begin_phase(message)
            elif kind == "skipped":
                stage = _STAGE_OF[message["mode"]]
                self._ledger.skip(
                    f"{stage}: the reference does not take this input ({message['why']})"
                )

    def _begin_phase(self, message: Mapping[str, Any]) -> None:
        self._mode = mode = message["mode"]
        self._phases += 1
        kind = TrainingPhase if mode == "train" else Phase
        settings = self._mapping, self._same_streams, self._phases == 1
        self._phase = kind(self._ledger, message, lambda: self._make_candidate(mode), *settings)

    def _finish_phase(self) -> None:
        if isinstance(self._phase, TrainingPhase):
            if not self._phase.steps and self._ledger.report.first_difference is None:
                raise ComparisonError("Nothing could be compared: the input gave no batch.")
            if self._phase.steps:
                self._phase.note_path()
            self._phase.judge_schedule()
        self.close()

    def _give_up(self, message: Mapping[str, Any], error: Exception) -> None:
        self.close()
        if self._ledger.report.first_difference is None:
            detail = f"the reference runs, and the candidate fails with {conditions.brief(error)}"
            self._ledger.fail(_STAGE_OF[self._mode], self._mode, detail)
        else:
            self._ledger.skip(
                f"the rest of {self._mode}: the candidate failed ({conditions.brief(error)})"
            )
