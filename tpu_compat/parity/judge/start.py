"""Judges where each side would begin by itself: its initialisers, and the weights that it loads."""

from __future__ import annotations

import collections
import functools
import math
import zlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from tpu_compat.checkpoints.inventory import PairedVariables
from tpu_compat.checkpoints.views import AVERAGE
from tpu_compat.errors import abbreviate
from tpu_compat.parity.candidate.protocol import Candidate
from tpu_compat.parity.draws import numbers
from tpu_compat.parity.judge.ledger import Ledger
from tpu_compat.parity.reference.initialisers import CONSTANT, DRAWN, LOADED, SAMPLED
from tpu_compat.parity.reference.messages import Arrays, Facts, Message
from tpu_compat.parity.tolerance import Gap, measure

_STAGE = "start"
_SAMPLE = 1 << 16
# Two samples of one distribution fail Kolmogorov and Smirnov's test about once in so many tries.
_RARITY = 1e7
_TELLING_SAMPLE = 2000
_BY_SAMPLE = "only a small sample of each could be compared"


class _Law(NamedTuple):
    """An initialiser that gives scale * draw + shift."""

    kind: str
    scale: float
    shift: float

    def __str__(self) -> str:
        if self.kind == numbers.UNIFORM:
            return f"uniform from {self.shift:.4g} to {self.shift + self.scale:.4g}"
        return f"{self.kind} with stddev {self.scale:.4g}" + f" around {self.shift:.4g}" * (
            abs(self.shift) > 1e-4 * abs(self.scale)
        )


class StartCheck:
    """Construct it before the reference's state is copied into the candidate."""

    def __init__(
        self, candidate: Candidate, variables: PairedVariables, facts: Facts, first: Arrays
    ) -> None:
        """`first`: the reference's values before its first step, in the candidate's layouts."""
        self._candidate, self._variables, self._first = candidate, variables, first
        self._is_restored = facts.get("restored_step") is not None
        self._own, self._is_stored = candidate.start(facts.get("restored_step") or 0)

    def judge(self, ledger: Ledger, message: Message) -> None:
        variables, origins = self._variables, message["origins"]
        with_initialisers = not self._is_restored or self._candidate.stores_start
        if not (with_initialisers or self._is_stored):
            return ledger.waive(_STAGE, "both begin at the checkpoint")
        keyed, drawn, sampled = self._candidate.initial_values(), [], []
        for name, source in variables.pairs.items():
            layout = variables.view.layout(source)
            kinds = {origins.get(each, LOADED) for each in layout.names}
            origin = next(each for each in (LOADED, SAMPLED, DRAWN, CONSTANT) if each in kinds)
            # A Keras optimizer's average takes its first value at the first step.
            if source.endswith(AVERAGE) and not (self._candidate.is_graph or self._is_stored):
                continue
            is_counter = variables.group_of(source) == "counters"  # --start-step moves them
            is_fixed = self._is_stored if self._is_restored else origin in (LOADED, CONSTANT)
            if is_fixed and not is_counter:
                gap = value_gap(self._first[source], self._own[name])
                behind = LOADED if self._is_restored else origin
                ledger.enter(_STAGE, source, gap, functools.partial(self._cause, source, behind))
            if origin != LOADED and name in keyed and not (is_counter and origin == SAMPLED):
                expected = layout.apply(message["variables"].__getitem__)
                whole = message["variables"][layout.names[0]]
                if origin == CONSTANT:
                    gap = value_gap(expected, keyed[name])
                else:
                    gap = distribution_gap(
                        expected, keyed[name], whole if origin == DRAWN else None
                    )
                ledger.enter(_STAGE, source, gap, functools.partial(self._cause, source, CONSTANT))
                if gap.detail == _BY_SAMPLE:
                    sampled.append(source)
            if origin == DRAWN and source in variables.reference.model and not self._is_restored:
                drawn.append(name)
        judge_twins(ledger, {n: variables.pairs[n] for n in drawn}, self._first, self._own)
        if sampled:
            ledger.skip(f"the exact initialisers of {abbreviate(sampled, 3)}: {_BY_SAMPLE}")
        if not variables.pairs.keys() - {"global_step"}:
            ledger.waive(_STAGE, "the model has no variables")

    def _cause(self, source: str, origin: str) -> str:
        if origin == LOADED:
            return "weights that the reference loads, from a checkpoint, a hook or a warm start"
        if slot := self._variables.reference.slots.get(source):
            return f"the optimizers start their {slot.slot} slots at different values"
        return "another initialiser"


def judge_twins(ledger: Ledger, pairs: Mapping[str, str], reference: Arrays, own: Arrays) -> None:
    """Variables that begin equal, as under a seed or a Keras initialiser that they share."""
    expected = _twins((name, reference[source]) for name, source in pairs.items())
    actual = _twins((name, own[name]) for name in pairs)
    for name in pairs:
        if expected.get(name) != actual.get(name):
            side, twin = ("candidate", actual) if name in actual else ("reference", expected)
            detail = f"only in the {side} does it begin equal to {pairs[twin[name]]}"
            cause = "one seed, or one Keras initialiser, serves both variables"
            ledger.fail(_STAGE, pairs[name], detail, cause)


def _twins(values: Iterable[tuple[str, np.ndarray]]) -> Mapping[str, str]:
    """The first variable that each is equal to."""
    groups = collections.defaultdict(list)
    for name, value in values:
        if np.size(value) > 1:
            groups[np.size(value), zlib.crc32(np.ravel(value)[:256].tobytes())].append(name)
    return {name: first for first, *others in groups.values() for name in others}


def value_gap(expected: np.ndarray, actual: np.ndarray) -> Gap:
    is_float = np.asarray(expected).dtype.kind == np.asarray(actual).dtype.kind == "f"
    if np.array_equal(expected, actual, equal_nan=is_float):
        return Gap(0, 0)
    return measure(expected, actual)


def distribution_gap(expected: np.ndarray, actual: np.ndarray, whole: np.ndarray | None) -> Gap:
    """Both came from the same draws, where they could be keyed.

    `whole` is the reference's variable before any layout, unless Python drew it.
    """
    one, other = (np.ravel(each)[:_SAMPLE].astype(np.float64) for each in (expected, actual))
    if (gap := measure(np.ravel(expected), np.ravel(actual))).ok:
        return gap
    laws = None if whole is None else _law_of(whole), _law_of(actual)
    if laws[0] and laws[1]:
        same = laws[0].kind == laws[1].kind and np.allclose(
            laws[0][1:], laws[1][1:], 1e-3, 1e-3 * abs(laws[0].scale)
        )
        return Gap(0, 0) if same else Gap(math.inf, math.inf, f"{laws[0]} against {laws[1]}")
    detail = " against ".join(f"mean {x.mean():.3g} and stddev {x.std():.3g}" for x in (one, other))
    # Too few numbers for a law, and yet the same draws gave others.
    is_apart = len(one) < 3 and whole is not None or _lie_apart(expected, actual)
    if is_apart:
        return Gap(math.inf, math.inf, detail)
    return Gap(0, 0, _BY_SAMPLE * (not _gain_of(expected) and len(one) < _TELLING_SAMPLE))


def _law_of(value: np.ndarray) -> _Law | None:
    flat = np.ravel(value)[:_SAMPLE].astype(np.float64)
    if len(flat) < 3 or np.asarray(value).dtype.kind != "f" or not flat.std() > 0:
        return None
    for kind in numbers.FLOAT_KINDS:
        draw = numbers.floats(kind, numbers.FIXED, flat.shape, np.dtype(np.float32))
        scale, shift = np.polyfit(draw.astype(np.float64), flat, 1)
        if np.abs(scale * draw + shift - flat).max() < 2e-3 * flat.std():
            return _Law(kind, float(scale), float(shift))
    return None


def _lie_apart(expected: np.ndarray, actual: np.ndarray) -> bool:
    """For values that no law describes: an orthogonal matrix, or a sample that Python drew."""
    gains = [_gain_of(each) for each in (expected, actual)]
    if any(gains):
        return not math.isclose(gains[0], gains[1], rel_tol=1e-3)
    one, other = (np.sort(np.ravel(each)[:_SAMPLE].astype(float)) for each in (expected, actual))
    is_constant = len(one) > 1 and (one[0] == one[-1] or other[0] == other[-1])
    if is_constant or not np.isfinite(other).all():
        return True
    points = np.concatenate([one, other])
    below = [np.searchsorted(each, points, "right") / len(each) for each in (one, other)]
    return np.abs(below[0] - below[1]).max() > math.sqrt(math.log(2 * _RARITY) / len(one))


def _gain_of(value: np.ndarray) -> float:
    """That of an orthogonal matrix, and 0 for anything else."""
    if np.ndim(value) < 2 or min(np.size(value) // value.shape[-1], value.shape[-1]) < 2:
        return 0
    matrix = np.reshape(value, (-1, value.shape[-1])).astype(np.float64)
    rows = (matrix if len(matrix) <= len(matrix.T) else matrix.T)[:64]
    products = rows @ rows.T
    square = products[0, 0]
    is_orthogonal = square > 0 and np.allclose(
        products, square * np.eye(len(rows)), 0, 1e-3 * square
    )
    return math.sqrt(square) if is_orthogonal else 0
