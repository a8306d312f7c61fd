"""What a recording holds of a random op. Python 3.7 imports this for its annotations only."""

from __future__ import annotations

from typing import TypedDict


class Drawn(TypedDict):
    """What one random op did in a step, or in the survey of an input."""

    site: int
    name: str
    kind: str
    shape: list[int]
    dtype: str
    calls: int  # on all replicas, and in all turns of its loop
    key: list[int] | None  # None: it gave its real numbers
    real: list[int]  # a digest of each of its first real draws
