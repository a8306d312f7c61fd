"""Judges one use of a name from NumPy, Python's own library or tensorflow_hub."""

from __future__ import annotations

import functools
import importlib.metadata
from collections.abc import Iterator

from tpu_compat.tf1.audit.findings import Problem
from tpu_compat.tf1.names import keras_sessions, numpy_changes, removed_python_names

LAST_HUB_WITH_MODULE = "0.15.0"
_LEFT_HUB = set(
    "ImageModuleInfo LatestModuleExporter Module ModuleSpec add_signature attach_image_module_info "
    "attach_message create_module_spec create_module_spec_from_saved_model eval_function_for_module "
    "get_expected_image_size get_num_image_channels image_embedding_column load_module_spec "
    "register_module_for_export sparse_text_embedding_column text_embedding_column "
    "text_embedding_column_v2".split()
)


def problems(path: str) -> Iterator[Problem]:
    top, *parts = path.split(".")
    if not parts:
        return
    if top == "numpy":
        yield from (Problem(*each) for each in numpy_changes.problems(".".join(parts)))
    if top in removed_python_names.MODULES and not removed_python_names.provides(top, parts[0]):
        advice = f"See {top}'s release notes for its successor."
        yield Problem("error", f"{top}.{parts[0]} no longer exists. {advice}")
    if parts[0] == "backend" and top == "keras" and parts[-1] in ("set_session", "get_session"):
        yield Problem("error", keras_sessions.ADVICE)
    if top == "tensorflow_hub" and parts[0] in _LEFT_HUB:
        yield from _hub_problems(parts[0])


def _hub_problems(name: str) -> Iterator[Problem]:
    installed = _version("tensorflow-hub")
    if installed and _release(installed) <= _release(LAST_HUB_WITH_MODULE):
        return
    now = f"{installed} is installed" if installed else "none is installed"
    yield Problem(
        "error" if installed else "warning",
        f"The last release with hub.{name} is tensorflow-hub {LAST_HUB_WITH_MODULE}, and {now}. "
        f"Run `pip install tensorflow-hub=={LAST_HUB_WITH_MODULE}`.",
    )


@functools.cache
def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _release(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2]]
