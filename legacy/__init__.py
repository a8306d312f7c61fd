"""The legacy backend: Google's own Estimator and TPUEstimator, and what they need to run here."""
