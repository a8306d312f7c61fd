"""Takes the reference's messages, live or from a recording, and builds the report."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import tensorflow as tf

from tpu_compat import scopes
from tpu_compat.errors import ComparisonError, PairingError, brief
from tpu_compat.parity.candidate.protocol import Candidate
from tpu_compat.parity.judge.ledger import Ledger
from tpu_compat.parity.judge.phase import Phase, Settings
from tpu_compat.parity.judge.training_phase import TrainingPhase
from tpu_compat.parity.reference.messages import Message
from tpu_compat.parity.report import Report

_STAGE_OF = {"train": "forward", "eval": "metrics", "infer": "predictions"}


class Comparison:
    """The sink that judges: it follows each phase of the reference with a fresh candidate."""

    def __init__(
        self,
        make_candidate: Callable[[str], Candidate],
        mapping: Mapping[str, str] | None = None,
        same_graph: bool = False,
    ) -> None:
        """`same_graph`: both sides build one model_fn, on one replica and without jit=True."""
        self._make_candidate = make_candidate
        self._mapping = mapping
        self._same_streams = same_graph
        self._ledger = Ledger(Report())
        self._phase: Phase | None = None
        self._phases = 0

    def __call__(self, message: Message) -> None:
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

    def _take(self, message: Message) -> None:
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

    def _begin_phase(self, message: Message) -> None:
        self._mode = mode = message["mode"]
        self._phases += 1
        kind = TrainingPhase if mode == "train" else Phase
        settings = Settings(self._mapping, self._same_streams, leading=self._phases == 1)
        self._phase = kind(self._ledger, message, lambda: self._make_candidate(mode), settings)

    def _finish_phase(self) -> None:
        if isinstance(self._phase, TrainingPhase):
            if not self._phase.steps and self._ledger.report.first_difference is None:
                raise ComparisonError("Nothing could be compared: the input gave no batch.")
            if self._phase.steps:
                self._phase.note_path()
            self._phase.judge_schedule()
        self.close()

    def _give_up(self, message: Message, error: Exception) -> None:
        self.close()
        if self._ledger.report.first_difference is None:
            detail = f"the reference runs, and the candidate fails with {brief(error)}"
            self._ledger.fail(_STAGE_OF[self._mode], self._mode, detail)
        else:
            self._ledger.skip(f"the rest of {self._mode}: the candidate failed ({brief(error)})")
