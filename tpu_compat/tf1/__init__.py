"""TF1 names on current TensorFlow: tf.estimator, tf.contrib and the per-module dialect."""
