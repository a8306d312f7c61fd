"""Which input of the candidate answers to which of the reference's."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np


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
