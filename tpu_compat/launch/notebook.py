"""Runs a notebook's cells in this process, in order, and stops at the first that fails."""

from __future__ import annotations

import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from IPython.core.compilerop import CachingCompiler
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from tpu_compat import log, scripts
from tpu_compat.errors import InputFileError
from tpu_compat.frontend import in_ipython
from tpu_compat.keeping.guard import Guard
from tpu_compat.notebooks import as_python, commands
from tpu_compat.notebooks.reading import Cell
from tpu_compat.tf1.dialect import import_hook, scanner

_RUN_PROGRAMS = ("script", "system", "sx", "python", "python3", "perl")
_INSTALLS = "a notebook may not change this environment. Install what it needs beforehand."
_SKIPPED = {
    **dict.fromkeys(("pip", "conda", "mamba", "micromamba", "uv"), _INSTALLS),
    "tensorboard": "there is no page to show it in.",
}


def run(path: Path, cells: Sequence[Cell], api: str) -> None:
    """Raises what a cell raised. Jupyter runs a notebook in its own folder, and so does this."""
    program = as_python.program(cells)
    source = scanner.scan(program.tree)
    source.place = program.place
    os.chdir(path.resolve().parent)
    sys.path.insert(1, "")  # follows %cd
    os.environ.setdefault("MPLBACKEND", "agg")
    with tempfile.TemporaryDirectory() as profile:
        config = Config(HistoryManager={"enabled": False})
        shell = _Shell.instance(
            config=config, ipython_dir=profile, compiler_class=_Compiler, colors="nocolor"
        )
        shell.api = api
        shell.input_transformers_post.append(lambda lines: ["\n"] * shell.dropped_lines + lines)
        import_hook.adopt_cells(shell.user_global_ns, path.name, source, api)
        if program.dialect:
            import_hook.choose_for_cells(program.dialect, "as %tensorflow_version says")
        in_ipython.load(shell)
        import_hook.choose_execution_mode(shell.user_global_ns, owns_process=True)
        for cell in cells:
            shell.compile.cell_name = name = f"{path}:cell {cell.number}"
            try:
                shell.run_whole(cell)
            except UsageError as error:
                raise InputFileError(f"{name}: {error}") from None
            except SystemExit as stop:
                if stop.code or cell is cells[-1]:
                    raise
                raise InputFileError(
                    f"{name} ended the program, as sys.exit and tf.app.run do, so the cells after it "
                    "did not run. Catch SystemExit there, or remove those cells."
                ) from None
            except Exception as error:
                if not cell.may_raise:
                    log.logger.error(f"{name} failed.")
                    raise
                log.logger.info(f"{name} raised {type(error).__name__}, as its tag allows.")


class _Compiler(CachingCompiler):
    """Names code after its cell, for tracebacks and for the origin of an op."""

    cell_name = ""

    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        return self.cell_name


class _Shell(InteractiveShell):
    """IPython without a screen. It raises the errors that IPython would show and then forget."""

    api = "auto"
    dropped_lines = 0  # those of the cell that come before the code that IPython is compiling
    _failure: BaseException | None = None

    def run_whole(self, cell: Cell) -> None:
        # IPython's own %%time would hide the cell's name from tracebacks, and its source from autograph.
        text, timed = re.subn(r"\A(\s*)%%time[ \t]*$", r"\1", cell.text, flags=re.M)
        self.dropped_lines = Cell(cell.number, text).blank_lines
        started = time.perf_counter()
        result = self.run_cell(text, store_history=True)
        self._raise_failure()
        result.raise_error()
        if timed:
            print(f"Wall time: {time.perf_counter() - started:.3g} s")

    def showtraceback(self, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        self._failure = self._failure or (exc_tuple or sys.exc_info())[1]

    def showsyntaxerror(self, *args: Any, **kwargs: Any) -> None:
        self.showtraceback()

    showindentationerror = showsyntaxerror

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            frames = failure.__traceback__
            while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("IPython."):
                frames = frames.tb_next
            raise failure.with_traceback(frames)

    def run_line_magic(self, magic_name: str, line: str, _stack_depth: int = 1) -> Any:
        if magic_name in _SKIPPED:
            log.logger.warning(f"skipped `%{magic_name} {line}`: {_SKIPPED[magic_name]}")
            return None
        result = super().run_line_magic(magic_name, line, _stack_depth + 1)
        self._raise_failure()
        return result

    def run_cell_magic(self, magic_name: str, line: str, cell: str) -> Any:
        if magic_name in ("bash", "sh", "shell"):  # the last is Colab's name
            magic_name, cell = magic_name.replace("shell", "bash"), self._prepared(cell)
        elif Guard.current and magic_name in _RUN_PROGRAMS:
            Guard.current.before_command(f"{magic_name} {line}\n{cell}")
        self.dropped_lines += 1 + Cell(0, cell).blank_lines
        result = super().run_cell_magic(magic_name, line, cell)
        self._raise_failure()
        return result

    def system(self, command: str) -> None:
        self._run_command(self.system_raw, command)
        if status := self.user_ns["_exit_code"]:
            # Jupyter goes on after any command, and notebooks count on it for `!mkdir` and the like.
            if commands.runs_a_script(command):
                raise UsageError(f"`{command}` ended with status {status}.")
            log.logger.warning(f"`{command}` ended with status {status}.")

    def getoutput(self, cmd: str, split: bool = True, depth: int = 0) -> Any:
        return self._run_command(lambda text: InteractiveShell.getoutput(self, text, split), cmd)

    def _run_command(self, run: Callable[[str], Any], command: str) -> Any:
        sys.stdout.flush()
        return run(self._prepared(command))

    def var_expand(self, cmd: str, depth: int = 0, *args: Any, **kwargs: Any) -> str:
        """`{name}` is looked up in the notebook's frame, which our own have pushed further up."""
        frame, depth = sys._getframe(1), 1
        while frame.f_back and frame.f_globals is not self.user_global_ns:
            frame, depth = frame.f_back, depth + 1
        return super().var_expand(cmd, depth, *args, **kwargs)

    def _prepared(self, command: str) -> str:
        for install in commands.installs(command):
            log.logger.warning(f"skipped `{install}`: {_INSTALLS}")
        scripts.watch.used_a_backend |= commands.runs_a_script(command)
        flags = [*in_ipython.run_flags(), f"--api={self.api}"]
        if Guard.current:
            Guard.current.before_command(commands.without_installs(command))
        return commands.under_tpu_compat(commands.without_installs(command), flags)

    def enable_matplotlib(self, gui: str | None = None) -> tuple[None, str]:
        return None, "agg"

    def ask_exit(self) -> None:
        raise SystemExit
