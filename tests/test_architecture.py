"""The rules of docs/architecture.md. Each checker is also shown a planted fault."""

import ast
import configparser
import importlib.util
import inspect
import re
import sys
import types
from pathlib import Path

import pytest
import tensorflow_estimator
from support import ROOT, python

import tpu_compat
from tpu_compat import checkout, patching
from tpu_compat.tf1.dialect import callers

FOLDERS = ("tpu_compat", "legacy", "modern")
SOURCES = {
    path.relative_to(ROOT): ast.parse(path.read_text())
    for folder in FOLDERS
    for path in (ROOT / folder).rglob("*.py")
}


def test_all_folders_are_installed():
    folders = {path.parent for path in SOURCES}
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    listed = {name.removeprefix("tpu_compat.") for name in setup["options"]["packages"].split()}
    assert listed == {".".join(folder.parts).removeprefix("tpu_compat.") for folder in folders}


def unknown_modules(prefixes):
    """A prefix that ends in a dot must name a package, and any other a module."""
    specs = {each: importlib.util.find_spec(each.removesuffix(".")) for each in prefixes}
    return [
        prefix
        for prefix, spec in specs.items()
        if spec is None or (prefix.endswith(".") and not spec.submodule_search_locations)
    ]


def test_the_modules_that_decide_a_callers_keras_exist():
    planted = ["tpu_compat.task.moved", "tpu_compat.task.splice."]
    listed = [*callers._RELAYS, *callers._AROUND_TF1, *callers._NATIVE]
    assert unknown_modules([*listed, *planted]) == planted


def test_every_class_says_what_it_is():
    classes = [
        n for tree in SOURCES.values() for n in ast.walk(tree) if isinstance(n, ast.ClassDef)
    ]
    assert classes and not [each.name for each in classes if not ast.get_docstring(each)]


def private_uses(tree):
    """Private attributes that are read from, or set on, anything but the object itself."""
    for node in ast.walk(tree):
        name = ""
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in (
            "self",
            "cls",
            "super()",
        ):
            name = node.attr
        elif isinstance(node, ast.Call) and re.search(r"attr$|^patching\.", ast.unparse(node.func)):
            name = str(getattr(node.args[1], "value", "")) if node.args[1:] else ""
        if re.match("_[A-Za-z]", name):
            yield name


def test_private_attributes_of_tensorflow_and_keras_stay_in_internals():
    home = Path(tensorflow_estimator.__file__).parent / "python" / "estimator"
    pinned = "".join(
        path.read_text()
        for pattern in (
            "estimator.py",
            "inputs/queues/feeding_functions.py",
            "canned/head.py",
            "exporter.py",
            "model_fn.py",
            "run_config.py",
            "training.py",
            "util.py",
            "tpu/tpu_*.py",
        )
        for path in home.glob(pattern)
    )
    allowed = set(re.findall(r"(?:def |class |self\.)(_\w+)(?:[(:]| =)", pinned))
    allowed |= {"_replace", "_fields", "_getframe", "_exit", "_actions"}  # Python's own
    allowed |= {"_experimental_distribute", "_distribute_coordinator_mode"}  # RunConfig's
    allowed |= {"_checkpoint_save_graph_def"}  # RunConfig's
    allowed |= {"_build", "_done"}  # Sonnet's mark of a module, and Replay's own
    allowed |= {"_after", "_build_all", "_depth", "_rebuild", "_truths"}  # FlowReplay's own
    outside = {
        f"{path}: {name}"
        for path, tree in SOURCES.items()
        if "internals" not in path.parts
        for name in private_uses(tree)
        if name not in allowed
    }
    assert not outside
    planted = ast.parse("op._is_stateful; getattr(graph, '_collections'); self._mine")
    assert set(private_uses(planted)) - allowed == {"_is_stateful", "_collections"}


def unlisted_patches():
    """Where one of our functions lies in a module or class of somebody else's, and is not listed."""
    listed = {id(patch.value) for patch in patching.applied()}
    theirs = re.compile(r"(tensorflow|tensorflow_estimator|tf_keras|tf_slim|numpy|builtins)(\.|$)")
    ours = tuple(f"{folder}/" for folder in checkout.FOLDERS)
    for name, module in list(sys.modules.items()):
        # The modules of tf.contrib and tf.examples exist only because we load them.
        is_loaded_by_us = "contrib" in name or name.startswith("tensorflow.examples")
        if not theirs.match(name) or is_loaded_by_us or not isinstance(module, types.ModuleType):
            continue
        if id(module) in listed or vars(module).get("__name__", "").startswith("tpu_compat"):
            continue
        classes = [
            v
            for v in vars(module).values()
            if type(v) is not types.ModuleType and issubclass(type(v), type)
        ]
        for owner in [module, *(cls for cls in classes if theirs.match(str(cls.__module__)))]:
            for key, value in list(vars(owner).items()):
                if type(value) is types.FunctionType and id(value) not in listed:
                    if value.__code__.co_filename.startswith(ours):
                        yield f"{name}.{key}"


def test_every_lasting_patch_is_listed(monkeypatch):
    assert not set(unlisted_patches())
    assert all(patch.permanent for patch in patching.applied())
    assert {"train", "__import__", "get_checkpoint_state"} <= {p.name for p in patching.applied()}
    monkeypatch.setattr(sys.modules["tensorflow"].TensorShape, "planted", patching.applied, False)
    assert {each.rpartition(".")[2] for each in unlisted_patches()} == {"planted"}


def test_an_editor_sees_each_public_name_and_its_types():
    [typed] = [
        node for node in SOURCES[Path("tpu_compat/__init__.py")].body if isinstance(node, ast.If)
    ]
    homes = {alias.asname: node.module for node in typed.body for alias in node.names}
    assert homes == {name: getattr(tpu_compat, name).__module__ for name in tpu_compat.__all__}
    for name in set(homes) - {"UnsupportedError"}:
        parameters = inspect.signature(getattr(tpu_compat, name)).parameters.values()
        untyped = [
            p.name for p in parameters if p.annotation == "Any" and p.kind is not p.VAR_KEYWORD
        ]
        assert not untyped, name


@pytest.mark.parametrize("cls", [tpu_compat.Estimator, tpu_compat.TPUEstimator])
def test_our_estimators_take_googles_arguments(cls):
    def positional(each):
        parameters = inspect.signature(each).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert positional(cls) == positional(cls.__base__)


def test_the_checkouts_folder_serves_both_backends_where_it_shadows_the_installed_package():
    program = """
import importlib.util, tpu_compat
print(*(importlib.util.find_spec(f"tpu_compat.{name}").origin for name in ("legacy", "modern")))
"""
    # Without site-packages, no editable install can answer in its place.
    origins = python("-S", "-c", program, cwd=ROOT).stdout.split()
    assert origins == [str(ROOT / name / "__init__.py") for name in FOLDERS[1:]]


def test_what_also_runs_on_python_3_7_has_its_syntax():
    texts = [path.read_text() for path in (ROOT / "tpu_compat").rglob("*.py")]
    marked = [text for text in texts if "also runs on Python 3.7" in text]
    assert len(marked) > 10
    for text in marked:
        ast.parse(text, feature_version=(3, 7))
