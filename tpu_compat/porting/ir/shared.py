"""What all modes of a port share: its variables, layers and data, and what is left for a person."""

from __future__ import annotations

import collections
import dataclasses
import glob
import hashlib
import os
import re
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np

from tpu_compat.errors import ConversionError
from tpu_compat.porting.ir import naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.origins import Bound, Extent, Place, Source, TensorKey, leaves


class Unported(NamedTuple):
    """Something of the original's that the port does not do."""

    where: str  # `file:line`, or "" where no line says it
    what: str

    def __str__(self) -> str:
        return f"{self.where}: {self.what}" if self.where else self.what


def located(place: Place) -> str:
    return f"{place.file}:{place.line}" if place.line else place.file


def refusal(place: Place | None, what: str, advice: str = "") -> ConversionError:
    where = f"{located(place)}: " if place and place.file else ""
    advice = advice or "Port that part by hand, or stay on the modern backend."
    return ConversionError(f"{where}{what}, which `port` cannot write. {advice}")


@dataclasses.dataclass
class VariableFacts:
    """A TF1 variable."""

    name: str
    shape: list[int]
    dtype: str
    trainable: bool
    place: Place
    sizes: list[ir.Lit] = dataclasses.field(default_factory=list)  # the shape, as the author had it
    initializer: ir.Expr | None = None  # Keras's. None if there is none like it
    fill: object = None  # the one number that it starts at, if it does
    values: np.ndarray | None = None  # or the numbers
    copies: str = ""  # or the variable whose first value it takes
    called: str = ""  # the author's name for one that TensorFlow calls just `Variable`
    is_used: bool = False
    regularizer: ir.Expr | None = None

    @property
    def telling_name(self) -> str:
        return re.sub(r"Variable(_\d+)?$", self.called, self.name) if self.called else self.name


@dataclasses.dataclass
class SharedState:
    """The state that all modes share. Rules add to it."""

    # The starting checkpoint's scalars, by name.
    counters: Mapping[str, float] = dataclasses.field(default_factory=dict)
    # Whether to write stock layers and optimizers, and keras.ops.
    uses_keras: bool = True
    # For JAX: whether it has a version of this call of TensorFlow's.
    runs_on_jax: Callable[[ir.Invoke], object] | None = None
    variables: dict[str, VariableFacts] = dataclasses.field(default_factory=dict)
    members: dict[Hashable, ir.Member] = dataclasses.field(default_factory=dict)
    # The layer or optimizer that holds a variable.
    holders: dict[str, ir.Member] = dataclasses.field(default_factory=dict)
    arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    # Python that was carried over into inputs.py, by the name that it defines, and its data.
    carried: dict[str, str] = dataclasses.field(default_factory=dict)
    carried_data: dict[str, object] = dataclasses.field(default_factory=dict)
    carried_objects: dict[Hashable, tuple[str, object]] = dataclasses.field(default_factory=dict)
    # Names that the generated modules define or import.
    reserved: frozenset[str] = frozenset()
    files: dict[str, None] = dataclasses.field(default_factory=dict)
    # Copies a file into the port, if need be or if it is told to, and returns its name there.
    place_file: Callable[[str, bool], str | None] = lambda path, always: None
    unported: list[Unported] = dataclasses.field(default_factory=list)
    # What the port lacks, and the original's results depend on. It is then never called the same.
    gaps: list[Unported] = dataclasses.field(default_factory=list)
    # The tensors that give a Keras metric's result.
    metric_results: dict[TensorKey, ir.Expr] = dataclasses.field(default_factory=dict)
    has_other_floats: bool = False
    runs_ops_again: bool = False  # a hook runs a train op several times in a step
    # Lists of words, by their names in vocabularies.py.
    vocabularies: dict[str, list[object]] = dataclasses.field(default_factory=dict)
    # Why some calls were not written in the most readable way, each with its file and line.
    declined: dict[str, None] = dataclasses.field(default_factory=dict)
    _array_names: dict[Hashable, str] = dataclasses.field(default_factory=dict)
    _alike: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    @property
    def for_jax(self) -> bool:
        return self.runs_on_jax is not None

    def leave(self, place: Place | None, what: str) -> None:
        feature = Unported(located(place) if place else "", what)
        if feature not in self.unported:
            self.unported.append(feature)

    def gap(self, what: Unported) -> None:
        self.gaps += [what] * (what not in self.gaps)

    def hold(self, key: Hashable, member: ir.Member) -> ir.Member:
        member = self.members.setdefault(key, member)
        self.holders.update(dict.fromkeys(member.weights, member))
        return member

    def file(self, path: str | bytes, is_pattern: bool = False, is_asset: bool = False) -> ir.Expr:
        """A file or a pattern that the port reads. It runs from another folder than the original."""
        text = os.fsdecode(path)
        if "://" in text:
            self.files.setdefault(text)
            return ir.Lit(text, "path")
        if is_pattern and not os.path.isabs(text):
            text = os.path.join(glob.escape(os.getcwd()), text)
        text = os.path.abspath(text)
        self.files.setdefault(text)
        if name := self.place_file(text, is_asset):
            return ir.invoke("data_pattern" if is_pattern else "data_file", ir.Const(name))
        return ir.Lit(text, "path")

    def array(self, value: np.ndarray, hint: str) -> str:
        """Put an array into arrays.npz, and return its name there."""
        key = value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).digest()
        if key not in self._array_names:
            name = naming.snake(hint, "array")
            if name in self.arrays or name in ("file", "allow_pickle"):
                self._alike[name] += 1
                name = naming.fresh(f"{name}_{self._alike[name] + 1}", self.arrays)
            self._array_names[key], self.arrays[name] = name, value
        return self._array_names[key]

    def data(self, stored: object, hint: str) -> str:
        """Put a value into data.json, and return its name there."""
        alike = (known for known, other in self.carried_data.items() if other == stored)
        name = next(alike, None) or naming.fresh(hint, self.carried_data)
        self.carried_data[name] = stored
        return name

    def vocabulary(self, words: list[object], hint: str) -> ir.Expr:
        alike = (name for name, known in self.vocabularies.items() if known == words)
        name = next(alike, None) or naming.fresh(naming.snake(hint).upper(), self.vocabularies)
        self.vocabularies[name] = words
        return ir.Name(f"vocabularies.{name}")

    def setting_behind(self, source: Source | None) -> Source | None:
        """A size that was read off a tensor's last axis is the width of the layer that made it."""
        while isinstance(source, Bound) and isinstance(leaves(source)[0], Extent):
            source = source.given
        if not isinstance(source, Extent):
            return source
        op, index = source.tensor
        todo, seen = [op.outputs[index]], set()
        for tensor in todo if source.axis in (-1, todo[0].shape.rank - 1) else ():
            for each in tensor.op.inputs:
                facts = self.variables.get(each.op.name)
                if (
                    facts
                    and facts.shape[-1:] == [source.value]
                    and getattr(facts.sizes[-1], "source", None)
                ):
                    return facts.sizes[-1].source
                if (
                    each.op not in seen
                    and each.shape.rank
                    and each.shape.as_list()[-1] == source.value
                ):
                    seen.add(each.op)
                    todo.append(each)
        return None
