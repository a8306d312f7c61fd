"""The names that TensorFlow and Python have lost since TF1, and how they come back."""
