"""Decides from its source whether a module's plain `tensorflow` is TF1 or TF2."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tensorflow as tf

from tpu_compat.tf1.api import signatures
from tpu_compat.tf1.dialect.scanner import ScannedFile, Use

# Spelled the same whatever the dialect.
NEUTRAL = {"compat", "compiler", "core", "dtensor", "examples", "python", "security", "tools"}
# A file that imports one of these was written, or last touched, for the installed TensorFlow.
RECENT = {"keras", "tf_keras", "tpu_compat"}
_V1 = "tensorflow.compat.v1"
MISSING: Any = object()


@dataclasses.dataclass(frozen=True)
class DialectVerdict:
    """Which TensorFlow a module was written for, and what shows it."""

    dialect: str | None  # "tf1", "tf2", or None when the evidence is absent or conflicting
    reason: str
    conflicting: bool = False
    # All that speaks for TF1, if that is one name which importing the module does not reach.
    lone_name: str | None = None


def judge(source: ScannedFile) -> DialectVerdict:
    """Weigh a module's own names and keywords."""
    signs: dict[str, dict[str, int]] = {"tf1": {}, "tf2": {}, "later": {}}
    needs_tf1_to_import = False
    for use in source.under("tensorflow"):
        if not use.guarded and (sign := _sign(use)):
            signs[sign[0]].setdefault(sign[1], use.line)
            needs_tf1_to_import |= sign[0] == "tf1" and not use.in_function
    if any(is_plain(use) for use in source.under("tensorflow")):
        if source.dimension_line:
            signs["tf1"]["a dimension's .value"] = source.dimension_line
        if source.iterator_line:
            signs["tf1"]["a Dataset iterator method"] = source.iterator_line
    old, new, later = (
        next((f"{sign} on {source.place(line)}" for sign, line in each.items()), None)
        for each in signs.values()
    )
    lone = old if len(signs["tf1"]) == 1 and not needs_tf1_to_import else None
    if old and new:
        return DialectVerdict(None, f"it has both TF1's {old} and TF2's {new}", True, lone)
    # A TF1 module may have been touched since, and tf.compat.v1 serves the later names too.
    if old:
        return DialectVerdict("tf1", old, lone_name=lone)
    if reason := new or later:
        return DialectVerdict("tf2", reason)
    return DialectVerdict(None, "it uses no name that only one dialect has")


def follows_1_15(source: ScannedFile, dialect: str | None) -> bool:
    """A module that shows no dialect does if it keeps to tf.compat.v1, as 1.15 had it."""
    if dialect is not None:
        return dialect == "tf1"
    uses = [use for use in source.under("tensorflow") if use.path != "tensorflow"]
    if not uses or source.imports & RECENT or any(map(is_plain, uses)):
        return False
    old = list(source.under(_V1))
    return bool(old) and not any(_is_later(use) for use in old if not use.guarded)


def _is_later(use: Use) -> bool:
    """Whether a use of tf.compat.v1 has a name or a keyword that 1.15 lacked, or asks for TF2."""
    parts = use.path.split(".")[3:]
    if parts == ["enable_v2_behavior"]:
        return True
    signature = signatures.in_1_15().get(".".join(parts))
    if use.call and signature and not signature.takes_any_keyword:
        return any(each.arg and each.arg not in signature.names for each in use.call.keywords)
    return _was_added(parts)


def _was_added(parts: list[str]) -> bool:
    return any(".".join(parts[:n]) in _added_after_tf1() for n in range(1, len(parts) + 1))


def lookup(root: Any, parts: Iterable[str]) -> Any:
    """Follow `parts` through modules only: reading an attribute of FLAGS would parse sys.argv."""
    for part in parts:
        if not isinstance(root, types.ModuleType):
            break
        root = getattr(root, part, MISSING)
    return root


def parameters(function: Any) -> dict[str, inspect.Parameter] | None:
    """The named parameters, or None if the function takes any keyword or has no signature."""
    try:
        by_name = dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return None
    return None if any(p.kind is p.VAR_KEYWORD for p in by_name.values()) else by_name


def is_plain(use: Use) -> bool:
    parts = use.path.split(".")
    return len(parts) == 1 or parts[1] not in NEUTRAL


def _sign(use: Use) -> tuple[str, str] | None:
    """The dialect that alone has this name or one of its keywords; "later" if 1.15 lacked it."""
    parts = use.path.split(".")[1:]
    if not parts or not is_plain(use):
        return None
    name = ".".join(["tf", *parts])
    if parts[0] == "contrib":
        return "tf1", name
    old, new = lookup(tf.compat.v1, parts), lookup(tf, parts)
    if (old is MISSING) != (new is MISSING):
        return "tf2" if old is MISSING else "tf1", name
    if _was_added(parts):
        return "later", name
    if use.call is None or old is new:
        return None
    old_names, new_names = parameters(old), parameters(new)
    if old_names is not None and new_names is not None:
        for keyword in use.call.keywords:
            if (keyword.arg in old_names) != (keyword.arg in new_names):
                return "tf1" if keyword.arg in old_names else "tf2", f"{name}({keyword.arg}=)"
    return None


@functools.cache
def _added_after_tf1() -> frozenset[str]:
    """tf.compat.v1 kept growing after 1.15, so it alone would make these look like TF1."""
    lines = Path(__file__).with_name("added_after_tf1.txt").read_text().splitlines()
    return frozenset(line for line in lines if not line.startswith("#"))
