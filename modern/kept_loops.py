"""Keeps the last few traced loops, for later calls of the process that take the same step."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from tpu_compat.modern.xla.compiled_step import Outline
from tpu_compat.types import ConcreteFunction, Tensor

# Training and evaluating two models in turn, without XLA and with it. Each holds on to its graph.
_MOST = 8


class StepIdentity(NamedTuple):
    """Steps with equal digests compute the same, each on its own variables and tables."""

    digest: bytes
    handles: Sequence[Tensor]


@dataclasses.dataclass(frozen=True)
class TracedLoop:
    """The function has let go of what it captured, which is to follow its own arguments."""

    function: ConcreteFunction
    captured: Sequence[Tensor]
    outline: Outline


# In place of `captured`, each has those tensors' places among the handles.
_kept: collections.deque[tuple[Hashable, TracedLoop, list[int]]] = collections.deque(maxlen=_MOST)


def keep(form: Hashable, identity: StepIdentity | None, loop: TracedLoop) -> None:
    """`form` is all else that the trace depends on, such as the shapes of the batches."""
    if identity is None:
        return
    places = {id(handle): at for at, handle in enumerate(identity.handles)}
    if all(id(each) in places for each in loop.captured):
        bare = dataclasses.replace(loop, captured=())
        _kept.append(((form, identity.digest), bare, [places[id(each)] for each in loop.captured]))


def find(form: Hashable, identify: Callable[[], StepIdentity | None]) -> TracedLoop | None:
    """A kept loop, on the handles of the step that asks."""
    if _kept and (identity := identify()):
        for key, loop, places in list(_kept):
            if key == (form, identity.digest):
                return dataclasses.replace(loop, captured=[identity.handles[at] for at in places])
    return None
