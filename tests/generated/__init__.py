"""Seeded TF1 programs, judged by real TF 1.15. docs/development.md has the method.

All modules here also run on Python 3.7.
"""
