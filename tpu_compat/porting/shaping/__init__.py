"""Gives statements the shape of a program: modes, classes and loops."""
