"""The parts of tf.contrib that neither TensorFlow nor tf-slim carries any more."""
