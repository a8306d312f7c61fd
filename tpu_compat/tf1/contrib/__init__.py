"""The parts of tf.contrib that Google's wheel cannot serve, and a few that work without it."""
