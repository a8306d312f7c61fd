"""Finds a running script's settings, and gives some of them other values."""

from __future__ import annotations

import argparse
import ast
import contextlib
import functools
import keyword
import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from absl import flags

from tpu_compat import masking, patching
from tpu_compat.internals import estimator_lib

# train.py's own.
_TAKEN = {"mode", "model_dir", "tpu", "cpu_replicas", "from_scratch", "tf1_checkpoint", "help"}
_TAKEN |= {"last_step", "most_batches", "coordinator", "num_processes", "process_id", "max_shapes"}
_TAKEN |= {"no_jit"}
_LIBRARIES = ("absl", "tensorflow", "tpu_compat", "tf_slim")


class ScriptSettings:
    """Of argparse, of absl and tf.flags, and in `params`.

    Attributes:
      values: each setting as the script first had it, by its name.
      params: the names of those that are no flags.
      variable: the names of those that can be given another value: numbers and paths.
    """

    def __init__(self, changes: Mapping[str, Any]) -> None:
        self._changes = changes
        self.values: dict[str, Any] = {}
        self.params: set[str] = set()
        self.variable: list[str] = []

    @contextlib.contextmanager
    def watching(self, syntax_so_far: Callable[[], Iterator[ast.AST]]) -> Iterator[None]:
        def construct(init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            params = kwargs.get("params", args[4] if args[4:] else None)
            self._take_params(params, syntax_so_far())
            init(*args, **kwargs)

        with (
            patching.intercepted(argparse.ArgumentParser, "parse_known_args", self._argparse),
            patching.intercepted(flags.FlagValues, "__call__", self._absl),
            patching.intercepted(estimator_lib.estimator.Estimator, "__init__", construct),
        ):
            yield

    def _take(
        self, name: str, value: Any, put: Callable[[Any], object], is_plain: bool = True
    ) -> None:
        if name in self._changes:
            put(value := self._changes[name])
        if name not in self.values:
            self.values[name] = value
            is_path = isinstance(value, str) and os.path.exists(value)
            is_number = type(value) in (int, float) and 0 <= value < 1e18
            is_usable = name.isidentifier() and not keyword.iskeyword(name) and name not in _TAKEN
            if is_plain and is_usable and (is_path or is_number) and not masking.is_secret(name):
                self.variable.append(name)

    def _argparse(self, parse: Callable[..., Any], parser: Any, *args: Any, **kwargs: Any) -> Any:
        parsed, rest = parse(parser, *args, **kwargs)
        for action in (each for each in parser._actions if hasattr(parsed, each.dest)):
            name = (
                max(action.option_strings, key=len, default=action.dest)
                .lstrip("-")
                .replace("-", "_")
            )
            value = getattr(parsed, action.dest)
            value = float(value) if action.type is float and type(value) is int else value
            put = functools.partial(setattr, parsed, action.dest)
            self._take(
                name, value, put, action.type in (None, int, float, str) and action.nargs is None
            )
        return parsed, rest

    def _absl(
        self, parse: Callable[..., Any], values: flags.FlagValues, *args: Any, **kwargs: Any
    ) -> Any:
        rest = parse(values, *args, **kwargs)
        for module, defined in values.flags_by_module_dict().items():
            for flag in () if module.startswith(_LIBRARIES) else defined:
                self._take(flag.name, flag.value, functools.partial(setattr, flag, "value"))
        return rest

    def _take_params(self, params: Any, so_far: Iterator[ast.AST]) -> None:
        """In place, since the script's inputs may share the dict. What it has read by now stays as it was."""
        entries = params if isinstance(params, MutableMapping) else getattr(params, "__dict__", {})
        loaded = (each for each in so_far if isinstance(getattr(each, "ctx", None), ast.Load))
        read = {
            getattr(e, "attr", None) or getattr(getattr(e, "slice", None), "value", None)
            for e in loaded
            if isinstance(e, ast.Attribute | ast.Subscript)
        }
        for name, value in [*entries.items()]:
            if (
                isinstance(name, str)
                and not name.startswith("_")
                and (name in self.params or name not in self.values)
            ):
                self.params.add(name)
                self._take(
                    name,
                    value,
                    functools.partial(entries.__setitem__, name),
                    name not in read,
                )
