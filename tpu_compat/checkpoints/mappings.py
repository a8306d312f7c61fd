"""A mapping: which TF1 variables each Keras weight is made from. Also its JSON file."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

from tpu_compat import files, storage
from tpu_compat.checkpoints.layouts import Layout, Shapes
from tpu_compat.errors import InputFileError
from tpu_compat.types import NameMapping, StrPath

# Version 1 is a plain object of names, and has no such key.
FORMAT_VERSION = 2
_DEEPEST, _MOST_ELEMENTS = 8, 1 << 40
_LISTS = ("slice", "reorder", "transpose", "reshape", "add")


@dataclasses.dataclass
class WeightMapping:
    """How each Keras weight is made from TF1 variables."""

    layouts: dict[str, Layout] = dataclasses.field(default_factory=dict)
    # Of the TF1 variables. Saving back needs those that a layout changes.
    shapes: Shapes = dataclasses.field(default_factory=dict)
    # Name-to-name entries, which may be short, and may run either way.
    names: dict[str, str] = dataclasses.field(default_factory=dict)

    def save(self, path: StrPath) -> None:
        """Write the JSON file that `mapping=` takes, with a line for each weight."""
        changed = (n for each in self.layouts.values() if not each.is_plain for n in each.names)
        sections: dict[str, dict[str, object]] = {
            "weights": {name: _to_json(layout) for name, layout in self.layouts.items()},
            "shapes": {name: [*map(int, self.shapes[name])] for name in changed},
        }
        parts = [f' "format_version": {FORMAT_VERSION}']
        for title, rows in sections.items():
            lines = ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in rows.items())
            parts.append(f' "{title}": {{\n{lines}\n }}' if rows else f' "{title}": {{}}')
        storage.write_text(path, "{\n" + ",\n".join(parts) + "\n}\n")


class LoadedNames(dict[str, str]):
    """{weight: its first TF1 variable}. Given back as `mapping=`, it still has its layouts."""

    def __init__(self, mapping: WeightMapping) -> None:
        super().__init__({weight: each.names[0] for weight, each in mapping.layouts.items()})
        self.mapping = mapping


def read(given: NameMapping | None) -> WeightMapping:
    """From a WeightMapping, a dict, a JSON file's path, or None."""
    if isinstance(given, LoadedNames) and given == LoadedNames(given.mapping):
        return given.mapping
    if given is None or isinstance(given, WeightMapping):
        return given or WeightMapping()
    entries: Any = given
    if not isinstance(given, Mapping):
        entries = files.read_json_object(entries)
    if "format_version" not in entries:
        # A variable stands for its name.
        names = {k: getattr(v, "path", None) or getattr(v, "name", v) for k, v in entries.items()}
        for key, value in names.items():
            if not (isinstance(key, str) and isinstance(value, str)):
                raise InputFileError(
                    f"A mapping pairs names with names, got {key!r}: {value!r}. Layouts go under "
                    f'"weights", beside "format_version": {FORMAT_VERSION}.'
                )
        return WeightMapping(names=names)
    if entries["format_version"] != FORMAT_VERSION:
        raise InputFileError(
            f"The mapping has format version {entries['format_version']!r}, and this tpu_compat "
            f"reads version {FORMAT_VERSION}. Upgrade tpu_compat."
        )
    weights, shapes = entries.get("weights"), entries.get("shapes", {})
    if entries.keys() - {"format_version", "weights", "shapes"} or not (
        isinstance(weights, Mapping) and isinstance(shapes, Mapping)
    ):
        raise InputFileError(
            'A mapping holds "format_version", and objects "weights" and "shapes".'
        )
    return WeightMapping(
        {name: _from_json(name, entry, _DEEPEST) for name, entry in weights.items()},
        {name: _numbers(name, "shape", shape) for name, shape in shapes.items()},
    )


def _to_json(layout: Layout) -> object:
    if layout.is_plain:
        return layout.source
    entry: dict[str, object] = {"from": layout.source}
    if not isinstance(layout.source, str):
        entry = {"from": [*map(_to_json, layout.source)], "concat": layout.concat}
    plain = Layout("")
    steps = {key: getattr(layout, key) for key in _LISTS}
    return entry | {key: value for key, value in steps.items() if value != getattr(plain, key)}


def _from_json(weight: str, entry: Any, depth: int) -> Layout:
    if isinstance(entry, str):
        return Layout(entry.removesuffix(":0"))
    if not isinstance(entry, Mapping) or not entry.get("from") or not depth:
        raise _wrong(weight, 'must be a name, or an object with "from"')
    if unknown := entry.keys() - {"from", "concat", *_LISTS}:
        raise _wrong(weight, f"has {min(unknown)!r}, which is none of concat, {', '.join(_LISTS)}")
    steps: dict[str, Any] = {k: _numbers(weight, k, entry[k]) for k in _LISTS if k in entry}
    if len(steps.get("slice", "abc")) != 3:
        raise _wrong(weight, "needs its slice as [axis, start, stop]")
    source, (axis,) = entry["from"], _numbers(weight, "concat", [entry.get("concat", 0)])
    if isinstance(source, str) and "concat" not in entry:
        return Layout(source.removesuffix(":0"), **steps)
    pieces = source if isinstance(source, list | tuple) else [source]
    return Layout(tuple(_from_json(weight, each, depth - 1) for each in pieces), axis, **steps)


def _numbers(name: str, key: str, given: object) -> tuple[Any, ...]:
    def fits(number: Any) -> bool:
        if key == "add":
            return type(number) in (int, float) and abs(number) < _MOST_ELEMENTS
        return type(number) is int and 0 <= number < _MOST_ELEMENTS

    kind = "numbers" if key == "add" else "whole numbers from 0 up"
    if not isinstance(given, list | tuple) or not all(map(fits, given)):
        raise _wrong(name, f"needs {kind} for its {key}, got {given!r:.80}")
    if key == "shape" and math.prod(given) >= _MOST_ELEMENTS:
        raise _wrong(name, "has a shape that no variable can have")
    return tuple(given)


def _wrong(name: str, problem: str) -> InputFileError:
    return InputFileError(f"The mapping's entry for {name!r} {problem}.")
