"""The files of a port."""
