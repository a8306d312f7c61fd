import gc
import os

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
for name in ("TPU_COMPAT_BACKEND", "TF_CONFIG"):
    os.environ.pop(name, None)

import tpu_compat  # noqa: E402

tpu_compat.install()

from tpu_compat import devices, log, options  # noqa: E402
from tpu_compat.tf1 import era  # noqa: E402

devices.reserve(8)
era.restore_python_names()
# Collecting garbage would otherwise walk all of TensorFlow's objects, again and again.
gc.freeze()
gc.set_threshold(50_000, 20, 100)


@pytest.fixture(autouse=True)
def fresh_process_state():
    yield
    options.process_defaults.clear()
    options._absl_flags.clear()
    log._said.clear()
    gc.collect()
    gc.freeze()


@pytest.fixture(params=options.BACKENDS)
def backend(request):
    return request.param


def pytest_collection_modifyitems(items):
    if not os.environ.get("TPU_COMPAT_HAS_TPU"):
        for item in items:
            if item.get_closest_marker("tpu"):
                item.add_marker(pytest.mark.skip(reason="needs a real TPU; see `make test-tpu`"))
