"""Both ends of porting a script again with other settings, to find which flags train.py can take."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tpu_compat.keeping import guard
from tpu_compat.parity.reference import recording
from tpu_compat.porting import compiler, data_files
from tpu_compat.porting.job import Job, rehearsed
from tpu_compat.porting.rehearsal.calls import Directions
from tpu_compat.porting.rehearsal.planning import Original
from tpu_compat.porting.settings.search import OTHER_DATA, Offered, Search


def offer_settings(
    job: Job, original: Original, draft: Path, files: list[str], plain: bool
) -> Offered:
    """Rewrites the draft to take those that it can. `files` are the ones that it reads."""
    rehearsal, results = original.rehearsal, draft.with_suffix(".results")
    settings, stage = rehearsal.settings, rehearsal.stage
    with open(results, "wb") as file:
        message: Any = {"kind": "end", "results": rehearsal.results}
        recording.Writer(file)(message)

    def again(
        changes: Mapping[str, Any], folder: Path, only_data: bool
    ) -> Mapping[str, Any] | None:
        assert job.in_new_process
        wanted = {"changes": changes, "folder": str(folder), "plain": plain, "origin": job.origin}
        wanted |= {"data": str(draft / "data"), "only_data": only_data}
        return job.in_new_process({**wanted, "results": str(results), "for_jax": job.for_jax})

    assert stage
    flags = {name: each for name, each in settings.values.items() if name not in settings.params}
    model_dir = [
        name
        for name, each in flags.items()
        if each and isinstance(each, str) and stage.is_for(each)
    ]
    names = [name for name in settings.variable if job.in_new_process and name not in model_dir]
    search = Search(
        draft, settings, [*rehearsal.source.formulas], files, again, draft.with_suffix(".others")
    )
    return search.wire(names, model_dir, rehearsal.copies.sources)


def redraft(
    script: Callable[[], object], directions: Directions, wanted: Mapping[str, Any]
) -> dict[str, Any]:
    """Write the source that the script gives with other settings. Returns those that are plain values.

    It writes none if the script prepares other data than the first draft has, or if only that is asked.
    """
    with open(wanted["results"], "rb") as file:
        message: Any = next(recording.read(file, "of the rehearsal"))
    directions = dataclasses.replace(
        directions, changes=wanted["changes"], results=message["results"]
    )
    folder = Path(wanted["folder"])
    with rehearsed(script, directions) as (original, _), guard.paused():
        if not data_files.is_among(original.rehearsal.copies.folder, Path(wanted["data"])):
            (folder / OTHER_DATA).touch()
        elif not wanted["only_data"]:
            compiler.write_sources(
                original, folder, wanted["plain"], wanted["origin"], wanted["for_jax"]
            )
    return {
        k: v for k, v in original.rehearsal.settings.values.items() if type(v) in (int, float, str)
    }
