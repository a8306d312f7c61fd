"""Reads a project without running it, and finds what will not work."""

from tpu_compat.tf1.audit.findings import CERTAIN, POSSIBLE, UNREACHED, Finding
from tpu_compat.tf1.audit.project import audit_files, audit_script, python_files

__all__ = [
    "CERTAIN",
    "POSSIBLE",
    "UNREACHED",
    "Finding",
    "audit_files",
    "audit_script",
    "python_files",
]
