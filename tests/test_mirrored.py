"""A plain Estimator under a strategy has the arithmetic that it had on TF 1.15."""

import pytest
import tensorflow.compat.v1 as tf
from support import assert_same, estimator, judged_by_tf1, regression, rows, two_cpus, variables

result, ON_TF1 = judged_by_tf1("mirrored_steps")


@pytest.mark.parametrize("name", ON_TF1)
def test_a_step_gives_tf_1_15s_result(name):
    assert_same(result(name), ON_TF1[name])


def test_an_update_that_tf_1_15_refuses_is_made_with_averaged_gradients(tmp_path, capsys):
    def by_assignment(loss):
        [w] = tf.trainable_variables()
        with tf.control_dependencies([w.assign(w - 0.1 * tf.gradients(loss, w)[0])]):
            return tf.train.get_global_step().assign_add(1)

    model_fn = regression(train_op=by_assignment)
    estimator(model_fn, tmp_path / "two", "modern", strategy=two_cpus()).train(
        rows(batch=4), steps=3
    )
    assert "different values to w, which TF 1.15 refuses" in capsys.readouterr().err
    estimator(model_fn, tmp_path / "one", "legacy").train(rows(batch=8), steps=3)
    assert_same(variables(tmp_path / "two"), variables(tmp_path / "one"))
