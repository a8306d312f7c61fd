"""Runs a port's train.py on a shortened plan, and holds what it leaves against the rehearsal."""
