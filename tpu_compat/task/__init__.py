"""One definition of a training, for both backends."""
