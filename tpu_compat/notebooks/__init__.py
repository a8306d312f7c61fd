"""Jupyter notebooks as files. nbformat and IPython are imported only once one is read."""
