"""How generated code tells TF1's three modes apart: by the flags `training` and `for_loss`."""

from __future__ import annotations

import re

from tpu_compat.porting.code.expressions import Block, Cases
from tpu_compat.porting.code.printing import Context, Printer
from tpu_compat.porting.shaping.regions import EVAL, PREDICT, TRAIN

FLAGS = ("training", "for_loss")
# The simplest first, each with the modes in which it holds.
_TESTS = {
    "training": {TRAIN},
    "not training": {EVAL, PREDICT},
    "for_loss": {TRAIN, EVAL},
    "not for_loss": {PREDICT},
    "for_loss and not training": {EVAL},
    "training or not for_loss": {TRAIN, PREDICT},
}


def condition(cases: Cases, among: Cases) -> str:
    return next(test for test, modes in _TESTS.items() if among & modes == cases)


def flags_in(block: Block, cases: Cases) -> list[str]:
    """Those that its text mentions."""
    printer = Printer(Context(None, lambda leaf: "x", condition))
    names = {param: f"x{at}" for at, param in enumerate(block.params)}
    text = "\n".join(printer.function(block, names, cases))
    return [flag for flag in FLAGS if re.search(rf"\b{flag}\b(?![='\"])", text)]
