"""`%load_ext tpu_compat`: install() for the cells of a notebook, and Colab's `%tensorflow_version`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError

from tpu_compat import log, options, patching
from tpu_compat.frontend.install import ensure_installed
from tpu_compat.notebooks import commands

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

_MAGIC = "tensorflow_version"


def load(shell: InteractiveShell) -> None:
    if shell.find_line_magic(_MAGIC).__class__ is _TensorflowVersion:
        return
    ensure_installed()
    from tpu_compat.tf1.dialect import import_hook
    from tpu_compat.tf1.names import removed_python_names

    removed_python_names.restore_python_names()
    import_hook.adopt_cells(shell.user_global_ns)
    shell.register_magic_function(_TensorflowVersion(shell), "line", _MAGIC)


class _TensorflowVersion:
    """Choose what `import tensorflow` means in the cells: `1.x` or `2.x`. Alone, it prints which."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._chosen: str | None = None

    def __call__(self, line: str) -> None:
        import tensorflow as tf

        from tpu_compat.tf1.dialect import import_hook

        if not line.strip():
            now = f"{self._chosen[-1]}.x" if self._chosen else "none"
            print(f"Selected: {now}. The choices are 1.x and 2.x.")
            return
        dialect = commands.dialect_of(line)
        if dialect is None:
            raise UsageError(f"%{_MAGIC} takes 1.x or 2.x, got {line.strip()!r}.")
        if self._chosen not in (None, dialect):
            raise UsageError(
                f"TensorFlow {self._chosen[-1]}.x is already selected. Restart the kernel to change it."
            )
        if self._chosen:
            return
        self._chosen = dialect
        if import_hook.choose_for_cells(dialect, f"as %{_MAGIC} says") != dialect:
            log.logger.warning(f"%{_MAGIC} {line.strip()} is overridden by --api.")
        elif dialect == "tf1":
            tf.compat.v1.disable_eager_execution()
            patching.permanent(self._shell, "system", _running_scripts_as_tf1(self._shell.system))


def _running_scripts_as_tf1(system: Callable[[str], Any]) -> Callable[[str], Any]:
    """On Colab the choice held for `!python train.py` too."""

    def run(command: str) -> Any:
        return system(commands.under_tpu_compat(command, run_flags()))

    return run


def run_flags() -> list[str]:
    """This process's choices, as flags of `tpu-compat run`."""
    given = dict(options.process_defaults)
    flags = ["--reuse-model"] if given.get("reuse_model") else []
    if "jit" in given:
        given["jit"] = {True: "on", False: "off"}.get(given["jit"], given["jit"])
    return flags + [
        f"--{key}={given[key]}" for key in ("backend", "replicas", "jit") if key in given
    ]
