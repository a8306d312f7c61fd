"""Write docs/support.md from the table that install() and `tpu-compat check` use."""

from __future__ import annotations

import importlib
from pathlib import Path

from tpu_compat.tf1.api import known
from tpu_compat.tf1.names import numpy_calls, numpy_changes, removed_python_names, table

INTRODUCTION = """\
# Supported names

`scripts/write_support_page.py` writes this page from the tables in `tpu_compat/tf1`, which `install()`
and `tpu-compat check` read too. To check your own project, run `tpu-compat check PATH`.

A TF1 module gets all of `tf.compat.v1` as `tf`, and Google's Estimator 2.15 as `tf.estimator`.
[TF 1.15's behaviour](behaviour.md) says what those names do there.
The first two tables list the names that tpu_compat supplies itself. The rest of `tf.contrib` is
[Google's own](contrib.md).
"""


def render() -> str:
    namespaces = [(k, ", ".join(map(_source, v))) for k, v in sorted(table.NAMESPACES.items()) if v]
    moved: dict[str, list[str]] = {}
    for path in sorted({*table.MOVED, *table.RESTORED} - {*table.REFUSED_MODULES}):
        owner, _, name = path.rpartition(".")
        moved.setdefault(owner, []).append(f"`{name}`")
    sections = {
        "Namespaces|Members come from": namespaces,
        "Single names and submodules|Names": [(k, ", ".join(v)) for k, v in moved.items()],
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
    parts = [INTRODUCTION]
    for heading, rows in sections.items():
        title, column = heading.split("|")
        lines = [f"| `{_short(name)}` | {text} |" for name, text in rows]
        parts.append(
            "\n".join([f"## {title}", "", f"| Name | {column} |", "|---|---|", *lines, ""])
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
    (Path(__file__).parents[1] / "docs" / "support.md").write_text(render())
