import gc
import importlib
import os
import sys

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
for name in ("TPU_COMPAT_BACKEND", "TF_CONFIG"):
    os.environ.pop(name, None)

import tpu_compat  # noqa: E402

tpu_compat.install()

from tpu_compat import devices, log, options  # noqa: E402
from tpu_compat.modern import kept_loops, loop  # noqa: E402
from tpu_compat.tf1.names import removed_python_names, wheel_files  # noqa: E402

if wheel_files.root() is None:
    pytest.exit(f"The tests need tf.contrib. {wheel_files.HOW_TO_FETCH}", 2)
devices.reserve(8)
removed_python_names.restore_python_names()
# Collecting garbage would otherwise walk all of TensorFlow's objects, again and again.
gc.freeze()
gc.set_threshold(50_000, 20, 100)


@pytest.fixture(autouse=True)
def fresh_process_state(request, monkeypatch):
    # Compiling takes longer than a test's few steps. Those marked `xla` are about a run's later steps.
    if request.node.get_closest_marker("xla"):
        monkeypatch.setattr(loop, "PLAIN_STEPS", 0)
    else:
        options.process_defaults["jit"] = False
    yield
    options.process_defaults.clear()
    options._absl_flags.clear()
    log._said.clear()
    kept_loops._kept.clear()  # some were traced with a planted fault
    gc.collect()
    gc.freeze()


@pytest.fixture(params=options.BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes a module and imports it."""
    from support import write

    monkeypatch.syspath_prepend(tmp_path)
    before = set(sys.modules)

    def load_module(text, name="subject"):
        write(tmp_path / (name.replace(".", "/") + ".py"), text)
        importlib.invalidate_caches()
        return importlib.import_module(name.removesuffix(".__init__"))

    yield load_module
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(getattr(sys.modules[name], "__dict__", {}).get("__file__")):
            del sys.modules[name]


def pytest_collection_modifyitems(items):
    if not os.environ.get("TPU_COMPAT_HAS_TPU"):
        for item in items:
            if item.get_closest_marker("tpu"):
                item.add_marker(pytest.mark.skip(reason="needs a real TPU; see `make test-tpu`"))
    if not os.environ.get("TPU_COMPAT_HAS_GPU"):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU; see `make test-gpu`"))
