"""A dialect holds for a whole project, and NumPy takes the calls of its time."""

import copy
import json
import sys

import pytest
import tensorflow.compat.v1 as tf
from support import ROOT, command, write

from tpu_compat.errors import AmbiguousDialectError

DROPOUT = """
import tensorflow as tf
def kept():
    return float(tf.math.count_nonzero(tf.nn.dropout(tf.ones([4000]), 0.9))) / 4000
"""
OLD = "import tensorflow as tf\nlog = tf.log\n"
NEW = "import tensorflow as tf\nseed = tf.random.set_seed\n"


def test_helpers_follow_a_script_that_only_starts_them(tmp_path, monkeypatch):
    write(tmp_path / "lib" / "sizes.py", "def last(x):\n    return x.shape[-1]")
    write(tmp_path / "lib" / "noise" / "__init__.py", "")
    drop = "import tensorflow as tf\ndef drop(x):\n    return tf.nn.dropout(x, 1.0)\n"
    write(tmp_path / "lib" / "noise" / "layers.py", drop)
    write(tmp_path / "lib" / "ported.py", f"import tf_keras\n{drop}")
    write(tmp_path / "site-packages" / "library.py", drop)
    write(
        tmp_path / "app" / "steps" / "deep" / "train.py",
        """
        import sys
        import tensorflow as tf
        sys.path += ["lib", "site-packages"]
        import library, ported, sizes
        from noise import layers
        x = tf.placeholder_with_default([1.0, 2.0], [2])
        print(sizes.last(x).value, tf.Session().run(layers.drop(x)))
        for module in (library, ported):
            try:
                module.drop(x)
            except RuntimeError as error:
                print(type(error).__name__)
        """,
    )
    monkeypatch.chdir(tmp_path)
    done = command("run", write(tmp_path / "app" / "main.py", "import steps.deep.train"))
    assert done.stdout.splitlines() == ["2 [1. 2.]", *["AmbiguousDialectError"] * 2]


@pytest.mark.parametrize(("module", "file"), [("pkg.sub.go", "sub/go"), ("pkg", "__main__")])
def test_a_package_is_imported_in_graph_mode(tmp_path, monkeypatch, module, file):
    write(tmp_path / "pkg" / "__init__.py", f"{OLD}print(tf.executing_eagerly())")
    write(tmp_path / "pkg" / f"{file}.py", f"{OLD}print(tf.executing_eagerly())")
    monkeypatch.chdir(tmp_path)
    assert command("run", "-m", module).stdout.split() == ["False", "False"]


@pytest.mark.parametrize(("package", "eager"), [(OLD, "False"), (NEW, "True")])
def test_an_installed_command_starts_in_its_packages_mode(tmp_path, monkeypatch, package, eager):
    write(tmp_path / "site-packages" / "tool" / "__init__.py", "")
    write(
        tmp_path / "site-packages" / "tool" / "main.py", f"{package}print(tf.executing_eagerly())"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"), prepend=":")
    launcher = write(tmp_path / "bin" / "tool-main", "import tool.main")
    assert command("run", launcher).stdout.split() == [eager]


def test_a_layer_from_before_the_graph_can_be_copied_inside_it(load):
    module = load(f"{OLD}def dense():\n    return tf.keras.layers.Dense(2)")
    layer = module.dense()
    with tf.Graph().as_default():
        module.dense()  # tf-keras now gives the whole class its TF1 base
        assert copy.deepcopy(layer).units == 2


def test_a_helper_that_reads_a_dimensions_value_needs_no_import(load):
    helper = load("def width(x):\n    return x.get_shape()[1].value\n", "helper")
    plain = load("def width(x):\n    return x.shape[1]\n", "plain")
    x = load(NEW).tf.ones([1, 3])
    assert helper.width(x) == 3 and type(plain.width(x)) is int


def test_any_dataset_has_tf1s_methods_except_in_tf2_code(load):
    new = load(f"{NEW}rows = lambda: tf.data.Dataset.range(4)\nhas = lambda *a: hasattr(*a)", "new")
    old = load(
        f"""{OLD}
def read(make):
    with tf.Graph().as_default(), tf.Session() as session:
        rows = make().batch(2, True)
        again = rows.make_initializable_iterator()
        session.run(again.initializer)
        batches = session.run([rows.make_one_shot_iterator().get_next(), again.get_next()])
        return [each.tolist() for each in batches], rows.output_shapes, rows.output_types
""",
        "old",
    )
    assert old.read(new.rows) == ([[0, 1], [0, 1]], [2], old.tf.int64)
    assert not new.has(new.rows(), "output_shapes")
    with pytest.raises(AttributeError, match="RangeDataset.*no attribute 'absent'"):
        _ = new.rows().absent


@pytest.mark.parametrize(
    ("rest", "share"),
    [
        ("def dead(x):\n    return tf.to_float(tf.to_float(x))", 0.1),
        ("def dead(x):\n    return tf.to_float(x), tf.optimizers", 0.1),
        ("def alive(x):\n    return tf.to_float(tf.log(x))", 0.9),
        ("def alive(x, cast=tf.to_float):\n    pass", 0.9),
    ],
)
def test_one_stale_name_leaves_a_tf2_package_as_it_is(load, tmp_path, rest, share):
    write(tmp_path / "new" / "model.py", DROPOUT + rest)
    write(tmp_path / "new" / "neutral.py", DROPOUT)
    load(NEW, "new.__init__")
    assert load(DROPOUT + rest, "new.model").kept() == pytest.approx(share, abs=0.05)
    neutral = load(DROPOUT, "new.neutral")
    if share == 0.1:
        assert neutral.kept() < 0.2
    else:
        with pytest.raises(AmbiguousDialectError):
            neutral.kept()


def test_in_a_mixed_package_a_helper_follows_those_that_use_it(load, tmp_path):
    write(tmp_path / "mixed" / "__init__.py", "")
    write(tmp_path / "mixed" / "old.py", f"{OLD}from . import for_old")
    write(tmp_path / "mixed" / "new.py", f"{NEW}from mixed.for_new import kept")
    write(tmp_path / "mixed" / "for_new.py", DROPOUT)
    assert load(DROPOUT, "mixed.for_old").kept() > 0.8
    assert load(DROPOUT, "mixed.for_new").kept() < 0.2


def test_numpy_takes_the_calls_of_1_18(load):
    program = load((ROOT / "tests" / "programs" / "old_numpy.py").read_text())
    stored = json.loads((ROOT / "tests" / "stored" / "old_numpy-tf1.15.json").read_text())
    assert program.result() == stored
    numpy = sys.modules["numpy"]
    assert numpy.array is not program.np.array and numpy.ones is program.np.ones
    with pytest.raises(ValueError, match="inhomogeneous"):
        program.np.array([[1, 2], [3]], dtype=float)
