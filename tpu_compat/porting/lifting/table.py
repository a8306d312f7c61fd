"""The table of rules. A rule says how an op, or a whole call of a library, is written in a port."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from tpu_compat.porting.ir import nodes as ir
from tpu_compat.types import Nest, Op


@dataclasses.dataclass
class Statement:
    """What a rule returns, where an expression alone does not say enough."""

    code: ir.Expr
    # The tensors that its value stands for. Default: the op's outputs, or the call's result.
    outputs: Nest = ...
    # The ops that it does the work of. Default: the op, or all of the call's.
    covers: Collection[Op] | None = None
    hint: str = ""
    writes: Collection[str] = ()
    reads: Collection[str] = ()  # variables that the code does not name
    is_pinned: bool = False
    is_effect: bool = False
    # Its one output is this expression, which needs no statement.
    is_alias: bool = False
    comment: str = ""
    # Whether to make sure that the covered ops take nothing but what the code mentions.
    checks_inputs: bool = True
    # Run once the statement is accepted.
    on_accept: Callable[[], object] | None = None


class Done:
    """What a rule returns once it has made and bound its statement by itself."""


class Declined(Exception):
    """A rule does not fit. The next is tried, and at last a call is opened, or an op left raw."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class OtherKind(Declined):
    """The rule is for another use of this call or op, so nothing is lost by its declining."""


# It takes the Lifter and the op or the Call, and raises Declined if it does not fit.
Rule = Callable[[Any, Any], ir.Expr | Statement | Done]
_Rule = TypeVar("_Rule", bound=Rule)
ANY = "*"
# Each has the rule that is marked `first`, and then the other.
FOR_OPS: dict[str, list[Rule]] = collections.defaultdict(list)
FOR_CALLS: dict[str, list[Rule]] = collections.defaultdict(list)


def op_rule(*op_types: str, first: bool = False) -> Callable[[_Rule], _Rule]:
    return _entering(FOR_OPS, op_types, first)


def call_rule(*names: str, first: bool = False) -> Callable[[_Rule], _Rule]:
    """A name is a function's, after the last part of its module's: `rnn.dynamic_rnn`."""
    return _entering(FOR_CALLS, names, first)


def watch(*names: str) -> None:
    """Have these calls recorded, for rules that look at what an op lies in."""
    for name in names:
        FOR_CALLS.setdefault(name, [])


DEFERRED: list[str] = []


def defer(*names: str) -> None:
    """Have these calls' ops written only if a statement asks for them. A later rule may not need them."""
    watch(*names)
    DEFERRED.extend(names)


_ranks: set[tuple[str, bool, bool]] = set()


def _entering(
    table: dict[str, list[Rule]], keys: Collection[str], first: bool
) -> Callable[[_Rule], _Rule]:
    def enter(rule: _Rule) -> _Rule:
        for key in keys:
            if (rank := (key, table is FOR_OPS, first)) in _ranks:
                raise ValueError(f"Two rules for {key} have the same rank.")
            _ranks.add(rank)
            table[key].insert(0 if first else len(table[key]), rule)
        return rule

    return enter
