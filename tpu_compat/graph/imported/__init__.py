"""What graphs that TF 1 wrote have, and a tf.function lacks: Switch ops and reference variables."""
