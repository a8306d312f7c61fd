"""Tells the hooks that may change what is computed from those that only watch.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from tpu_compat.types import Hook

# They only write, report or stop.
_BYSTANDERS = re.compile(
    r"CheckpointSaver|SummarySaver|StepCounter|Profiler|LoggingTensor|StopAt|StopOnPredicate"
    r"|CheckForStopping|OutfeedHostCall|InMemoryEvaluator|SummaryWriters"
)


def hooks_with_effects(hooks: Sequence[Hook] | None) -> list[Hook]:
    return [
        hook
        for hook in hooks or ()
        if not any(_BYSTANDERS.search(cls.__name__) for cls in type(hook).__mro__)
    ]
