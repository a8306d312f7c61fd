"""What TF 1.15 did while a model_fn was built, and current TensorFlow does not."""
