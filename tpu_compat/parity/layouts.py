"""The reference's messages, with its variables and gradients in the candidate's layouts."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tpu_compat.checkpoints.views import View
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
    made = [name for name, layout in view.made.items() if stored.keys() >= {*layout.names}]
    hidden = set(view.sources(made))

    def gradient(name: str) -> list[np.ndarray]:
        if name not in view.made:
            return stored[name]
        layout = view.made[name].without_offset()
        whole = layout.apply(lambda each: dense(stored[each], view.stored[each]))
        return as_rows([whole]) if len(stored[layout.names[0]]) == 2 else [whole]

    return arrays.Computed([*(name for name in stored if name not in hidden), *made], gradient)
