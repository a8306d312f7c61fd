"""Pairs two lists of named shapes: by names as far as they tell, and only then by order."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tpu_compat.checkpoints import names
from tpu_compat.checkpoints.layouts import Layout, Shapes

BY_ORDER = "order among equal shapes"


@dataclasses.dataclass
class Pairing:
    """`layouts` makes each target from the sources, and `how` says on what evidence."""

    layouts: dict[str, Layout] = dataclasses.field(default_factory=dict)
    how: dict[str, str] = dataclasses.field(default_factory=dict)
    missing: list[str] = dataclasses.field(default_factory=list)  # targets without a source
    unused: list[str] = dataclasses.field(default_factory=list)  # sources without a target
    misshapen: dict[str, str] = dataclasses.field(default_factory=dict)  # same name, other shape
    # The targets that were paired by order alone, each with the sources that it could be.
    ambiguous: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    # Those of them for which even the order is not known, or the counts differ.
    arbitrary: set[str] = dataclasses.field(default_factory=set)
    assumed: list[str] = dataclasses.field(default_factory=list)


class Matcher:
    """Each round takes what it can tell from the names that the earlier ones left.

    `targets` are in creation order. `aliases` are further names of theirs, made from the model's
    attributes. If the `sources` are not `in_creation_order`, only their numbering orders them.
    """

    def __init__(
        self, sources: Shapes, targets: Shapes, aliases: Mapping[str, str], in_creation_order: bool
    ) -> None:
        self._sources, self._targets = dict(sources), dict(targets)
        self._aliases = {name: aliases.get(name, name) for name in targets}
        self._ordered = in_creation_order
        self._result = Pairing()

    def run(self, given: Iterable[tuple[str, str]] = ()) -> Pairing:
        for source, target in given:
            self._take(source, target, "mapping")
        self._by_whole_name()
        left = -1
        while left != len(self._targets):
            left = len(self._targets)
            self._by_layer()
            for offered, wanted in self._groups(_shape_and_kind):
                self._by_parts(offered, wanted)
        for key in (_shape_and_kind, _shape, _shape_either_way):
            for offered, wanted in self._groups(key):
                self._by_order(offered, wanted)
        self._result.missing, self._result.unused = list(self._targets), list(self._sources)
        return self._result

    def _take(self, source: str, target: str, how: str) -> None:
        old, new = list(self._sources.pop(source)), list(self._targets.pop(target))
        if layout := _fitted(source, old, new):
            self._result.layouts[target], self._result.how[target] = layout, how
        else:
            self._result.misshapen[target] = source

    def _by_whole_name(self) -> None:
        """Names that are equal, or of which one ends with the other, and that no third name fits."""
        if self._targets.keys() <= self._sources.keys():
            for offered, wanted in self._groups(_place_and_shape):
                if len(offered) > 1:
                    self._result.ambiguous.update(dict.fromkeys(wanted, offered))
            for name in list(self._targets):
                self._take(name, name, BY_ORDER if name in self._result.ambiguous else "name")
            return
        by_tail = _grouped(self._sources, lambda name: names.parts(name)[-2:])
        found: dict[str, str] = {}
        for target in self._targets:
            for name in (target, self._aliases[target]):
                own = names.parts(name)
                fits = [
                    source
                    for source in by_tail.get(own[-2:], ())
                    if names.parts(source)[-len(own) :] == own[-len(names.parts(source)) :]
                ]
                fits = [name] if name in fits else fits
                if len(fits) == 1 and not names.is_automatic(name):
                    found.setdefault(target, fits[0])
        counts = collections.Counter(found.values())
        for target, source in found.items():
            if counts[source] == 1 or source == target:
                self._take(source, target, "name")

    def _by_layer(self) -> None:
        """A bias goes where its kernel went."""
        layers = collections.defaultdict(set)
        for target, layout in self._result.layouts.items():
            layers[names.scope(self._aliases[target])].add(names.scope(layout.names[0]))
        by_scope = _grouped(self._sources, names.scope)
        for target, shape in list(self._targets.items()):
            scopes = layers.get(names.scope(self._aliases[target]), ())
            fits = [
                source
                for scope in scopes
                for source in by_scope.get(scope, ())
                if source in self._sources
                and _shape_and_kind(source, self._sources[source]) == _shape_and_kind(target, shape)
            ]
            if len(scopes) == len(fits) == 1 and names.kind(target):
                self._take(fits[0], target, "the same layer")

    def _by_parts(self, offered: Sequence[str], wanted: Sequence[str]) -> None:
        """A family is the names that differ in their numbers only: one variable of each block."""
        if len(offered) == len(wanted) == 1:
            return self._take(offered[0], wanted[0], "the only one of its shape")
        ours = _grouped(wanted, lambda name: names.unnumbered(self._aliases[name]))
        theirs = _grouped(offered, names.unnumbered)
        scores = {(a, b): _likeness(a, b) for a in ours for b in theirs}
        for (a, b), score in scores.items():
            rivals = [s for (x, y), s in scores.items() if (x == a) != (y == b)]
            if score <= max(rivals, default=-1):
                continue
            sources = sorted(theirs[b], key=names.natural_key)
            targets = sorted(ours[a], key=lambda name: names.natural_key(self._aliases[name]))
            aliases = [self._aliases[name] for name in targets]
            # Where two differ only as dense and dense_1 do, the names tell no more than an order.
            apart = all(
                len({*map(names.place, each)}) == len(sources) for each in (sources, aliases)
            )
            same_blocks = [*map(names.numbers, sources)] == [*map(names.numbers, aliases)]
            if apart and len(sources) == len(targets) and (score or (same_blocks and not rivals)):
                for source, target in zip(sources, targets):
                    self._take(source, target, "parts of the name")

    def _by_order(self, offered: Sequence[str], wanted: Sequence[str]) -> None:
        alone = len(offered) == len(wanted) == 1
        if not alone:
            self._result.ambiguous.update(dict.fromkeys(wanted[: len(offered)], list(offered)))
            ordered = self._ordered or len({*map(names.unnumbered, offered)}) == 1
            if len(offered) != len(wanted) or not ordered:
                self._result.arbitrary.update(wanted[: len(offered)])
        for source, target in zip(offered, wanted):
            self._take(source, target, "the only one of its shape" if alone else BY_ORDER)

    def _groups(
        self, key: Callable[[str, Sequence[Any]], Hashable]
    ) -> Iterator[tuple[list[str], list[str]]]:
        offered = _grouped(self._sources, lambda name: key(name, self._sources[name]))
        wanted = _grouped(self._targets, lambda name: key(name, self._targets[name]))
        yield from ((offered[group], wanted[group]) for group in wanted if group in offered)


def _likeness(first: str, second: str) -> float:
    ours, theirs = names.words(first), names.words(second)
    return len(ours & theirs) - 0.01 * len(ours ^ theirs) if ours & theirs else 0


def _fitted(source: str, old: list[Any], new: list[Any]) -> Layout | None:
    """A 1x1 convolution is a Dense, and some matrices are stored the other way round."""
    if old == new:
        return Layout(source)
    if _shape("", old) == _shape("", new):
        return Layout(source, reshape=tuple(new))
    return Layout(source, transpose=(1, 0)) if len(old) == 2 and old == new[::-1] else None


def _shape(name: str, shape: Sequence[Any]) -> Hashable:
    return tuple(size for size in shape if size != 1)


def _shape_and_kind(name: str, shape: Sequence[Any]) -> Hashable:
    return _shape(name, shape), names.kind(name)


def _place_and_shape(name: str, shape: Sequence[Any]) -> Hashable:
    return (names.place(name), names.parts(name)[-1], *shape) if names.is_automatic(name) else name


def _shape_either_way(name: str, shape: Sequence[Any]) -> Hashable:
    return frozenset(shape) if len(shape) == 2 else tuple(shape)


def _grouped(items: Iterable[str], key: Callable[[str], Any]) -> dict[Any, list[str]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)
