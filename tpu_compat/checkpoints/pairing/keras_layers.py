"""A Keras model's weights, and the TF1 variables that its kinds of layers answer to."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tpu_compat import internals
from tpu_compat.checkpoints import names
from tpu_compat.checkpoints.layouts import Layout, Shapes
from tpu_compat.errors import CheckpointError
from tpu_compat.types import KerasModel, Weight

# TF1's LSTM has its gates as i, j, f, o, and Keras's as i, f, j, o. TF1's GRU has r, z.
_LSTM_GATES, _GRU_GATES = (0, 2, 1, 3), (1, 0)


class Form(NamedTuple):
    """Some weights of one layer, as made from the variables that TF1 has in their place."""

    variables: dict[str, list[int]]
    layouts: dict[str, Layout]
    # The weight that takes an LSTM's forget_bias, which TF1 adds at each call and Keras does not.
    forget_gate: str | None = None


@dataclasses.dataclass
class Structure:
    """What is known of a model beyond its weights' names and shapes."""

    # For each weight, a name with attributes in place of automatic names: blocks_0/query/kernel.
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)
    # Each layer that TF1 lays out otherwise, with its own weights' names.
    layers: list[tuple[KerasModel, list[str]]] = dataclasses.field(default_factory=list)
    # The names that Keras made up from layers' classes, such as dense_2.
    automatic: set[str] = dataclasses.field(default_factory=set)

    @classmethod
    def of(cls, model: KerasModel, weights: Mapping[str, Weight]) -> Structure:
        by_id, structure = {id(weight): name for name, weight in weights.items()}, cls()
        for path, layer in _layers(model, (), set()):
            own = [by_id[id(w)] for w in internals.keras.own_weights(layer) if id(w) in by_id]
            for name in own:
                last = name.rpartition("/")[2]
                if re.fullmatch(r"[Vv]ariable(_\d+)?", last):
                    last = _attributes(layer).get(id(weights[name]), last)
                structure.aliases.setdefault(name, "/".join([*path, last]))
            structure.automatic.update([layer.name] * _is_unnamed(layer))
            if own and _kind(layer):
                structure.layers.append((layer, own))
        return structure


def form_of(layer: KerasModel, own: Shapes, sources: Shapes) -> Form | None:
    """A layer's TF1 form, or None if the sources have it as Keras does, or not at all."""
    there = {tuple(shape) for shape in sources.values()}
    (kernel, shape), *rest = own.items()
    if _kind(layer) == "EinsumDense":
        return None if tuple(shape) in there else _as_dense(layer.equation, own)
    (recurrent, (units, width)), *bias = rest
    rows, scope = shape[0] + units, kernel.rpartition("/")[0]
    kept = (s for n, s in sources.items() if names.parts(n)[-1] == "recurrent_kernel")
    first_width = 2 * units if _kind(layer) == "GRUCell" else width
    if [units, width] in map(list, kept) or (rows, first_width) not in there:
        return None
    cuts = {kernel: (0, 0, shape[0]), recurrent: (0, shape[0], rows)}
    if _kind(layer) != "GRUCell":
        gates = _LSTM_GATES if _kind(layer) == "LSTMCell" else ()
        layouts = {name: Layout(kernel, slice=cut, reorder=gates) for name, cut in cuts.items()}
        layouts.update({name: Layout(name, reorder=gates) for name, _ in bias})
        variables = {kernel: [rows, width], **{name: [width] for name, _ in bias}}
        return Form(variables, layouts, bias[0][0] if bias and gates else None)
    if layer.reset_after:
        raise CheckpointError(
            f"{scope} has reset_after=True, and so applies its reset gate after the matrix product. "
            "TF1's GRUCell applies it before, and no layout of the weights makes up for that. "
            "Build the GRU with reset_after=False."
        )

    def joined(last: str, cut: tuple[int, int, int] | None, axis: int) -> Layout:
        gates = Layout(f"{scope}/gates/{last}", slice=cut, reorder=_GRU_GATES)
        return Layout((gates, Layout(f"{scope}/candidate/{last}", slice=cut)), axis)

    layouts = {name: joined("kernel", cut, 1) for name, cut in cuts.items()}
    layouts.update({name: joined("bias", None, 0) for name, _ in bias})
    variables = {}
    for part, size in (("gates", 2 * units), ("candidate", units)):
        variables[f"{scope}/{part}/kernel"] = [rows, size]
        variables.update({f"{scope}/{part}/bias": [size] for _ in bias})
    return Form(variables, layouts)


def _as_dense(equation: str, own: Shapes) -> Form:
    """A kernel's axes go in if the result lacks them, as in "abc,cde->abde"."""
    (kernel, shape), *bias = own.items()
    _, axes, result = re.split(",|->", equation.replace(" ", ""))
    order = sorted(range(len(axes)), key=lambda at: result.find(axes[at]))
    rows = math.prod(shape[at] for at in order if axes[at] not in result)
    back = () if order == sorted(order) else tuple(map(order.index, range(len(order))))
    layout = Layout(kernel, reshape=tuple(shape[at] for at in order))
    variables = {kernel: [rows, math.prod(shape) // rows]}
    layouts = {kernel: Layout((layout,), transpose=back) if back else layout}
    for name, size in bias:
        variables[name] = [math.prod(size)]
        layouts[name] = Layout(name, reshape=tuple(size) if len(size) > 1 else None)
    return Form(variables, layouts)


def _kind(layer: KerasModel) -> str | None:
    kinds = ("LSTMCell", "GRUCell", "SimpleRNNCell", "EinsumDense")
    classes = (cls for cls in type(layer).__mro__ if "legacy" not in cls.__module__)
    found = next((cls.__name__ for cls in classes if cls.__name__ in kinds), None)
    return found if hasattr(layer, "kernel") else None


def _layers(
    layer: KerasModel, path: Sequence[str], seen: set[int]
) -> Iterator[tuple[Sequence[str], KerasModel]]:
    seen.add(id(layer))
    yield path, layer
    attributes = _attributes(layer)
    for child in internals.keras.sublayers(layer):
        if id(child) not in seen:
            name = attributes.get(id(child), child.name) if _is_unnamed(child) else child.name
            yield from _layers(child, [*path, name], seen)


def _is_unnamed(layer: KerasModel) -> bool:
    bare = re.sub(r"_\d+$", "", layer.name).replace("_", "")
    return bare == type(layer).__name__.lower().replace("_", "")


def _attributes(layer: KerasModel) -> dict[int, str]:
    """The name under which a layer keeps each thing, by its id."""
    found: dict[int, str] = {}
    for name, value in vars(layer).items():
        if name.startswith("_"):
            continue
        members: Any = ()
        if isinstance(value, list | tuple | Mapping):
            members = value.items() if isinstance(value, Mapping) else enumerate(value)
        found.update({id(member): f"{name}_{key}" for key, member in members})
        found[id(value)] = name
    return found
