"""Google's Estimator classes, with a choice of engine underneath."""
