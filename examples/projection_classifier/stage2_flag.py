"""Stage 2: the same program under plain `python`, with a --backend flag of its own."""

import stage1_tpu_estimator
from absl import app

import tpu_compat

if __name__ == "__main__":
    tpu_compat.install()
    tpu_compat.define_flags()
    app.run(lambda _: stage1_tpu_estimator.run(tpu_compat.TPUEstimator))
