"""The modern backend: a tf.function and GradientTape loop under a tf.distribute strategy.

It opens no Session, and imports nothing from tpu_compat.legacy or tensorflow_estimator.
"""
