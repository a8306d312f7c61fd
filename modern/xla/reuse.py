"""One XLA function for all that compute the same, in a step or in later calls of the process.

XLA knows its programs by the function's name, so a function that is used again is not compiled again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence

from tpu_compat.graph import digests
from tpu_compat.modern.xla import cpu_policy
from tpu_compat.types import ConcreteFunction, Op, Tensor


def function_for(
    digest: bytes, handles: Sequence[Tensor], make: Callable[[], ConcreteFunction | None]
) -> ConcreteFunction | None:
    """What `make` gave for this digest before, or else now. It must hold no variable.

    `handles` are those that it will be given. Whether XLA takes it depends on where they lie.
    """
    slot = _slot(digest, frozenset(handle.device for handle in handles))
    slot[0] = slot[0] or make()
    return slot[0]


@functools.lru_cache(maxsize=64)
def _slot(digest: bytes, devices: frozenset[str]) -> list[ConcreteFunction | None]:
    return [None]


class Signatures:
    """Digests that are equal only for ops, or groups of ops, that make the same XLA program."""

    def __init__(self, constants: Collection[Op]) -> None:
        self._constants = constants
        self._known: dict[Op, bytes] = {}

    def of_op(self, op: Op) -> bytes:
        """With the shapes of its inputs, and the values of those that are constant."""
        for each in cpu_policy.after_its_constants(op, self._constants, self._known):
            describe = _form if each.type in cpu_policy.SHAPES else self._input
            kind = digests.kind_of(each.graph, each.node_def, {})
            parts = [*kind, *map(describe, each.inputs), *map(_form, each.outputs)]
            self._known[each] = digests.joined(parts)
        return self._known[op]

    def of_region(
        self, ops: Sequence[Op], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> bytes:
        tensors = (*inputs, *(tensor for op in ops for tensor in op.outputs))
        places = {tensor.name: at for at, tensor in enumerate(tensors)}
        wiring = [
            [places.get(t.name) for t in each] for each in (*(op.inputs for op in ops), outputs)
        ]
        return digests.joined([repr(wiring).encode(), *map(_form, inputs), *map(self.of_op, ops)])

    def _input(self, tensor: Tensor) -> bytes:
        if tensor.op not in self._constants:
            return _form(tensor)
        return self._known[tensor.op] + str(tensor.value_index).encode()


def _form(tensor: Tensor) -> bytes:
    return f"{tensor.dtype.name}{tensor.shape}".encode()
