"""The list of weights that train.py goes over, and tests that pick some of them by their paths."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from tpu_compat.errors import ConversionError
from tpu_compat.porting.code.expressions import Cases
from tpu_compat.porting.shaping import modes
from tpu_compat.porting.shaping.weight_loop import case_of


class WeightLists:
    """`paths` has the Keras path of each of the model's TF1 variables, in the order of model.weights."""

    def __init__(self, paths: Mapping[str, str], trainable: list[str]) -> None:
        self._paths = {case_of(name): path for name, path in paths.items()}
        self.everything, self.trainable = [*paths], trainable

    def covering(self, names: Collection[str]) -> tuple[list[str], str]:
        """The shortest of a model's lists that has these, and its attribute."""
        is_enough = set(names) <= set(self.trainable)
        return (self.trainable, "trainable_weights") if is_enough else (self.everything, "weights")

    def condition(self, cases: Cases, among: Cases) -> str:
        """For a Printer, which has modes to tell apart too."""
        if not cases <= self._paths.keys():
            return modes.condition(cases, among)
        options = [
            (self._words(chosen, among - chosen), word)
            for chosen, word in ((cases, ""), (among - cases, "not "))
        ]
        found = [(len(words), len(prefix), words, prefix) for words, prefix in options if words]
        if not found:
            raise ConversionError(
                "Weights that the update treats apart have the same path in Keras."
            )
        *_, words, prefix = min(found)
        return f"{prefix}is_named(weight, {', '.join(map(repr, words))})"

    def _words(self, chosen: Cases, others: Cases) -> list[str] | None:
        """Few pieces of text, of which each chosen path has one, and no other path has any."""
        left, barred = (
            sorted(self._paths[each] for each in chosen),
            [self._paths[each] for each in others],
        )
        pieces = sorted(
            {piece for path in left for piece in _pieces(path)},
            key=lambda p: (p.count("/"), -len(p), p),
        )
        usable = [piece for piece in pieces if not any(piece in path for path in barred)]
        words = []
        while left:
            best = max(usable, key=lambda piece: sum(piece in path for path in left), default="\0")
            if not any(best in path for path in left):
                return None
            words.append(best)
            left = [path for path in left if best not in path]
        return words


def _pieces(path: str) -> set[str]:
    steps = path.split("/")
    runs = {"/".join(steps[a:b]) for a in range(len(steps)) for b in range(a + 1, len(steps) + 1)}
    return runs | {found for step in steps for found in re.findall(r"(?:layer|batch)_norm", step)}
