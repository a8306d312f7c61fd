"""Check the import contracts themselves: plant one forbidden import for each, and expect its report.

`make lint` runs this last, in its scratch copy of the package. All the imports go in at once, so
that import-linter runs once.
"""

from __future__ import annotations

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

# The importer, what it imports, and the start of the name of the contract that forbids that.
PLANTED = [
    ("graph.walk", "task.definition", "Imports go down"),
    ("legacy.backend", "modern", "Imports go down"),
    ("modern.loop", "legacy", "Imports go down"),
    ("modern.loop", "internals.estimator_lib", "Modern knows nothing"),
    ("frontend.trainer", "modern.loop", "Others use modern"),
    ("porting.passes.outline", "porting.emit.printing", "The compiler's data"),
    ("porting.ir.nodes", "porting.tracing.records", "The compiler's data"),
    ("porting.emit.state", "porting.lifting.table", "Passes and emitters"),
    ("modern.xla.regions", "modern.loop", "No folder or module lies on a cycle"),
]


def main() -> None:
    root = Path(__file__).resolve().parents[1]
    if not Path.cwd().is_relative_to(root / "build"):
        sys.exit("This edits the package in the working folder. Run `make lint`, which copies it.")
    for importer, imported, _ in PLANTED:
        with Path("tpu_compat", *importer.split(".")).with_suffix(".py").open("a") as file:
            file.write(f"\n\ndef planted():\n    import tpu_compat.{imported}\n")
    linter = Path(sysconfig.get_path("scripts"), "lint-imports")
    words = [linter, root / "pyproject.toml", "--no-cache", "--no-logo"]
    report = subprocess.run(words, capture_output=True, text=True).stdout
    parts = re.split(r"^(\w.*)\n-{4,}\n", report.partition("Broken contracts")[2], flags=re.M)
    sections = {title: " ".join(text.split()) for title, text in zip(parts[1::2], parts[2::2])}
    for importer, imported, contract in PLANTED:
        said = "".join(text for title, text in sections.items() if title.startswith(contract))
        expected = f"tpu_compat.{importer} -> tpu_compat.{imported} "
        if "cycle" in contract:  # its report names the package, and not the import
            expected = f"in tpu_compat.{imported.rpartition('.')[0]}. "
        if expected not in said:
            sys.exit(
                f"{report}\nNo contract caught {importer} importing {imported}. Mend pyproject.toml."
            )
    print(f"The contracts caught all {len(PLANTED)} planted imports.")


if __name__ == "__main__":
    main()
