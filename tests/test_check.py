"""`tpu-compat check PATH`, and the table behind it."""

import json

import pytest
from support import ROOT, WORKLOADS, command, write

from tpu_compat.cli.main import main
from tpu_compat.errors import UnsupportedError
from tpu_compat.tf1 import audit
from tpu_compat.tf1.audit import tensorflow_names
from tpu_compat.tf1.names import lookup, table


def test_planted_problems_are_listed_by_line(tmp_path, capsys):
    write(
        tmp_path / "model.py",
        """\
        import numpy as np
        import tensorflow as tf
        from tensorflow.contrib import gan
        slim = tf.contrib.slim
        slim.conv2d, np.float, tf.contrib.rnn.LSTMCell, tf.flags.FLAGS.anything
        slim.no_such_layer
        tf.contrib.tpu.TPUConfig(num_cores_per_replica=2)
        np.irr
        try:
            from tensorflow.contrib import kfac
        except ImportError:
            raise SystemExit("this file must never be run")
        """,
    )
    write(tmp_path / "sub" / "old.py", "print 'hello'\n")
    (tmp_path / "sub" / "vague.py").write_bytes(
        b"# coding: latin-1\r\nimport tensorflow as tf  # \xe9\r\ntf.nn.dropout(x, 0.9)\r\n"
    )
    assert main(["check", str(tmp_path), "--json"]) == 1
    found = json.loads(capsys.readouterr().out)["findings"]
    assert [
        (each["file"].rpartition("/")[2], each["line"], each["severity"]) for each in found
    ] == [
        *(("model.py", line, "error") for line in (3, 6, 7, 8)),
        ("model.py", 10, "warning"),
        ("old.py", 1, "error"),
        ("vague.py", 3, "error"),
    ]
    assert "not in TF 1.15 either" in found[0]["message"] and "--api" in found[-1]["message"]
    assert main(["check", "--api", "tf1", str(tmp_path / "sub" / "vague.py")]) == 0
    assert main(["check", str(tmp_path / "absent")]) == 2


def test_what_numpy_2_and_tensorflow_changed_is_named(tmp_path, capsys):
    write(
        tmp_path / "model.py",
        """\
        import numpy as np
        import tensorflow as tf
        tf.placeholder, tf.maximum(1, 2), tf.minimum(1, 2), np.trapz
        w = np.ones(2, "f") / np.sqrt(2) / np.sqrt(3)
        np.fromstring(w.tostring())
        np.fromstring("1 2", sep=" "), np.array(w, copy=False)
        tf.keras.utils.multi_gpu_model
        """,
    )
    write(
        tmp_path / "vague.py",
        "import tensorflow as tf\ntf.random_normal_initializer()\ntf.Variable.assign(1, 2, 3)",
    )
    assert main(["check", str(tmp_path), "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert [
        (each["line"], each["severity"], each["name"].split(".")[-1]) for each in report["findings"]
    ] == [
        (7, "error", "multi_gpu_model"),
        (2, "error", "random_normal_initializer"),
    ]
    nan, promotion = report["notes"]
    assert (nan["line"], promotion["line"]) == (3, 4)
    assert "NaN" in nan["message"] and "float64" in promotion["message"]


def test_projects_that_run_are_clean():
    for folder in (WORKLOADS, ROOT / "tests" / "programs", ROOT / "examples"):
        found = [audit.audit_files([file], [], "auto") for file in audit.python_files(folder)]
        assert not [each for findings in found for each in findings if each.severity != "note"]


def test_every_entry_of_the_table_resolves():
    for path in [*table.NAMESPACES, *table.MOVED, *table.RESTORED]:
        assert tensorflow_names.resolve(path) is not tensorflow_names.MISSING, path
    for name in lookup.members("tensorflow.contrib"):
        assert lookup.load(f"tensorflow.contrib.{name}")
    assert "TPUEstimator" in lookup.members("tensorflow.contrib.tpu")


@pytest.mark.parametrize(
    ("module", "name", "advice"),
    [
        ("tensorflow.tools.graph_transforms", "TransformGraph", "extract_sub_graph"),
        ("keras.backend.tensorflow_backend", "set_session", "tensorflow.keras"),
    ],
)
def test_what_cannot_come_back_is_named_before_and_at_its_call(
    tmp_path, capsys, load, module, name, advice
):
    text = f"import tensorflow as tf\nfrom {module} import {name}\n{name}(tf.Session)\n"
    with pytest.raises(UnsupportedError, match=advice):
        load(text)
    assert main(["check", str(tmp_path)]) == 1 and advice in capsys.readouterr().out


def test_a_session_for_the_separate_keras_is_named_by_run_too(tmp_path):
    script = write(tmp_path / "a.py", "from keras import backend as K\nK.set_session(None)")
    assert "from tensorflow.keras" in command("run", script, status=1).stderr
