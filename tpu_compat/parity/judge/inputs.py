"""Pairs the two sides' inputs, and judges each step's batch."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from tpu_compat.errors import ComparisonError, brief
from tpu_compat.parity.candidate.protocol import Candidate
from tpu_compat.parity.judge import causes
from tpu_compat.parity.judge.ledger import Ledger
from tpu_compat.parity.judge.survey import SurveyCheck
from tpu_compat.parity.reference import input_survey
from tpu_compat.parity.reference.messages import Arrays, Facts, Message, ReplicaStep
from tpu_compat.parity.tolerance import Gap, measure, other_form

_STAGE = "inputs"


class InputCheck:
    """Of one phase. Only the first phase's inputs are `judged`."""

    def __init__(self, ledger: Ledger, facts: Facts, candidate: Candidate, judged: bool) -> None:
        self._ledger, self._facts, self._candidate, self._judged = ledger, facts, candidate, judged
        self.repeat = True  # whether another run would see the same batches
        self.were_surveyed = False
        # Each maps the candidate's paths to the reference's.
        self._pairs: dict[str, str] | None = None
        self._usable: dict[str, str] = {}

    def own_batches(self, replicas: Sequence[ReplicaStep]) -> list[Arrays] | None:
        """The candidate's next, unless its input has ended."""
        try:
            batches = self._candidate.next_inputs()
        except (tf.errors.OutOfRangeError, StopIteration):
            if self._judged:
                detail = "the candidate's input ends here, and the reference's goes on"
                self._ledger.fail(_STAGE, "batch", detail, "a missing repeat(), or fewer examples")
            return None
        if len(batches) != len(replicas):
            raise ComparisonError(
                f"The reference ran on {len(replicas)} replicas and the candidate on {len(batches)}. "
                "Give both the same number."
            )
        reference, candidate = replicas[0]["inputs"], batches[0]
        if self._pairs is None:
            self._pairs = pair_inputs(reference, candidate)
            self._judge_pairing(reference, candidate)
        # What the reference cannot supply, or supplies in another shape, stays the candidate's own.
        self._usable = {
            path: source
            for path, source in self._pairs.items()
            if np.ndim(candidate[path]) == np.ndim(reference[source])
        }
        return batches

    def given(self, reference: ReplicaStep) -> Arrays:
        return {path: reference["inputs"][source] for path, source in self._usable.items()}

    def judge(
        self, replicas: Sequence[ReplicaStep], batches: Sequence[Arrays], repeatable: bool = True
    ) -> None:
        """`repeatable`: whether the candidate's input, built again, gave the same."""
        pairs = [
            (source, replica["inputs"][source], batch[path])
            for replica, batch in zip(replicas, batches)
            for path, source in (self._pairs or {}).items()
        ]
        gaps = [measure(reference, candidate) for _, reference, candidate in pairs]
        agree = all(gap.ok for gap in gaps)
        self.repeat &= repeatable and agree
        # A Task's replicas split one batch, so a draw for each batch has another shape there.
        is_split = len(replicas) > 1 and not self._candidate.is_graph
        may_differ = self._facts["random_input"] or (self._facts.get("input_draws") and is_split)
        forms_only = not agree and (may_differ or not repeatable)
        for (name, reference, candidate), gap in zip(pairs, gaps) if self._judged else ():
            if forms_only and np.shape(reference)[:1] == np.shape(candidate)[:1]:
                gap = Gap(0, 0)  # the survey judges the values, where the two inputs may be unlike
            explain = functools.partial(causes.of_inputs, reference, candidate)
            form = other_form(reference, candidate, exact=False)
            self._ledger.enter(_STAGE, name, form or gap, explain)

    def judge_shuffling(self) -> None:
        shuffles = bool(self._facts["shuffles"])
        # A queue, or Python, may do the shuffling.
        if shuffles != bool(self._candidate.facts["shuffles"]) and self.repeat:
            if shuffles or not self._facts["random_input"]:
                cause = f"only the {'reference' if shuffles else 'candidate'} shuffles"
                self._ledger.fail(_STAGE, "shuffle", "the order of examples", cause)

    def judge_survey(self, message: Message, one_input_fn: bool) -> None:
        self.were_surveyed, ledger = True, self._ledger
        if ledger.has_parted or not self._pairs:
            return
        if "survey" not in message:
            why = f"their length and order: read alone, the reference's fails with {message['why']}"
            if one_input_fn and message["needs_hook"]:
                return ledger.skip(f"inputs: {why}")
            return ledger.leave_out([_STAGE], why)
        expected = message["survey"]
        # One more, to see whether it ends where the reference's does.
        count = expected["batches"] + expected["ended"]
        try:
            actual = input_survey.survey(self._candidate.open_input, count, math.inf)
        except tf.errors.OpError as error:
            return ledger.fail(_STAGE, "batch", f"the candidate's input fails with {brief(error)}")
        SurveyCheck(ledger, expected, actual, self._pairs).judge(message["planned"], one_input_fn)

    def _judge_pairing(self, reference: Arrays, candidate: Arrays) -> None:
        if not reference:
            self._ledger.waive(_STAGE, "the model has none")
        for path in candidate.keys() - (self._pairs or {}).keys() if self._judged else ():
            self._ledger.skip(f"the candidate's input {path}: the reference has nothing like it")


def pair_inputs(
    reference: Mapping[str, np.ndarray], candidate: Mapping[str, np.ndarray]
) -> dict[str, str]:
    """The reference's path for each of the candidate's: by name, then by value, then by shape."""
    pairs = {path: path for path in candidate if path in reference}
    tests = (
        lambda other, path: _last_word(other) == _last_word(path),
        lambda other, path: np.array_equal(reference[other], candidate[path]),
        lambda other, path: _form(reference[other]) == _form(candidate[path]),
    )
    for test in tests:
        for path in candidate:
            fits = [
                other for other in reference if other not in pairs.values() and test(other, path)
            ]
            if path not in pairs and len(fits) == 1:
                pairs[path] = fits[0]
    return pairs


def _last_word(path: str) -> str:
    return path.rpartition("/")[2].rstrip("s")


def _form(value: np.ndarray) -> tuple[tuple[int, ...], str]:
    return np.shape(value), np.asarray(value).dtype.kind
