"""The table of rules. A rule says how an op, or a whole call of a library, is written in a port."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from tpu_compat.porting.code.expressions import Expr
from tpu_compat.types import Nest, Op


@dataclasses.dataclass
class Statement:
    """What a rule returns, where an expression alone does not say enough."""

    code: Expr
    # The tensors that its value stands for. Default: the op's outputs, or the call's result.
    outputs: Nest = ...
    # The ops that it does the work of. Default: the op, or all of the call's.
    covers: Collection[Op] | None = None
    hint: str = ""
    writes: Collection[str] = ()
    reads: Collection[str] = ()  # variables that the code does not name
    is_pinned: bool = False
    tag: str = ""
    comment: str = ""
    # Whether to make sure that the covered ops take nothing but what the code mentions.
    checks_inputs: bool = True
    # Run once the statement is accepted.
    on_accept: Callable[[], object] | None = None


class Declined(Exception):
    """A rule does not fit after all. The call is then opened, and the op is tried as a raw op."""


# It takes the Lifter and the op or the Call, and returns None if it does not fit.
Rule = Callable[[Any, Any], Expr | Statement | None]
_Rule = TypeVar("_Rule", bound=Rule)
ANY = "*"
FOR_OPS: dict[str, list[Rule]] = collections.defaultdict(list)
FOR_CALLS: dict[str, list[Rule]] = collections.defaultdict(list)


def op_rule(*op_types: str) -> Callable[[_Rule], _Rule]:
    return _entering(FOR_OPS, op_types)


def call_rule(*names: str) -> Callable[[_Rule], _Rule]:
    """A name is a function's, after the last part of its module's: `rnn.dynamic_rnn`."""
    return _entering(FOR_CALLS, names)


def watch(*names: str) -> None:
    """Have these calls recorded, for rules that look at what an op lies in."""
    for name in names:
        FOR_CALLS.setdefault(name, [])


def _entering(table: dict[str, list[Rule]], keys: Collection[str]) -> Callable[[_Rule], _Rule]:
    def enter(rule: _Rule) -> _Rule:
        for key in keys:
            table[key].append(rule)
        return rule

    return enter
