"""Runs and records the side that is taken to be right. It also runs on Python 3.7."""
