"""The options that say how to run, and where their values come from."""

from __future__ import annotations

import dataclasses
import math
import os
import sys
from typing import TYPE_CHECKING, Any

from tpu_compat.types import Jit, Strategy

if TYPE_CHECKING:
    from absl.flags import Flag, FlagValues

BACKENDS = ("legacy", "modern")
BACKEND_VARIABLE = "TPU_COMPAT_BACKEND"

# Values given to `tpu-compat run` or install(). They rank with the absl flags.
process_defaults: dict[str, Any] = {}
_absl_flags: dict[str, Flag] = {}


@dataclasses.dataclass(frozen=True)
class Options:
    """How to run. None leaves the choice to the flags, the environment and the defaults."""

    backend: str | None = None
    replicas: int | None = None
    strategy: Strategy | None = None
    jit: Jit | None = None
    reuse_model: bool | None = None

    def __post_init__(self) -> None:
        check_backend(self.backend)
        if self.replicas is not None and (type(self.replicas) is not int or self.replicas < 1):
            raise ValueError(f"replicas must be a positive integer, got {self.replicas!r}.")
        if not any(self.jit is valid for valid in (None, True, False)) and self.jit != "auto":
            raise ValueError(f"jit must be True, False or 'auto', got {self.jit!r}.")
        if not any(self.reuse_model is valid for valid in (None, True, False)):
            raise ValueError(f"reuse_model must be True or False, got {self.reuse_model!r}.")
        if self.strategy is None:
            return
        if not hasattr(self.strategy, "num_replicas_in_sync"):
            raise TypeError(f"strategy must be a tf.distribute.Strategy, got {self.strategy!r}.")
        if self.replicas not in (None, self.strategy.num_replicas_in_sync):
            raise ValueError(
                f"replicas={self.replicas} contradicts the strategy, which has "
                f"{self.strategy.num_replicas_in_sync}. Give one of the two."
            )

    def resolved(self) -> Options:
        """Fill the gaps. Precedence: argument, flag, environment, default."""
        backend = self.backend or _flag("backend")
        if backend is None:
            backend = check_backend(os.environ.get(BACKEND_VARIABLE) or "modern", BACKEND_VARIABLE)
        replicas = self.replicas or (None if self.strategy else _flag("replicas"))
        jit = _flag("jit") if self.jit is None else self.jit
        reuse = _flag("reuse_model") if self.reuse_model is None else self.reuse_model
        return Options(
            backend, replicas, self.strategy, "auto" if jit is None else jit, bool(reuse)
        )


def check_backend(value: str | None, source: str = "backend") -> str | None:
    if value is not None and value not in BACKENDS:
        raise ValueError(f"{source} must be 'legacy' or 'modern', got {value!r}.")
    return value


def whole_steps(count: float | None) -> int | None:
    """For a count such as 500 / 10. An endless one is no limit."""
    return None if count is None or count == math.inf else math.ceil(count)


def check_length(steps: int | None, max_steps: int | None) -> None:
    """Estimator's rules for the length of a train call."""
    if steps is not None and max_steps is not None:
        raise ValueError("Can not provide both steps and max_steps. Give one of them.")
    for name, value in (("steps", steps), ("max_steps", max_steps)):
        if value is not None and value <= 0:
            raise ValueError(f"Must specify {name} > 0, given: {value}.")


def define_flags(flag_values: FlagValues | None = None) -> None:
    """Add --backend and --replicas to an absl program. Calling it twice is harmless."""
    from absl import flags

    values = flags.FLAGS if flag_values is None else flag_values
    if "backend" in values and values["backend"] is _absl_flags.get("backend"):
        return
    flags.DEFINE_enum(
        "backend",
        None,
        BACKENDS,
        f"Training engine. Default: ${BACKEND_VARIABLE}, then modern.",
        flag_values=values,
    )
    flags.DEFINE_integer(
        "replicas",
        None,
        "Run TPU code on this many local devices.",
        lower_bound=1,
        flag_values=values,
    )
    _absl_flags.update(backend=values["backend"], replicas=values["replicas"])
    if any(word.lstrip("-").startswith("replicas") for word in sys.argv[1:]):
        from tpu_compat import devices

        devices.reserve_from_command_line(sys.argv[1:])


def _flag(name: str) -> Any:
    value = _absl_flags[name].value if name in _absl_flags else None
    return process_defaults.get(name) if value is None else value
