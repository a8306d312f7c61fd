"""TPU names such as v5e:2x4."""

from __future__ import annotations

import dataclasses
import math
import re

from tpu_compat.errors import InputFileError

# Chip: (cores that a program sees on it, GiB of memory for each).
_CHIPS = {
    "v2": (2, 8),
    "v3": (2, 16),
    "v4": (2, 16),
    "v5e": (1, 16),
    "v5p": (1, 95),
    "v6e": (1, 32),
}


@dataclasses.dataclass(frozen=True)
class Topology:
    """A TPU slice, as far as compiling for it goes."""

    name: str
    cores: int
    memory: int  # bytes for each core

    @classmethod
    def parse(cls, name: str) -> Topology:
        match = re.fullmatch(r"(\w+):([1-9]\d*(?:x[1-9]\d*){1,2})", name)
        if not match or match.group(1) not in _CHIPS:
            raise InputFileError(
                f"{name!r} is not a TPU topology. Write a chip ({', '.join(_CHIPS)}) and a layout, "
                "such as v5e:2x4 or v4:2x2x1."
            )
        cores, gibibytes = _CHIPS[match.group(1)]
        return cls(name, cores * math.prod(map(int, match.group(2).split("x"))), gibibytes << 30)
