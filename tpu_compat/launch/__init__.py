"""Runs a script or a notebook in this process, with TF1's names in place."""
