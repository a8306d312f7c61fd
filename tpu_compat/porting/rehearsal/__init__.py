"""A rehearsal runs a script to its end, with Estimator calls that are real but short."""
