"""Finds the layout of each weight of a model in the TF1 variables."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Mapping

from tpu_compat.checkpoints import names
from tpu_compat.checkpoints.layouts import Layout, Shapes, check_one_to_one
from tpu_compat.checkpoints.mappings import WeightMapping
from tpu_compat.checkpoints.pairing import forget_bias
from tpu_compat.checkpoints.pairing.keras_layers import Form, Structure, form_of
from tpu_compat.checkpoints.pairing.matching import Matcher, Pairing
from tpu_compat.errors import CheckpointError, abbreviate

_NUMBER = re.compile(r"_\d+$")


def pair_up(
    sources: Shapes,
    targets: Shapes,
    mapping: WeightMapping | None = None,
    structure: Structure | None = None,
    forget_biases: Mapping[str, float] | None = None,
    in_creation_order: bool = True,
) -> Pairing:
    """Match by `mapping`, then by names and their parts, then by order and shape.

    Args:
      sources: names and shapes, such as a checkpoint's.
      targets: names and shapes, in creation order.
      structure: of the Keras model whose weights the targets are.
      forget_biases: as found in the TF1 graph, if there is one.
    """
    mapping, structure = mapping or WeightMapping(), structure or Structure()
    wholes = {} if targets.keys() & sources.keys() == targets.keys() else _wholes(sources, targets)
    wholes = {name: wholes.get(name) or Layout(name) for name in _whole_names(sources, wholes)}
    offered = {name: layout.shape(sources) for name, layout in wholes.items()}
    given = _given_layouts(_renumbered(mapping.layouts, targets, structure), offered, targets)
    taken = {name for layout in given.values() for name in layout.names}
    offered = {name: shape for name, shape in offered.items() if name not in taken}

    # What is matched is the model as TF1 would have laid it out.
    forms = {n: Form({n: list(shape)}, {n: Layout(n)}) for n, shape in targets.items()}
    aliases = dict(structure.aliases)
    for layer, own in structure.layers:
        if given.keys().isdisjoint(own):
            if form := form_of(layer, {name: targets[name] for name in own}, offered):
                forms.update(dict.fromkeys(own, form))
                old, new = (each.rpartition("/")[0] for each in (own[0], aliases[own[0]]))
                aliases.update({name: new + name.removeprefix(old) for name in form.variables})
    forms = {name: form for name, form in forms.items() if name not in given}
    wanted = {name: shape for form in forms.values() for name, shape in form.variables.items()}
    pairs = _oriented(mapping.names, offered, wanted, forms)
    found = Matcher(offered, wanted, aliases, in_creation_order).run(pairs)

    result = Pairing(unused=[part for name in found.unused for part in wholes[name].names])
    for name in targets:
        layout, how = given.get(name), "mapping"
        if layout is None:
            layout = forms[name].layouts[name]
            first = layout.names[0]
            if not found.layouts.keys() >= {*layout.names}:
                if first in found.misshapen:
                    result.misshapen[name] = wholes[found.misshapen[first]].names[0]
                else:
                    result.missing.append(name)
                continue
            if first in found.ambiguous:
                result.ambiguous[name] = found.ambiguous[first]
                result.arbitrary |= {name} if first in found.arbitrary else set()
            layout, how = layout.over(found.layouts.__getitem__), found.how[first]
            if forms[name].forget_gate == name:
                layout = _with_forget_bias(layout, forget_biases or {}, result.assumed)
        result.layouts[name], result.how[name] = layout.over(wholes.__getitem__), how
    return result


def _with_forget_bias(layout: Layout, found: Mapping[str, float], assumed: list[str]) -> Layout:
    name = layout.names[0]
    value = forget_bias.of_variable(name, found)
    if value is None:
        value = 0.0 if "cudnn" in name else 1.0
        assumed.append(f"{name} had TF1's default forget_bias of {value:g}")
    return dataclasses.replace(layout, add=(0.0, value, 0.0, 0.0) if value else ())


def _wholes(sources: Shapes, targets: Shapes) -> dict[str, Layout]:
    """Partitioned variables. A graph has their parts, and does not say along which axis."""
    groups = collections.defaultdict(list)
    for name in sources:
        if part := re.fullmatch(r"(.+)/part_\d+", name):
            groups[part[1]].append(name)
    wanted, wholes = [list(shape) for shape in targets.values()], {}
    for whole, parts in groups.items():
        if any(names.parts(target)[-1] == "part_0" for target in targets):
            continue
        parts.sort(key=names.natural_key)
        shapes = [list(sources[part]) for part in parts]
        uneven = [axis for axis, sizes in enumerate(zip(*shapes)) if len(set(sizes)) > 1]
        options = [Layout((*map(Layout, parts),), a) for a in uneven or range(len(shapes[0]))]
        wholes[whole] = next((e for e in options if e.shape(sources) in wanted), options[0])
    return wholes


def _whole_names(sources: Shapes, wholes: Mapping[str, Layout]) -> list[str]:
    owners = {part: whole for whole, layout in wholes.items() for part in layout.names}
    return [owners.get(name, name) for name in sources]


def _renumbered(
    given: Mapping[str, Layout], targets: Shapes, structure: Structure
) -> Mapping[str, Layout]:
    """Keras numbers unnamed layers on through a process, so a model that is built again has other names."""
    stems = {_NUMBER.sub("", each) for each in structure.automatic}

    def form(name: str) -> list[str]:
        return [bare if (bare := _NUMBER.sub("", e)) in stems else e for e in name.split("/")]

    old, new = (sorted(e, key=lambda n: (form(n), names.natural_key(n))) for e in (given, targets))
    if [*map(form, old)] != [*map(form, new)]:
        return given
    changes = {pair for a, b in zip(old, new) for pair in zip(a.split("/"), b.split("/"))}
    # A name that both have, and that would move, may be one that the author chose.
    moved = ({pair[side] for pair in changes if pair[0] != pair[1]} for side in (0, 1))
    return given if set.intersection(*moved) else {b: given[a] for a, b in zip(old, new)}


def _given_layouts(
    given: Mapping[str, Layout], sources: Shapes, targets: Shapes
) -> dict[str, Layout]:
    layouts = {}
    for weight, layout in given.items():
        name = one_named(weight, targets, "weight")
        layouts[name] = layout.over(lambda each: Layout(one_named(each, sources, "TF1 variable")))
        if (shape := layouts[name].shape(sources)) != list(targets[name]):
            raise CheckpointError(
                f"The mapping makes {layout} of shape {shape}, but the weight {name} has shape "
                f"{list(targets[name])}. Mend the mapping, or the model's sizes."
            )
    check_one_to_one(layouts.values(), sources)
    return layouts


def one_named(name: str, among: Shapes, what: str) -> str:
    found = names.meant_by(name, among)
    if not found and "/" in name:
        # A second model of one process is sequential_1/out/kernel where the first had sequential.
        first, _, rest = name.partition("/")
        alike = (
            each for each in among if names.unnumbered(each).startswith(names.unnumbered(first))
        )
        found = [each for each in alike if each.partition("/")[2] == rest]
    if len(found) != 1:
        raise CheckpointError(
            f"The mapping's {name!r} does not name exactly one {what}. There are {abbreviate(among)}."
        )
    return found[0]


def _oriented(
    entries: Mapping[str, str], sources: Shapes, targets: Shapes, forms: Mapping[str, Form]
) -> list[tuple[str, str]]:
    """Name-to-name entries as (source, target), under their full names."""
    pairs: list[tuple[str, str]] = []
    for left, right in entries.items():
        for source, target in ((left, right), (right, left)):
            in_sources, in_targets = (
                names.meant_by(source, sources),
                names.meant_by(target, targets),
            )
            # A weight that is cut from a variable stands for that variable.
            in_targets = in_targets or [
                forms[name].layouts[name].names[0] for name in names.meant_by(target, forms)
            ]
            if len(in_sources) == len(in_targets) == 1:
                pairs += zip(in_sources, in_targets)
                break
        else:
            raise CheckpointError(
                f"The mapping entry {left!r}: {right!r} does not name one TF1 variable and one "
                f"weight. TF1 has {abbreviate(sources)}; the model has {abbreviate(forms)}."
            )
    pairs = list(dict.fromkeys(pairs))
    for side in zip(*pairs):
        if twice := [name for name, count in collections.Counter(side).items() if count > 1]:
            raise CheckpointError(f"The mapping uses {twice[0]!r} twice. Give each name once.")
    return pairs
