"""Google's own tf.contrib, from the TF 1.15.5 wheel in the user's cache."""
