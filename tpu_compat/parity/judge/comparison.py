"""Takes the reference's messages, live or from a recording, and builds the report."""

from __future__ import annotations

import re
from collections.abc import Callable

import tensorflow as tf

from tpu_compat import scopes
from tpu_compat.checkpoints.mappings import WeightMapping
from tpu_compat.errors import ComparisonError, PairingError, brief
from tpu_compat.parity import arrays
from tpu_compat.parity.candidate.protocol import Candidate
from tpu_compat.parity.judge.beyond import Served
from tpu_compat.parity.judge.ledger import Ledger
from tpu_compat.parity.judge.phase import Phase, Settings
from tpu_compat.parity.judge.training_phase import TrainingPhase
from tpu_compat.parity.reference.late import Turn
from tpu_compat.parity.reference.messages import Message
from tpu_compat.parity.report import Report

_STAGE_OF = {"train": "forward", "eval": "metrics", "infer": "predictions"}
_LABEL_OF = {"eval": "EVAL", "infer": "PREDICT"}
_TRAINED = ("start", "forward", "loss", "gradients", "update", "state", "late steps")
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
        one_input_fn: bool = True,
    ) -> None:
        """`same_graph`: both sides build one model_fn, on one replica and without jit=True."""
        self._make_candidate = make_candidate
        self._mapping = mapping
        self._same_streams, self._is_port = same_graph, is_port
        self._one_input_fn, self._needs_survey = one_input_fn, is_port
        self._served: Served | None = None
        self._ledger = Ledger(Report())
        self._phase: Phase | None = None
        self._modes: list[str] = []
        self._any_step = False

    def __call__(self, message: Message) -> list[Turn] | None:
        if message["kind"] == "late":
            return self._phase.candidate.facts["turns"] if self._phase else []
        with scopes.eager():
            try:
                self._take(message)
            except PairingError as error:
                self._ledger.fail("variables", *error.finding)
            except Exception as error:
                # Once they have parted, or after the part that was asked for, a failure is a result.
                is_early = len(self._modes) <= 1 and message["kind"] != "late step"
                if is_early and not self._ledger.has_parted:
                    raise
                self._give_up(message, error)
        return None

    def report(self) -> Report:
        report = self._ledger.report
        if report.first_difference is None and not self._any_step:
            raise ComparisonError("Nothing could be compared: the input gave no batch.")
        if self._is_port:
            report.reference = f"the original on {report.reference}"
            report.candidate = f"the port on {report.candidate}"
        first = self._modes[0]
        if first != "train":
            for name in (*_TRAINED, *["metrics"] * (first == "infer")):
                self._ledger.waive(name, f"it begins with {_LABEL_OF[first]}")
        for name, stage in report.stages.items():
            if not (stage.compared or stage.reason):
                stage.reason = "they had parted" if report.first_difference else _why_empty(name)
        return report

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
            if "program" in message:
                raise ComparisonError("The recording is of a Session program. Pass --at run.")
            self._ledger.report.reference = f"legacy (TF {message['tensorflow']})"
            self._ledger.report.candidate = f"modern (TF {tf.__version__})"
            release = tuple(map(int, re.findall(r"\d+", message["tensorflow"])[:2]))
            self._ledger.report.both_current = release >= _CURRENT
            self._same_streams &= message["tensorflow"] == tf.__version__
            self._needs_survey |= message["tensorflow"] != tf.__version__
        elif kind == "step" and phase:
            phase.step(message)
            self._any_step = True
        elif kind == "large step" and self._is_port and isinstance(phase, TrainingPhase):
            phase.large_step(message)
        elif kind == "initialisers" and isinstance(phase, TrainingPhase):
            phase.initialisers(message)
        elif kind == "late step" and isinstance(phase, TrainingPhase):
            phase.late_step(message)
        elif kind == "restart" and phase:
            phase.candidate.restart_hooks()
        elif kind == "late failure" and isinstance(phase, TrainingPhase):
            phase.late_steps.failed(message["step"], message["why"])
        elif kind == "survey" and phase:
            phase.survey(message)
        elif kind == "result" and phase:
            phase.judge_metrics(message["metrics"])
        elif kind in ("phase", "skipped", "end"):
            self._finish_phase()
            if kind == "phase":
                self._begin_phase(message)
            elif kind == "skipped":
                stage, label = _STAGE_OF[message["mode"]], _LABEL_OF[message["mode"]]
                self._ledger.waive(stage, f"it has no {label}")
                self._ledger.skip(f"{stage}: on this input, {label} fails with {message['why']}")

    def _begin_phase(self, message: Message) -> None:
        self._mode = mode = message["mode"]
        self._modes.append(mode)
        kind = TrainingPhase if mode == "train" else Phase
        settings = Settings(
            self._mapping,
            self._same_streams,
            not self._is_port,
            self._one_input_fn,
            self._needs_survey,
            len(self._modes) == 1,
        )
        self._phase = kind(self._ledger, message, lambda: self._make_candidate(mode), settings)
        if self._served:
            restored, facts = self._phase.first_values, self._phase.candidate.facts
            self._served.judge(self._ledger, _STAGE_OF[mode], restored, facts)

    def _finish_phase(self) -> None:
        if isinstance(self._phase, TrainingPhase):
            if not self._phase.steps and not self._ledger.has_parted:
                raise ComparisonError("Nothing could be compared: the input gave no batch.")
            self._served = self._phase.served()
        if self._phase:
            self._phase.finish()
        self.close()

    def _give_up(self, message: Message, error: Exception) -> None:
        self.close()
        if not self._ledger.has_parted:
            detail = f"the reference runs, and the candidate fails with {brief(error)}"
            self._ledger.fail(_STAGE_OF[self._mode], self._mode, detail)
        else:
            self._ledger.skip(f"the rest of {self._mode}: the candidate failed ({brief(error)})")


def _why_empty(stage: str) -> str:
    """For a stage that was not given up, and yet had nothing to compare."""
    return {
        "inputs": "the two sides have no input in common",
        "gradients": "no compared step took any. Compare more steps",
        "metrics": "the two sides have no metric in common",
    }.get(stage, "no step gave it anything")
