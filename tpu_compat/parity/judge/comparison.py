"""Takes the reference's messages, live or from a recording, and builds the report."""

from __future__ import annotations

import re
import time
from collections.abc import Callable

import tensorflow as tf

from tpu_compat import log, scopes
from tpu_compat.checkpoints.mappings import WeightMapping
from tpu_compat.errors import ComparisonError, PairingError, brief
from tpu_compat.parity import arrays
from tpu_compat.parity.candidate.protocol import Candidate
from tpu_compat.parity.judge.beyond import Served
from tpu_compat.parity.judge.ledger import Ledger
from tpu_compat.parity.judge.phase import Phase, Settings
from tpu_compat.parity.judge.training_phase import TrainingPhase
from tpu_compat.parity.reference.messages import Message
from tpu_compat.parity.report import Report

_STAGE_OF = {"train": "forward", "eval": "metrics", "infer": "predictions"}
_LABEL_OF = {"eval": "EVAL", "infer": "PREDICT"}
_ACTIVITY_OF = {"train": "training", "eval": "evaluation", "infer": "prediction"}
_SECONDS_BETWEEN_LINES = 10
# The first TensorFlow without Estimator. From it on, the reference runs on our legacy backend.
_CURRENT = (2, 16)


class Comparison:
    """The sink that judges: it follows each phase of the reference with a fresh candidate."""

    def __init__(
        self,
        make_candidate: Callable[[str], Candidate],
        mapping: WeightMapping | None = None,
        same_graph: bool = False,
        is_port: bool = False,
    ) -> None:
        """`same_graph`: both sides build one model_fn, on one replica and without jit=True."""
        self._make_candidate = make_candidate
        self._mapping = mapping
        self._same_streams, self._is_port = same_graph, is_port
        self._served: Served | None = None
        self._ledger = Ledger(Report())
        self._phase: Phase | None = None
        self._modes: list[str] = []
        self._said_at = 0.0

    def __call__(self, message: Message) -> None:
        with scopes.eager():
            try:
                self._take(message)
            except PairingError as error:
                self._ledger.fail("variables", *error.finding)
            except Exception as error:
                # Once they have parted, or after the part that was asked for, a failure is a result.
                if len(self._modes) <= 1 and self._ledger.report.first_difference is None:
                    raise
                self._give_up(message, error)

    def report(self) -> Report:
        report = self._ledger.report
        judged = ("loss", "update", "metrics", "predictions")
        if report.first_difference is None and not any(report.stages[s].compared for s in judged):
            why = "; ".join(report.not_compared) or "the input gave no batch"
            raise ComparisonError(f"Nothing could be compared: {why}.")
        if self._is_port:
            report.reference = f"the original on {report.reference}"
            report.candidate = f"the port on {report.candidate}"
        for name, stage in report.stages.items():
            stage.reason = "" if stage.compared else stage.reason or self._why_empty(name)
        return report

    def _why_empty(self, stage: str) -> str:
        """For a stage that was not given up, and yet had nothing to compare."""
        report, first = self._ledger.report, self._modes[0]
        trained = stage in ("forward", "loss", "gradients", "update", "state")
        if (trained and first != "train") or (stage == "metrics" and first == "infer"):
            return f"it begins with {_LABEL_OF[first]}"
        if stage == "state" and report.steps:
            return "the model has none"
        if report.first_difference:
            return "they had parted"
        return {
            "inputs": "the two sides have no input in common",
            "variables": "the model has none",
        }.get(stage, "the input gave no batch")

    def close(self) -> None:
        phase, self._phase = self._phase, None
        if phase is not None:
            phase.close()

    def _take(self, message: Message) -> None:
        kind, phase = message["kind"], self._phase
        if "variables" in message:
            message["variables"] = arrays.stored(message["variables"])
        for replica in message.get("replicas", ()):
            if "gradients" in replica:  # in place, since the sender still holds the message
                replica["gradients"] = arrays.stored_lists(replica["gradients"])
        if kind == "start":
            self._ledger.report.reference = f"legacy (TF {message['tensorflow']})"
            self._ledger.report.candidate = f"modern (TF {tf.__version__})"
            release = tuple(map(int, re.findall(r"\d+", message["tensorflow"])[:2]))
            self._ledger.report.both_current = release >= _CURRENT
            self._same_streams &= message["tensorflow"] == tf.__version__
        elif kind == "step" and phase:
            phase.step(message)
            if time.monotonic() >= self._said_at + _SECONDS_BETWEEN_LINES:
                self._say(f"compared {phase.steps} steps of {_ACTIVITY_OF[self._mode]}")
        elif kind == "large step" and self._is_port and isinstance(phase, TrainingPhase):
            phase.large_step(message)
        elif kind == "result" and phase:
            phase.judge_metrics(message["metrics"])
        elif kind in ("phase", "skipped", "end"):
            self._finish_phase()
            if kind == "phase":
                self._begin_phase(message)
            elif kind == "skipped":
                mode = message["mode"]
                why = (
                    f"on this input, the reference's {_LABEL_OF[mode]} fails with {message['why']}"
                )
                self._ledger.skip_stages([_STAGE_OF[mode]], why)

    def _begin_phase(self, message: Message) -> None:
        self._mode = mode = message["mode"]
        self._modes.append(mode)
        self._say(f"comparing {_ACTIVITY_OF[mode]}")
        kind = TrainingPhase if mode == "train" else Phase
        settings = Settings(
            self._mapping, self._same_streams, not self._is_port, len(self._modes) == 1
        )
        self._phase = kind(self._ledger, message, lambda: self._make_candidate(mode), settings)
        if self._served:
            restored, facts = self._phase.first_values, self._phase.candidate.facts
            self._served.judge(self._ledger, _STAGE_OF[mode], restored, facts)

    def _say(self, progress: str) -> None:
        log.logger.info(progress)
        self._said_at = time.monotonic()

    def _finish_phase(self) -> None:
        if isinstance(self._phase, TrainingPhase):
            if not self._phase.steps and self._ledger.report.first_difference is None:
                raise ComparisonError("Nothing could be compared: the input gave no batch.")
            self._served = self._phase.served()
        if self._phase:
            self._phase.finish()
        self.close()

    def _give_up(self, message: Message, error: Exception) -> None:
        self.close()
        if self._ledger.report.first_difference is None:
            detail = f"the reference runs, and the candidate fails with {brief(error)}"
            self._ledger.fail(_STAGE_OF[self._mode], self._mode, detail)
        else:
            self._ledger.skip(f"the rest of {self._mode}: the candidate failed ({brief(error)})")
