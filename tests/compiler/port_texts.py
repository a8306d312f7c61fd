"""The text that `port` writes for some programs, without their proofs.

`PYTHONPATH=tests python -m compiler.port_texts` stores it anew, in tests/stored/port_texts.
"""

import ast
import contextlib
import io
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

from generated import noisy, program

ROOT = Path(__file__).parents[2]
WORKLOADS = ROOT / "tests" / "workloads"
STORED = ROOT / "tests" / "stored" / "port_texts"
NAMES = [
    *(f"workload-{path.parent.name}" for path in sorted(WORKLOADS.glob("*/train.py"))),
    "example-language_model",
    *(f"generated-{seed}" for seed in range(13)),
    *(f"noisy-{seed}" for seed in range(5)),
    "plain-workload-projection",
    "plain-generated-1",
]
# Each takes up to half a minute, so only `make test-thorough` writes the others.
FEW = "workload-bert workload-projection generated-0 generated-12 noisy-2 plain-generated-1".split()


def text_of(name):
    """Each is written in a process of its own, as the command would."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["warm"])
    with mock.patch.dict(os.environ, PYTHONPATH=f"{ROOT}{os.pathsep}{ROOT / 'tests'}"):
        with context.Pool(1) as pool:
            return pool.apply(_written, [name])


def _command_line(name, folder):
    kind, _, which = name.removeprefix("plain-").partition("-")
    if kind == "workload":
        return [WORKLOADS / which / "train.py", "--model_dir", folder / "run"]
    if kind == "example":
        return [ROOT / "examples" / f"{which}.py", "--model_dir", folder / "run"]
    (folder / "program.py").write_text((noisy if kind == "noisy" else program).source(int(which)))
    return [folder / "program.py", folder / "run"]


def _written(name):
    from tpu_compat.cli.main import main
    from tpu_compat.keeping import guard
    from tpu_compat.porting import api, compiler
    from tpu_compat.porting.job import Port, rehearsed

    def write(job, folder):
        folder.mkdir()
        with rehearsed(job.script, job.directions) as (original, _), guard.paused():
            compiler.write_sources(original, folder, name.startswith("plain-"), job.origin)
        return Port(folder, None, [], [])

    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(api, "run", write):
        folder, said = Path(scratch), io.StringIO()
        words = ["port", "--out", folder / "port", *_command_line(name, folder)]
        with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
            if main([*map(str, words)]) == 2:
                return said.getvalue()[-2000:]
        files = (
            folder / "port" / f"{each}.py"
            for each in ("model", "train", "inputs", "serving", "parity")
        )
        text = "".join(
            f"# ---- {path.name}\n{_particular(path)}" for path in files if path.exists()
        )
    return text.replace(str(ROOT), "ROOT").replace(scratch, "SCRATCH")


def _particular(path):
    """Without the imports, the helpers and the templates' functions, which all ports share."""
    from tpu_compat.porting.emit import modules

    shared = {*modules.helpers(), "slots", "port"}
    shared |= {"main", "FLAGS", "WHOLE_SCRIPT"}
    text = path.read_text().partition("\n    def checkpoint(self)")
    text = text[0] + text[2].partition("state_of(self))\n")[2]
    lines = text.splitlines(keepends=True)
    parts = []
    for node in ast.parse(text).body:
        if not isinstance(node, ast.Import | ast.ImportFrom | ast.Expr | ast.If):
            own = "".join(lines[node.lineno - 1 : node.end_lineno])
            name = getattr(node, "name", None) or own.partition(" ")[0]
            parts.append(f"# has {name}\n" if name in shared else own)
    return "".join(parts)


if __name__ == "__main__":
    for each in sys.argv[1:] or NAMES:
        (STORED / f"{each}.txt").write_text(text_of(each))
