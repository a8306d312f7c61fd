"""How a Keras weight is made from TF1 variables, and how it goes back into them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat.errors import CheckpointError
from tpu_compat.types import Tensor

Shapes = Mapping[str, Sequence[Any]]


@dataclasses.dataclass(frozen=True)
class Layout:
    """Takes `source`, and applies whichever of the further fields are set, in their order."""

    source: str | tuple[Layout, ...]  # a variable's name, or pieces to join along `concat`
    concat: int = 0
    slice: tuple[int, int, int] | None = None  # axis, start, stop
    reorder: tuple[int, ...] = ()  # equal blocks of the last axis
    transpose: tuple[int, ...] = ()
    reshape: tuple[int, ...] | None = None
    add: tuple[float, ...] = ()  # one number for each equal block of the last axis

    @property
    def is_plain(self) -> bool:
        return isinstance(self.source, str) and self == Layout(self.source)

    @property
    def is_whole(self) -> bool:
        """Whether it is all of one variable, so that the two have the same norm."""
        return isinstance(self.source, str) and not self.slice and not any(self.add)

    @property
    def names(self) -> list[str]:
        if isinstance(self.source, str):
            return [self.source]
        return list(dict.fromkeys(name for piece in self.source for name in piece.names))

    def over(self, inner: Callable[[str], Layout]) -> Layout:
        """With each variable replaced by a layout."""
        if not isinstance(self.source, str):
            return dataclasses.replace(self, source=tuple(p.over(inner) for p in self.source))
        below = inner(self.source)
        if self.is_plain:
            return below
        return dataclasses.replace(self, source=below.source if below.is_plain else (below,))

    def without_offset(self) -> Layout:
        """For a gradient, or a slot that sums gradients up."""
        source = self.source
        pieces = source if isinstance(source, str) else tuple(p.without_offset() for p in source)
        return dataclasses.replace(self, source=pieces, add=())

    def apply(self, read: Callable[[str], Any]) -> Any:
        """The weight. `read` gives a variable's value, as an array or as a tensor."""
        if isinstance(self.source, str):
            value = read(self.source)
        else:
            value = _joined([piece.apply(read) for piece in self.source], self.concat)
        library = tf if tf.is_tensor(value) else np
        if self.slice:
            value = value[_range(*self.slice)]
        if self.reorder:
            value = _reordered(value, self.reorder)
        if self.transpose:
            value = library.transpose(value, self.transpose)
        if self.reshape is not None:
            value = library.reshape(value, self.reshape)
        return value + self._offset(value) if any(self.add) else value

    def undo(self, value: np.ndarray, shapes: Shapes) -> Iterator[tuple[str, np.ndarray]]:
        """Each variable's share of the weight `value`, with zeros where other weights go."""
        joined, _, turned, _ = self._stages(shapes)
        value = np.reshape(value - self._offset(value) if any(self.add) else value, turned)
        if self.transpose:
            value = np.transpose(value, np.argsort(self.transpose))
        if self.reorder:
            value = _reordered(value, np.argsort(self.reorder))
        if self.slice:
            part, value = value, np.zeros(joined, value.dtype)
            value[_range(*self.slice)] = part
        if isinstance(self.source, str):
            yield self.source, value
            return
        ends = np.cumsum([piece.shape(shapes)[self.concat] for piece in self.source])
        for piece, part in zip(self.source, np.split(value, ends[:-1], self.concat)):
            yield from piece.undo(part, shapes)

    def shape(self, shapes: Shapes) -> list[Any]:
        return self._stages(shapes)[-1]

    def _stages(self, shapes: Shapes) -> list[list[Any]]:
        """The shape when joined, sliced, transposed and reshaped. Raises if a step cannot apply."""

        def require(holds: bool, step: str, shape: object) -> None:
            if not holds:
                raise CheckpointError(
                    f"The mapping's {step} {getattr(self, step)} does not fit {self.names[0]}, "
                    f"which at that point has shape {shape}. Mend the mapping."
                )

        if isinstance(self.source, str):
            joined = list(shapes[self.source])
        else:
            pieces, axis = [piece.shape(shapes) for piece in self.source], self.concat
            rests = {(*each[:axis], None, *each[axis + 1 :]) for each in pieces}
            require(len(rests) == 1 and all(axis < len(each) for each in pieces), "concat", pieces)
            joined = [sum(p[axis] for p in pieces) if d is None else d for d in rests.pop()]
        sliced = list(joined)
        if self.slice:
            axis, start, stop = self.slice
            require(axis < len(joined) and start < stop <= joined[axis], "slice", joined)
            sliced[axis] = stop - start
        if blocks := len(self.reorder):
            whole = bool(sliced) and sliced[-1] % blocks == 0
            require(whole and sorted(self.reorder) == [*range(blocks)], "reorder", sliced)
        turned = sliced
        if self.transpose:
            require(sorted(self.transpose) == [*range(len(sliced))], "transpose", sliced)
            turned = [sliced[axis] for axis in self.transpose]
        final = turned
        if self.reshape is not None:
            require(math.prod(self.reshape) == math.prod(turned), "reshape", turned)
            final = list(self.reshape)
        require(not self.add or (bool(final) and final[-1] % len(self.add) == 0), "add", final)
        return [joined, sliced, turned, final]

    def _offset(self, like: np.ndarray | Tensor) -> np.ndarray:
        dtype = getattr(like.dtype, "as_numpy_dtype", like.dtype)
        return np.repeat(np.asarray(self.add, dtype), like.shape[-1] // len(self.add))

    def __str__(self) -> str:
        text = self.source if isinstance(self.source, str) else " + ".join(map(str, self.source))
        if self.slice:
            axis, start, stop = self.slice
            text += f"[{':, ' * axis}{start}:{stop}]"
        steps = {
            "reordered": self.reorder,
            "transposed": self.transpose,
            "reshaped": self.reshape is not None,
            f"plus {max(self.add, key=abs, default=0):g} on one block": any(self.add),
        }
        done = [word for word, used in steps.items() if used]
        return f"{text} ({', '.join(done)})" if done else text


def put_back(values: Iterable[tuple[Layout, np.ndarray]], shapes: Shapes) -> dict[str, np.ndarray]:
    """The TF1 variables that these weights were made from."""
    variables: dict[str, np.ndarray] = {}
    for layout, value in values:
        for name, part in layout.undo(np.asarray(value), shapes):
            variables[name] = variables[name] + part if name in variables else part
    return variables


def check_one_to_one(layouts: Iterable[Layout], shapes: Shapes) -> None:
    """Refuse layouts that are not one to one: they could not be saved back, or train alike."""
    layouts = [layout.without_offset() for layout in layouts]
    cut = {name for layout in layouts if not layout.is_whole for name in layout.names}
    whole = [layout.names[0] for layout in layouts if layout.is_whole]
    ones = ((e, np.ones(e.shape(shapes), np.uint16)) for e in layouts if cut & {*e.names})
    uses = put_back(ones, shapes)
    if len(set(whole)) < len(whole):
        uses.update({name: np.full(1, whole.count(name)) for name in whole})
    for name, count in uses.items():
        if count.max() > 1:
            raise CheckpointError(f"The mapping uses {name!r} twice. Give each part of it once.")
        if count.min() < 1:
            raise CheckpointError(f"The mapping leaves a part of {name!r} out. Give all of it.")


def _range(axis: int, start: int, stop: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, stop))


def _joined(pieces: Sequence[Any], axis: int) -> Any:
    if len(pieces) == 1:
        return pieces[0]
    return tf.concat(pieces, axis) if tf.is_tensor(pieces[0]) else np.concatenate(pieces, axis)


def _reordered(value: Any, order: Any) -> Any:
    size = value.shape[-1] // len(order)
    return _joined([value[..., at * size : (at + 1) * size] for at in order], -1)
