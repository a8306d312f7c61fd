"""Pairs the variables of two models whose names may differ."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

from tpu_compat.errors import CheckpointError, abbreviate

Shapes = Mapping[str, Sequence[int | None]]

# What TF1 layers, slim and Sonnet call the things that Keras has its own words for.
_SYNONYMS = {
    "b": "bias",
    "biases": "bias",
    "depthwise_weights": "depthwise_kernel",
    "embedding": "embeddings",
    "output_bias": "bias",
    "pointwise_weights": "pointwise_kernel",
    "w": "kernel",
    "weight": "kernel",
    "weights": "kernel",
}
_KINDS = {"beta", "bias", "gamma", "kernel", "moving_mean", "moving_variance"}


@dataclasses.dataclass
class Pairing:
    """`pairs` maps each target name to its source name, and `how` says what decided it."""

    pairs: dict[str, str] = dataclasses.field(default_factory=dict)
    how: dict[str, str] = dataclasses.field(default_factory=dict)
    missing: list[str] = dataclasses.field(default_factory=list)  # targets without a source
    unused: list[str] = dataclasses.field(default_factory=list)  # sources without a target
    ambiguous: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    misshapen: dict[str, str] = dataclasses.field(default_factory=dict)  # same name, other shape


def pair_up(
    sources: Shapes,
    targets: Shapes,
    mapping: Mapping[str, str] | None = None,
    in_creation_order: bool = True,
) -> Pairing:
    """Match by `mapping`, then by name, then by creation order and shape.

    Args:
      sources: names and shapes, such as a checkpoint's.
      targets: names and shapes, in creation order.
      mapping: {source name: target name}. The other way round is understood too.
      in_creation_order: whether `sources` are. If not, variables of one shape can be told apart
        only by automatic numbering (dense, dense_1, ...), and are otherwise ambiguous.
    """
    result = Pairing()
    free_sources, free_targets = dict(sources), dict(targets)

    def take(source: str, target: str, how: str) -> None:
        if list(free_sources.pop(source)) == list(free_targets.pop(target)):
            result.pairs[target], result.how[target] = source, how
        else:
            result.misshapen[target] = source

    for source, target in _oriented(mapping or {}, sources, targets):
        take(source, target, "mapping")
    for source, target in _by_name(free_sources, free_targets):
        take(source, target, "name")
    for key in (_shape_and_kind, lambda name, shape: tuple(shape)):
        source_groups, target_groups = _grouped(free_sources, key), _grouped(free_targets, key)
        for group, wanted in target_groups.items():
            offered = source_groups.get(group, [])
            ordered = in_creation_order or len({_unnumbered(name) for name in offered}) == 1
            if offered and (len(offered) != len(wanted) or not ordered):
                result.ambiguous.update(dict.fromkeys(wanted, offered))
            for source, target in zip(offered, wanted):
                take(source, target, "order and shape")
    result.pairs = {name: result.pairs[name] for name in targets if name in result.pairs}
    result.missing, result.unused = list(free_targets), list(free_sources)
    return result


def natural_key(name: str) -> list[list[int | str]]:
    """Sorts dense, dense_1, dense_2, dense_10 in that order."""
    return [
        [int(piece) if piece.isdigit() else piece for piece in re.split(r"(\d+)", part)]
        for part in name.split("/")
    ]


def slot_owner(name: str, names: Collection[str]) -> tuple[str, str] | None:
    """(variable, slot) if `name` is an optimizer slot such as `scope/w/Adam_1` of one of `names`."""
    owner, _, slot = name.rpartition("/")
    while owner:
        if owner in names:
            return owner, slot
        owner = owner.partition("/")[2]
    return None


def _oriented(
    mapping: Mapping[str, str], sources: Shapes, targets: Shapes
) -> list[tuple[str, str]]:
    """A mapping's entries as (source, target), under their full names."""
    pairs: list[tuple[str, str]] = []
    for left, right in mapping.items():
        for source, target in ((left, right), (right, left)):
            in_sources, in_targets = (
                matching_names(source, sources),
                matching_names(target, targets),
            )
            if len(in_sources) == len(in_targets) == 1:
                pairs += zip(in_sources, in_targets)
                break
        else:
            raise CheckpointError(
                f"The mapping entry {left!r}: {right!r} does not name one TF1 variable and one "
                f"weight. TF1 has {abbreviate(sources)}; the model has {abbreviate(targets)}."
            )
    for side in zip(*pairs):
        if twice := [name for name, count in collections.Counter(side).items() if count > 1]:
            raise CheckpointError(f"The mapping uses {twice[0]!r} twice. Give each name once.")
    return pairs


def matching_names(name: str, among: Collection[str]) -> list[str]:
    """What a mapping may mean by `name`: that very name, or else those that end with it."""
    name = name.removesuffix(":0")
    return [name] if name in among else [each for each in among if each.endswith("/" + name)]


def _by_name(sources: Shapes, targets: Shapes) -> list[tuple[str, str]]:
    """Names that are equal, or of which one ends with the other, and that no third name fits.

    `dense_1` in one model need not be `dense_1` in the other, as Keras counts across models.
    """
    if set(targets) <= set(sources):
        return [(name, name) for name in targets]
    by_tail = collections.defaultdict(list)
    for source in sources:
        by_tail[_words(source)[-2:]].append(source)
    sources_by_target = {}
    for target in targets:
        words = _words(target)
        if _is_automatic(words):
            continue
        fits = [
            s for s in by_tail[words[-2:]] if _words(s)[-len(words) :] == words[-len(_words(s)) :]
        ]
        fits = [target] if target in fits else fits
        if len(fits) == 1:
            sources_by_target[target] = fits[0]
    counts = collections.Counter(sources_by_target.values())
    return [(s, t) for t, s in sources_by_target.items() if counts[s] == 1 or s == t]


def _is_automatic(words: tuple[str, ...]) -> bool:
    layer = r"(dense|conv\dd|batch_normalization|layer_normalization|embedding)(_\d+)?"
    return len(words) > 1 and re.fullmatch(layer, words[-2]) is not None


def _words(name: str) -> tuple[str, ...]:
    *scopes, last = name.lower().split("/")
    return (*scopes, _SYNONYMS.get(last, last))


def _shape_and_kind(name: str, shape: Sequence[int | None]) -> Hashable:
    kind = _words(name)[-1]
    return tuple(shape), kind if kind in _KINDS else None


def _grouped(
    shapes: Shapes, key: Callable[[str, Sequence[int | None]], Hashable]
) -> dict[Hashable, list[str]]:
    groups = collections.defaultdict(list)
    for name, shape in shapes.items():
        groups[key(name, shape)].append(name)
    return groups


def _unnumbered(name: str) -> str:
    return re.sub(r"_?\d+", "", name)
