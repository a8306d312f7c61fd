"""The variables of a checkpoint that count steps, and so are neither weights nor slots.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import re

_BETA_POWER = re.compile(r"(.*/)?beta[12]_power(_\d+)?")
# Under this go the variables of a Keras optimizer that belong to no weight.
KERAS_PREFIX = "optimizer/"


def is_counter(name: str) -> bool:
    return name == "global_step" or name.startswith(KERAS_PREFIX) or is_beta_power(name)


def is_beta_power(name: str) -> bool:
    """Adam counts its steps by multiplying these by beta1 and beta2."""
    return bool(_BETA_POWER.fullmatch(name))
