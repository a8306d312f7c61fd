"""TF1's variables, slots and gradients as a Keras model lays them out, and the way back."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping

import numpy as np

from tpu_compat.checkpoints import names
from tpu_compat.checkpoints.layouts import Layout, Shapes, put_back

AVERAGE = "ExponentialMovingAverage"


@dataclasses.dataclass
class View:
    """Gives each weight a variable of its own, so that all else can go on pairing name with name.

    A variable that needs no layout keeps its name. Any other is named by its layout, and has slots
    as any variable does: `rnn/kernel[0:4] (reordered)/Adam`.
    """

    stored: Shapes  # TF1's variables
    by_weight: dict[str, str]  # the name of each weight's variable
    made: dict[str, Layout]  # the variables and slots that TF1 does not have as they are

    @classmethod
    def of(cls, layouts: Mapping[str, Layout], stored: Shapes) -> View:
        view = cls(stored, {weight: str(layout) for weight, layout in layouts.items()}, {})
        changed = [layout for layout in layouts.values() if not layout.is_plain]
        owners = {name for layout in changed for name in layout.names}
        slots: dict[str, dict[str, str]] = {}
        for name in stored:
            if name not in owners and (owner := names.slot_owner(name, owners)):
                if list(stored[name]) == list(stored[owner[0]]):
                    slots.setdefault(owner[1], {})[owner[0]] = name
        for layout in changed:
            view.made[str(layout)] = layout
            for slot, of_owner in slots.items():
                if of_owner.keys() >= {*layout.names}:
                    view.made[f"{layout}/{slot}"] = _of_slot(layout, slot, of_owner.__getitem__)
        return view

    @property
    def shapes(self) -> dict[str, list[int]]:
        hidden = {name for layout in self.made.values() for name in layout.names}
        plain = {name: list(shape) for name, shape in self.stored.items() if name not in hidden}
        return plain | {name: layout.shape(self.stored) for name, layout in self.made.items()}

    def layout(self, name: str) -> Layout:
        return self.made.get(name) or Layout(name)

    def sources(self, wanted: Collection[str]) -> list[str]:
        return list(dict.fromkeys(each for name in wanted for each in self.layout(name).names))

    def as_stored(self, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """In TF1's layout. That goes for slots too which TF1 did not have."""
        plain, changed, shapes = {}, [], dict(self.stored)
        for name, value in values.items():
            owner, _, slot = name.rpartition("/")
            if name in self.made:
                changed.append((self.made[name], value))
            elif layout := self.made.get(owner):
                shapes.update({f"{each}/{slot}": shapes[each] for each in layout.names})
                changed.append((_of_slot(layout, slot, f"{{}}/{slot}".format), value))
            else:
                plain[name] = value
        return plain | put_back(changed, shapes)


def _of_slot(layout: Layout, slot: str, name_of: Callable[[str], str]) -> Layout:
    """An average is shifted along with its weight. Other slots hold gradients."""
    layout = layout if slot == AVERAGE else layout.without_offset()
    return layout.over(lambda owner: Layout(name_of(owner)))
