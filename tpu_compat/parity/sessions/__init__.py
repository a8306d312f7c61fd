"""Parity for programs that drive a Session of their own. Its unit is one `Session.run`."""
