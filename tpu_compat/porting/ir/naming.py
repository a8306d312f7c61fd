"""Makes identifiers of the author's names, which may be any text."""

from __future__ import annotations

import builtins
import keyword
import re
from collections.abc import Collection

from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.origins import Scope

# What the generated modules themselves use.
RESERVED = frozenset(
    [*keyword.kwlist, *dir(builtins), "self", "kwargs", "tf", "ops", "keras", "np", "math", "re"]
    + ["l", "training", "for_loss", "model", "tape", "weight", "weights"]
)


def snake(text: str, otherwise: str = "value") -> str:
    text = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", text)
    text = re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")
    return f"{otherwise}_{text}".rstrip("_") if not text or text[0].isdigit() else text


def camel(text: str) -> str:
    name = "".join(word.capitalize() for word in snake(text, "block").split("_"))
    return text if re.fullmatch(r"[A-Z][A-Za-z0-9]*", text) else name


def fresh(name: str, taken: Collection[str], separator: str = "_") -> str:
    """`name`, or else `name_2` and so on."""
    if name in RESERVED and f"{name}_" not in taken and separator:
        return f"{name}_"
    count, result = 1, name
    while result in taken or result in RESERVED:
        count += 1
        result = f"{name}{separator}{count}"
    return result


def singular(name: str) -> str:
    return name[:-1] if re.search(r"[^su]s$", name) else name


def plural(name: str) -> str:
    return name if name.endswith("s") else name + "s"


def as_prose(text: str) -> str:
    """For a comment or a docstring, which nothing in it can end."""
    return re.sub(r"[^A-Za-z0-9 _.,:;/()<>=+'-]", "?", text)


def as_markdown(text: str) -> str:
    """For a README, which shows it as it is."""
    return re.sub(r"([\\`*<>\[\]|#&])", r"\\\1", " ".join(text.split()))


def author_name(ref: ir.Ref, scope: Scope | None, anywhere: bool = False) -> str | None:
    """What the author called it in `scope`, or with `anywhere`, as near to that as can be."""
    own = [(s, name) for path, s, name in ref.node.names if path == ref.path and name != "_"]
    here = [name for s, name in own if s is scope or scope is None]
    below = [name for s, name in own if scope in s.chain()]
    found = here or ((below or [name for _, name in own]) if anywhere else [])
    return snake(found[0]) if found else None


def suggested_name(ref: ir.Ref, scope: Scope | None) -> str:
    key = next((step for step in ref.path[::-1] if isinstance(step, str)), None)
    return author_name(ref, scope, True) or snake(key or ref.node.hint)
