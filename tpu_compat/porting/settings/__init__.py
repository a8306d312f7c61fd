"""A script's settings are its flags and its estimator's params. The port offers those that it gets right."""
