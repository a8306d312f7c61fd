"""Tests that pick some of a loop's weights by their paths."""

from __future__ import annotations

import re

from tpu_compat.errors import ConversionError
from tpu_compat.porting.ir import modes
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.weights import WeightOrder, case_of


class WeightTests:
    """Writes them for one model."""

    def __init__(self, order: WeightOrder) -> None:
        self._paths = {case_of(name): path for name, path in order.paths.items()}

    def condition(self, cases: ir.Cases, among: ir.Cases) -> str:
        """A Context's `condition`, which has modes to tell apart too."""
        if not cases <= self._paths.keys():
            return modes.test_for(cases, among).text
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

    def _words(self, chosen: ir.Cases, others: ir.Cases) -> list[str] | None:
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
