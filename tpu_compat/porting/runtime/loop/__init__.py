"""The parts of a port's loop.py, which does the work of an Estimator. A port gets those that it uses."""
