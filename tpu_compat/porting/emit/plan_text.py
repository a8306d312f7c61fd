"""A plan as the Python of train.py."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tpu_compat.porting.emit.printing import indented
from tpu_compat.porting.ir import constants, naming
from tpu_compat.porting.ir.plan import Code, Invocation, Loop, calls_in


def shared_hooks(statements: list[Invocation | Loop]) -> list[str]:
    """The lines that make the hooks whose state passes from one training to the next."""
    hooks = (hook for call in calls_in(statements) for hook in call.keywords.get("hooks", ()))
    return [*dict.fromkeys(f"{e.variable} = loop.{_call(e)}" for e in hooks if e.variable)]


def lines(statements: Sequence[Invocation | Loop], rises: bool = False) -> list[str]:
    """With `rises`, a training's max_steps is the variable of the loop around it."""
    found = []
    for each in statements:
        if isinstance(each, Loop):
            head = f"for _ in range({each.count}):"
            if ends := each.ends:
                head = f"for max_steps in loop.checkpoints_at({ends[0]}, {ends[1] - ends[0]}, {ends[-1]}):"
            found += [head, *indented(lines(each.body, bool(ends)))]
        elif each.missing:
            found.append(f"print({f'Left out: {naming.as_prose(each.missing)}'!r})")
        else:
            varies = rises and "max_steps" in each.keywords
            found.append(
                f"run.{_call(each.updated(max_steps=Code('max_steps')) if varies else each)}"
            )
    return found


def value(given: Any) -> str:
    if isinstance(given, Invocation):
        return given.variable or f"loop.{_call(given)}"
    if isinstance(given, list):
        return f"[{', '.join(map(value, given))}]"
    return (
        str(given) if isinstance(given, Code) else constants.literal(constants.python_value(given))
    )


def _call(call: Invocation) -> str:
    words = [
        *map(value, call.args),
        *(f"{key}={value(each)}" for key, each in call.keywords.items()),
    ]
    return f"{call.name}({', '.join(words)})"
