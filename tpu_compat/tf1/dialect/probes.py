"""Private functions with which libraries ask TensorFlow about itself, and 1.15's answers."""

from __future__ import annotations

import inspect
import types
from typing import Any

import tensorflow as tf

from tpu_compat import internals
from tpu_compat.tf1.api import signatures


def _getfullargspec(function: Any) -> inspect.FullArgSpec:
    """TensorFlow Probability of that time refuses to load unless these equal its own copies."""
    spec = internals.tf_inspect.getfullargspec(function)
    if not str(getattr(function, "__module__", "")).startswith("tensorflow."):
        return spec
    names = internals.tf_export.get_v2_names(internals.tf_decorator.unwrap(function)[1])
    args, defaults = list(spec.args), list(spec.defaults or ())
    if old := next(filter(None, map(signatures.in_1_15().get, names)), None):
        while defaults and args[-1] not in old.names:
            del args[-1], defaults[-1]
        for at in range(-len(defaults), 0):
            if defaults[at] is None and old.defaults.get(args[at]) == "<int32>":
                defaults[at] = tf.int32  # the type of a shape has become a setting
    return spec._replace(args=args, defaults=tuple(defaults) or None, annotations={})


# Whether a package for both releases takes its TF1 branch is for the script to decide.
FOR_THE_SCRIPT = {"tensorflow.python.tf2": {"enabled": lambda: False}}
FOR_THE_MODULE = {"tensorflow.python.util.tf_inspect": {"getfullargspec": _getfullargspec}}


def answering(module: Any, name: str, answers: dict[str, dict[str, Any]]) -> Any:
    """What `from name import ...` takes its members from, in place of `module`."""
    own = dict(answers.get(name, {}))
    for path in answers:
        parent, _, last = path.rpartition(".")
        if parent == name:
            own[last] = answering(getattr(module, last), path, answers)
    view = types.ModuleType(name)
    vars(view).update(own, __getattr__=lambda member: getattr(module, member))
    return view
