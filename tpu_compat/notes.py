"""Typed records that we keep about other people's objects: an estimator, a graph, a weight.

A record is one attribute of its owner, so that it ends with the owner and goes along with a copy.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import dataclasses
from typing import Any, TypeVar

_Kind = TypeVar("_Kind", bound="Notes")


@dataclasses.dataclass(frozen=True)
class Notes:
    """Subclass it as a frozen dataclass in which every field has a default."""

    @classmethod
    def of(cls: type[_Kind], owner: object) -> _Kind:
        return getattr(owner, cls._attribute(), None) or cls()

    @classmethod
    def update(cls, owner: object, **fields: Any) -> None:
        setattr(owner, cls._attribute(), dataclasses.replace(cls.of(owner), **fields))

    @classmethod
    def _attribute(cls) -> str:
        return f"__{cls.__name__}__"  # Keras skips such names when it looks for state to save
