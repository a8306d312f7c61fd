"""The functions and classes that a port may receive. Each is copied into it, without its types."""
