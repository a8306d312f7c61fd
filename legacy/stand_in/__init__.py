"""A CPU stand-in for a TPU, for programs that run their own Session, and for TPUEstimator.

It models replicas, their variables, infeed, outfeed and cross-replica sums. It does not model TPU
rounding, speed or memory, TPU embeddings or model parallelism.
"""
