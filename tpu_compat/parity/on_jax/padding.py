"""Whether longer padding changes what a port computes. If not, it may pad, and compile few lengths."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat.errors import brief
from tpu_compat.graph.gradients import variable_of
from tpu_compat.parity.candidate.protocol import Given, dense
from tpu_compat.parity.draws import numbers
from tpu_compat.parity.draws.sites import Site, Sites
from tpu_compat.parity.judge.phase import Replicas
from tpu_compat.parity.on_jax.candidate import JaxCandidate
from tpu_compat.parity.on_jax.loaded import LoadedPort
from tpu_compat.parity.reference.messages import Arrays
from tpu_compat.parity.tolerance import measure, peak
from tpu_compat.types import Nest

_BATCHES = 2


class _Steady(Sites):
    """All elements of a draw are alike, so that it is the same at any length."""

    def draw_at(self, site: Site, real: list[np.ndarray], given: list[np.ndarray]) -> list[Any]:
        if site.kind == numbers.PERMUTATION:
            return given
        return [np.full_like(real[0], given[0] if site.kind == numbers.INTEGER else 0.9)]


def _varying(spec: Any) -> bool:
    return isinstance(spec, tf.TensorSpec) and None in spec.shape[1:].as_list()


def has_lengths(port: LoadedPort, mode: str) -> bool:
    return any(map(_varying, tf.nest.flatten(port.dataset(mode)[0].element_spec)))


def _batches(port: LoadedPort, mode: str) -> Iterator[Nest]:
    """Some of its own, and after each one that has no padding at all: copies of its longest row."""
    dataset = port.dataset(mode)[0]
    varying = [*map(_varying, tf.nest.flatten(dataset.element_spec))]

    def is_padded_further(batch: Nest) -> bool:
        leaves = itertools.compress(tf.nest.flatten(batch), varying)
        return any(size < 8 or size & (size - 1) for each in leaves for size in each.shape[1:2])

    for batch in itertools.islice(filter(is_padded_further, dataset.take(100)), _BATCHES):
        yield batch
        first = next(itertools.compress(tf.nest.flatten(batch), varying))
        filled = np.reshape(first != tf.zeros_like(first), (len(first), -1)).sum(1)
        rows = np.full(len(first), filled.argmax())
        yield tf.nest.map_structure(
            lambda x, rows=rows: tf.gather(x, rows) if x.shape.rank else x, batch
        )


def what_it_changes(port: LoadedPort, mode: str) -> str:
    """The first result that differs, or "" if none does."""
    sides, tried = [JaxCandidate(port, mode) for _ in range(2)], False
    sides[1].pads = True
    try:
        for side in sides:
            side.draws = _Steady()
            side.start(0)
            side.next_inputs()
        for batch in _batches(port, mode):
            tried = True
            if changed := _compare(port, mode, sides, batch):
                return changed
    except Exception as error:
        return f"a step, which fails with {brief(error)}"
    return "" if tried else "perhaps any result, since no batch could be padded further"


def _compare(port: LoadedPort, mode: str, sides: list[JaxCandidate], batch: Nest) -> str:
    names = [each["name"] for each in sides[0].facts["variables"]]
    before: Arrays = {name: sides[0].read(name) for name in names}
    own = [Given({}, {}, {})] * port.replicas

    def step(side: JaxCandidate, given: list[Given]) -> tuple[Any, Arrays]:
        side.batch = batch
        side.load(before)
        return side.step(given), {name: side.read(name) for name in names}

    (exact, _), (padded, _) = (step(side, own) for side in sides)
    if mode != "train":
        one, other = (side.metrics() if mode == "eval" else side.predictions([]) for side in sides)
        return next(
            (
                k
                for k in one
                if np.shape(one[k]) != np.shape(other[k]) or not measure(one[k], other[k]).ok
            ),
            "",
        )
    for one, other in zip(exact, padded):  # type: ignore[assignment]
        if not measure(one["loss"], other["loss"]).ok:
            return "the loss"
        pairs = {
            n: [dense(s["gradients"][n], before[variable_of(n)].shape) for s in (one, other)]
            for n in one["gradients"]
        }
        top = max((peak(each[0]) for each in pairs.values()), default=0.0)
        if changed := [n for n, (a, b) in pairs.items() if not measure(a, b, stage_peak=top).ok]:
            return f"the gradient of {changed[0]}"
    # With the same gradients, no round-off is magnified.
    (_, one), (_, other) = (step(side, _handed(exact, exact, None)) for side in sides)
    if changed := [n for n in names if not measure(one[n], other[n], before[n]).ok]:
        return changed[0]
    # Padding is also a use of an embedding's row, and an optimizer may move only the used rows.
    before = step(sides[0], _handed(exact, padded, 1.0))[1]
    (_, one), (_, other) = (step(sides[0], _handed(exact, padded, each)) for each in (None, 0.0))
    return next(
        (name for name in names if not measure(one[name], other[name], before[name]).ok), ""
    )


def _handed(exact: Replicas, padded: Replicas, value: float | None) -> list[Given]:
    """The exact step's gradients. The rows that padding uses have this value, or are not listed."""

    def listed(name: str, parts: list[np.ndarray]) -> list[np.ndarray]:
        if not parts[1:]:
            return parts
        uses = [
            collections.Counter(row for each in side for row in each["gradients"][name][1].tolist())
            for side in (exact, padded)
        ]
        rows = np.array([*(uses[1] - uses[0])], parts[1].dtype)
        kept = [each[~np.isin(parts[1], rows)] for each in parts]
        if value is None:
            return kept
        values = np.full((len(rows), *parts[0].shape[1:]), value, parts[0].dtype)
        return [np.concatenate([kept[0], values]), np.concatenate([kept[1], rows])]

    return [
        Given({}, {}, {name: listed(name, parts) for name, parts in each["gradients"].items()})
        for each in exact
    ]
