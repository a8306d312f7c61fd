"""The parts of tf.contrib that Google's wheel cannot serve."""
