"""What a few ordinary steps cannot show: GELU's form, clipping, and which weights are served."""

from __future__ import annotations

import numpy as np

from tpu_compat.checkpoints.inventory import PairedVariables
from tpu_compat.checkpoints.views import AVERAGE
from tpu_compat.parity.judge.ledger import Ledger
from tpu_compat.parity.reference.messages import Arrays, Facts

_GELU = {
    "exact": "the exact GELU, with erf",
    "tanh": "GELU's tanh form",
}


def gelu(ledger: Ledger, reference: Facts, candidate: Facts) -> None:
    """The two forms agree near 0, where a young model's activations lie, so the ops are looked at."""
    old, new = reference.get("gelu", []), candidate.get("gelu", [])
    if len(old) == len(new) == 1 and old != new:
        ledger.fail(
            "forward",
            "GELU",
            "up to 4.7e-4 apart, for inputs near 2.7",
            f"the reference has {_GELU[old[0]]} and the candidate {_GELU[new[0]]}. Use "
            f"gelu(x, approximate={old == ['tanh']})",
        )
    elif new and "gelu" not in reference:
        ledger.skip("GELU's form at wide inputs: the recording does not say which it has")


class Served:
    """Remembers the start of one trained weight and of its average, to see which is served."""

    def __init__(self, variables: PairedVariables, trained: Arrays) -> None:
        self._samples: dict[str, np.ndarray] = {}
        for name, (owner, slot) in variables.reference.slots.items():
            if slot == AVERAGE and not self._samples:
                raw, average = (np.ravel(trained[each])[:64].copy() for each in (owner, name))
                if not np.array_equal(raw, average):
                    self._samples = {owner: average}

    def judge(self, ledger: Ledger, stage: str, restored: Arrays, candidate: Facts) -> None:
        for name, average in self._samples.items():
            if name in restored and "serves_averages" in candidate:
                averaged = np.array_equal(np.ravel(restored[name])[:64], average)
                if averaged != candidate["serves_averages"]:
                    sides = ["the raw weights", "the moving averages"]
                    detail = f"{sides[averaged]} against {sides[not averaged]}"
                    cause = f"they serve other weights. Pass averaged={averaged} to the Task"
                    ledger.fail(stage, name, detail, cause)
