"""Write the generated ends of two pages: the commands' flags, and the tables of TensorFlow names."""

from __future__ import annotations

import argparse
import importlib
from pathlib import Path

from tpu_compat.cli import main
from tpu_compat.tf1.api import known
from tpu_compat.tf1.names import numpy_calls, numpy_changes, removed_python_names, table

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- scripts/write_docs.py writes the rest of this page. -->\n"


def pages() -> dict[Path, str]:
    """Each page as it should be. What stands above its mark is written by hand."""
    ends = {DOCS / "api.md": commands(), DOCS / "compatibility.md": names()}
    return {
        page: f"{page.read_text().partition(MARK)[0]}{MARK}\n{end}" for page, end in ends.items()
    }


def commands() -> str:
    [group] = [a for a in main._parser()._actions if isinstance(a, argparse._SubParsersAction)]
    sections = []
    for name, parser in group.choices.items():
        flags = [a for a in parser._actions if a.option_strings and a.dest != "help"]
        flags.sort(key=lambda action: (not action.required, action.option_strings[0].lstrip("-")))
        rows = [f"| `{_spelled(a)}` | {'required: ' * a.required}{a.help} |" for a in flags]
        lines = [f"### tpu-compat {name}", "", str(parser.description), ""]
        sections.append("\n".join([*lines, "| Flag | Meaning |", "|---|---|", *rows, ""]))
    return "\n".join(sections)


def _spelled(action: argparse.Action) -> str:
    flag = action.option_strings[0]
    if not action.help:
        raise ValueError(f"{flag} has no help. Give it one in tpu_compat/cli/main.py.")
    if action.nargs == 0:
        return flag
    value = "\\|".join(map(str, action.choices or [action.metavar or action.dest.upper()]))
    return f"{flag} [{value}]" if action.nargs == "?" else f"{flag} {value}"


def names() -> str:
    namespaces = [(k, ", ".join(map(_source, v))) for k, v in sorted(table.NAMESPACES.items()) if v]
    moved: dict[str, list[str]] = {}
    for path in sorted({*table.MOVED, *table.RESTORED} - {*table.REFUSED_MODULES}):
        owner, _, name = path.rpartition(".")
        moved.setdefault(owner, []).append(f"`{name}`")
    sections = {
        "Packages that tpu_compat puts together|Members come from": namespaces,
        "Single names and submodules that it restores|Names": [
            (k, ", ".join(v)) for k, v in moved.items()
        ],
        "In place of what cannot run|What to do": sorted(table.ADVICE.items()),
        "Present, but refused when used|What to do": [
            *((k, v[1]) for k, v in table.LIMITED.items()),
            *((k, importlib.import_module(v).ADVICE) for k, v in table.REFUSED_MODULES.items()),
        ],
        "Python and NumPy names, under `tpu-compat run`|Names": [
            (
                module.__name__,
                "all of `collections.abc`"
                if "Mapping" in found
                else ", ".join(f"`{n}`" for n in found),
            )
            for module, found in removed_python_names.NAMES.items()
        ]
        + [
            (f"{cls.__module__}.{cls.__name__}", ", ".join(f"`{name}`" for name in methods))
            for cls, methods in removed_python_names.METHODS.items()
        ],
        "NumPy calls, in a project's own modules|What works again": [
            ("`, `".join(f"np.{name}" for name in names.split()), what)
            for what, names, _ in numpy_calls.RESTORED
        ],
    }
    sections["Different from TF 1.15|What to do"] = [
        ("`, `".join(f"tf.{name}" for name in row.names.split()), row.advice)
        for row in known.DIFFERENCES
    ]
    sections["Different under NumPy 2|What to do"] = list(numpy_changes.ROWS.items())
    parts = []
    for heading, rows in sections.items():
        title, column = heading.split("|")
        lines = [f"| `{_short(name)}` | {text} |" for name, text in rows]
        parts.append(
            "\n".join([f"### {title}", "", f"| Name | {column} |", "|---|---|", *lines, ""])
        )
    return "\n".join(parts)


def _source(path: str) -> str:
    if not path.startswith("tpu_compat"):
        return f"`{_short(path)}`"
    from tpu_compat.tf1.names.lookup import load

    return "tpu_compat (" + ", ".join(f"`{name}`" for name in load(path).__all__) + ")"


def _short(path: str) -> str:
    return path.replace("tensorflow.", "tf.", 1) if path.startswith("tensorflow.") else path


if __name__ == "__main__":
    import tpu_compat

    tpu_compat.install()
    for page, text in pages().items():
        page.write_text(text)
