"""Describes the public names and the commands' flags as plain data.

`python tests/surface.py > tests/stored/surface-COMMIT.json` pins a release.
"""

import argparse
import dataclasses
import importlib
import inspect
import json

import tpu_compat
from tpu_compat import errors
from tpu_compat.cli import main

# What the public functions return, under the paths that people can import.
RESULTS = [
    "tpu_compat.parity.report:Report",
    "tpu_compat.parity.report:Difference",
    "tpu_compat.parity.report:Stage",
    "tpu_compat.checkpoints.keras_weights:LoadReport",
]


def parameters(function):
    """[name, kind, default] for each parameter. A required one has no default."""
    return [
        [each.name, each.kind.name, *([] if each.default is each.empty else [repr(each.default)])]
        for each in inspect.signature(function).parameters.values()
    ]


def constructor_parameters(cls):
    """`*args, **kwargs` stand for the parameters of the class that they are passed on to."""
    own = parameters(cls)
    if own[0][1] != "VAR_POSITIONAL":
        return own
    return [*parameters(cls.__base__), *(each for each in own if each[1] == "KEYWORD_ONLY")]


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("tpu_compat")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    fields = (
        {each.name for each in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    )
    return {
        name: parameters(getattr(cls, name)) if callable(getattr(cls, name, None)) else []
        for name in sorted(names | fields)
    }


def callables():
    described = {}
    for name in tpu_compat.__all__:
        value = getattr(tpu_compat, name)
        if not inspect.isclass(value):
            described[name] = parameters(value)
        elif not issubclass(value, Exception):
            described[name] = constructor_parameters(value)
            described.update({f"{name}.{key}": each for key, each in members(value).items()})
    for path in RESULTS:
        module, name = path.split(":")
        cls = getattr(importlib.import_module(module), name)
        described.update({f"{name}.{key}": each for key, each in members(cls).items()})
    return described


def error_classes():
    return {
        name: [base.__name__ for base in value.__mro__[1:-2]]
        for name, value in vars(errors).items()
        if inspect.isclass(value) and issubclass(value, Exception)
    }


def flags():
    [commands] = [a for a in main._parser()._actions if isinstance(a, argparse._SubParsersAction)]
    return {
        f"{command} {flag}": dict(
            takes=action.nargs, default=action.default, required=action.required,
            choices=action.choices and list(action.choices),
        )
        for command, parser in commands.choices.items()
        for action in parser._actions
        for flag in action.option_strings
    }  # fmt: skip


if __name__ == "__main__":
    sections = dict(
        names=dict.fromkeys(tpu_compat.__all__, True),
        callables=callables(),
        errors=error_classes(),
        flags=flags(),
    )
    blocks = (
        f'"{title}": {{\n'
        + ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        + "\n}"
        for title, entries in sections.items()
    )
    print("{\n" + ",\n".join(blocks) + "\n}")
