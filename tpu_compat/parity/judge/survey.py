"""Judges two inputs as they really run: their length, their order, their labels and their draws."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from tpu_compat.parity.draws import independence
from tpu_compat.parity.judge.ledger import Ledger
from tpu_compat.parity.reference.input_conditions import ENDLESS
from tpu_compat.parity.reference.input_survey import DIGEST, MEAN, NORM, PROJECTION, SHAPE, SPREAD
from tpu_compat.parity.reference.messages import InputStage, Survey
from tpu_compat.parity.tolerance import Gap

_STAGE = "inputs"
_RELATIVE = 1e-4
# In standard errors. Two random inputs whose batches' means lie further apart are different.
_SURE = 8


class SurveyCheck:
    """`pairs` has the reference's path for each of the candidate's."""

    def __init__(
        self, ledger: Ledger, reference: Survey, candidate: Survey, pairs: Mapping[str, str]
    ) -> None:
        self._ledger, self._reference, self._candidate = ledger, reference, candidate
        self._pairs = {
            own: source
            for own, source in pairs.items()
            if own in candidate["summaries"] and source in reference["summaries"]
        }
        self._count = min(reference["batches"], candidate["batches"])

    def judge(self, planned: int, one_input_fn: bool) -> None:
        self._judge_length(planned)
        self._judge_reshuffling()
        streams = independence.by_kind(self._reference["drawn"], self._candidate["drawn"])
        for side, name, cause in independence.differences(streams):
            # TF1 gives two functions' draws one seed by accident, so a port may be more independent.
            if side == "candidate":
                self._fail(name, "the real draws are not as independent", cause)
        parting = self._first_parting()
        if parting is None:
            self._ledger.enter(_STAGE, "the shuffled input", Gap(0, 0))
            self._ledger.note(f"The inputs agree over {self._count} batches with their shuffles on")
        elif self._reference["repeats"] and self._candidate["repeats"]:
            batch, name = parting
            self._fail(name, f"batch {batch} differs with the shuffles on", self._cause())
        else:
            self._judge_distribution(one_input_fn)

    def _fail(self, name: str, detail: str, cause: str | None) -> None:
        self._ledger.fail(_STAGE, name, detail, cause)

    def _judge_length(self, planned: int) -> None:
        sides = self._reference, self._candidate
        expected, actual = (_length(side, planned) for side in sides)
        if expected is not None and actual is not None:
            same = expected == actual
        elif any(side["ended"] for side in sides):
            same = False
        else:  # neither says how long it is, so its repeats, takes and skips have to
            same = _counts(self._reference) == _counts(self._candidate)
            if not same and any(side["calls_python"] for side in sides):
                why = f"their length: both go on after {self._count} batches, and Python ends them"
                return self._ledger.leave_out([_STAGE], why)
        if not same:
            detail = " against ".join(_length_in_words(side, planned) for side in sides)
            self._fail("length", detail, "another number of epochs, or of examples")

    def _judge_reshuffling(self) -> None:
        """A keyed shuffle gives each epoch the same order."""
        expected, actual = (
            any(each["once"] for each in _shuffles(side))
            for side in (self._reference, self._candidate)
        )
        if expected != actual:
            side = "reference" if expected else "candidate"
            cause = f"only the {side} shuffles with reshuffle_each_iteration=False"
            self._fail("shuffle", "the order of later epochs", cause)

    def _sides(self, own: str, part: str = "summaries") -> tuple[np.ndarray, np.ndarray]:
        reference, candidate = self._reference[part], self._candidate[part]  # type: ignore[literal-required]
        return reference[self._pairs[own]], candidate[own]

    def _first_parting(self) -> tuple[int, str] | None:
        partings = []
        for own, source in self._pairs.items():
            expected, actual = (each[: self._count] for each in self._sides(own))
            error = np.abs(expected - actual)
            apart = error[:, [SHAPE, DIGEST]].any(1)
            apart |= error[:, [NORM, PROJECTION]].max(1) > _RELATIVE * expected[:, NORM]
            partings += [(int(at), source) for at in np.flatnonzero(apart)[:1]]
        return min(partings, default=None)

    def _cause(self) -> str | None:
        if self._splits_rows():
            return "features do not keep their labels: each is shuffled by itself"
        expected, actual = (
            [each["count"] for each in _shuffles(side)]
            for side in (self._reference, self._candidate)
        )
        if expected != actual:
            return f"the shuffles' reach: buffers of {expected} against {actual}"
        return "the shuffle stands elsewhere in the pipeline, or " * bool(expected) + (
            "the examples differ after those of the compared steps"
        )

    def _examples(self) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
        """Each side's, as a digest for each of their parts."""
        paths = [
            own
            for own, source in self._pairs.items()
            if own in self._candidate["rows"] and source in self._reference["rows"]
        ]
        columns = [self._sides(own, "rows") for own in paths]
        sizes = [len(expected) for expected, _ in columns]
        columns = [each for each, size in zip(columns, sizes) if size == sizes[0]]
        return [*zip(*(c[0].tolist() for c in columns))], [*zip(*(c[1].tolist() for c in columns))]

    def _splits_rows(self) -> bool:
        """Whether the candidate joins known parts into examples that the reference never gives."""
        expected, actual = self._examples()
        known, parts = set(expected), [set(column) for column in zip(*expected)]
        # Only a part that decides the others, as features do their label, can show it.
        if not any(len(column) == len(known) for column in parts):
            return False
        familiar = [row for row in actual if all(x in column for x, column in zip(row, parts))]
        return 4 * sum(row not in known for row in familiar) > len(familiar)

    def _judge_distribution(self, one_input_fn: bool) -> None:
        """For an input that differs from itself, as threads or an unseeded generator make it."""
        if self._splits_rows():
            return self._fail("examples", "their parts pair up otherwise", self._cause())
        for own, source in self._pairs.items():
            for column, what in ((MEAN, "mean"), (SPREAD, "stddev")):
                expected, actual = (each[:, column] for each in self._sides(own))
                error = math.sqrt(sum(each.var() / len(each) for each in (expected, actual)))
                allowed = _SURE * error + _RELATIVE * abs(expected.mean())
                if self._count >= 20 and abs(expected.mean() - actual.mean()) > allowed:
                    detail = f"{what} {expected.mean():.4g} against {actual.mean():.4g}"
                    return self._fail(source, detail, "the input is scaled or chosen differently")
        expected_rows, actual_rows = map(set, self._examples())
        why = "threads or an unseeded generator decide its batches"
        if one_input_fn or (expected_rows and expected_rows == actual_rows):
            self._ledger.enter(_STAGE, "the input's distribution", Gap(0, 0))
            self._ledger.skip(f"the input's order, since {why}")
        else:
            advice = "Seed the generator, and read in one thread"
            self._ledger.leave_out([_STAGE], f"their values, since {why}. {advice}")


def _shuffles(side: Survey) -> list[InputStage]:
    return [each for each in side["stages"] if each["name"] == "shuffle"]


def _counts(side: Survey) -> list[tuple[str, int | None]]:
    neutral = {("repeat", 1), ("take", -1), ("skip", 0)}
    counts = [(each["name"], each["count"]) for each in side["stages"] if each["name"] != "shuffle"]
    return [each for each in counts if each not in neutral]


def _length(side: Survey, planned: int) -> int | None:
    """In batches, up to those that the planned run takes."""
    if side["ended"] or side["batches"] >= planned:
        return side["batches"]
    if side["cardinality"] == -1 or side["cardinality"] > ENDLESS // (1 << 16):
        return planned
    return min(side["cardinality"], planned) if side["cardinality"] >= 0 else None


def _length_in_words(side: Survey, planned: int) -> str:
    length = _length(side, planned)
    if length is None:
        stages = ", ".join(f"{name}({count})" for name, count in _counts(side))
        return f"over {side['batches']} batches, from {stages or 'one pass'}"
    return "enough for the whole run" if length >= planned else f"{length} batches"
