"""What users call to train: it chooses a backend, and hands it the work."""
