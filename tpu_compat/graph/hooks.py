"""Tells the hooks that may change what is computed from those that only watch.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from tpu_compat import internals
from tpu_compat.types import Hook

_LIBRARIES = ("tensorflow", "tensorflow_core", "tensorflow_estimator", "tpu_compat", "builtins")
# Of those libraries' hooks, the ones that only write, report or stop.
_BYSTANDERS = re.compile(
    r"CheckpointSaver|SummarySaver|StepCounter|Profiler|LoggingTensor|StopAt|StopOnPredicate"
    r"|CheckForStopping|OutfeedHostCall|InMemoryEvaluator|SummaryWriters"
)
_METHODS = {"begin", "after_create_session", "before_run", "after_run", "end"}


def is_stock(hook: Hook) -> bool:
    """Whether only TensorFlow's code runs for it. A subclass may have its own constructor."""
    own = [cls for cls in type(hook).__mro__ if not _is_librarys(cls)]
    names = {name for cls in own for name in vars(cls) if callable(getattr(cls, name))}
    return names <= {"__init__"} and _METHODS.isdisjoint(vars(hook))


def only_watches(hook: Hook) -> bool:
    stock = [cls.__name__ for cls in type(hook).__mro__ if _is_librarys(cls)]
    return is_stock(hook) and (any(map(_BYSTANDERS.search, stock)) or _only_validates(hook))


def _only_validates(hook: Hook) -> bool:
    """As contrib's Experiment has it do, between the steps."""
    monitors = internals.sessions.monitors_of(hook)
    kinds = {(type(each).__name__, getattr(each, "early_stopping_rounds", 0)) for each in monitors}
    return kinds == {("ValidationMonitor", None)}


def hooks_with_effects(hooks: Sequence[Hook] | None) -> list[Hook]:
    """A user's subclass of CheckpointSaverHook runs, but leaves the script's checkpoints alone."""
    return [
        internals.sessions.without_saving(hook) for hook in hooks or () if not only_watches(hook)
    ]


def _is_librarys(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in _LIBRARIES
