"""The reference's messages, with its variables and gradients in the candidate's layouts."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tpu_compat.checkpoints.views import View
from tpu_compat.graph.gradients import variable_of
from tpu_compat.parity import arrays
from tpu_compat.parity.candidate.protocol import as_rows, dense
from tpu_compat.parity.reference.messages import Message

Gradients = Mapping[str, list[np.ndarray]]


def relaid(message: Message, view: View) -> Message:
    if not view.made:
        return message
    stored = message["variables"]
    result = message.copy()
    result["variables"] = arrays.Computed(
        view.shapes, lambda name: view.layout(name).apply(stored.__getitem__)
    )
    result["replicas"] = [
        {**each, "gradients": _gradients(each.get("gradients", {}), view)}
        for each in message.get("replicas", ())
    ]
    return result


def _gradients(stored: Gradients, view: View) -> Gradients:
    agains = {name.removeprefix(variable_of(name)) for name in stored}
    made = {
        name + again: (layout.without_offset(), again)
        for name, layout in view.made.items()
        for again in sorted(agains)
        if all(each + again in stored for each in layout.names)
    }
    hidden = {each + again for layout, again in made.values() for each in layout.names}

    def gradient(name: str) -> list[np.ndarray]:
        if name not in made:
            return stored[name]
        layout, again = made[name]
        whole = layout.apply(lambda each: dense(stored[each + again], view.stored[each]))
        return as_rows([whole]) if len(stored[layout.names[0] + again]) == 2 else [whole]

    return arrays.Computed([*(name for name in stored if name not in hidden), *made], gradient)
