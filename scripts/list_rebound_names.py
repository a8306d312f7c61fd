"""List the callables whose calls from TF1 modules must be read by TF 1.15's signature.

Usage: PYTHONPATH=tests python scripts/list_rebound_names.py
"""

from __future__ import annotations

import tpu_compat


def main() -> None:
    tpu_compat.install()
    import signature_changes

    from tpu_compat.tf1.api import known, signatures
    from tpu_compat.tf1.behaviour import binding

    names: dict[int, list[str]] = {}
    for name, old, new, value in signature_changes.mismatches(signatures.in_1_15()):
        if known.about(name):
            continue
        if new is not None and signature_changes.can_rebind(old, new):
            names.setdefault(id(value), []).append(name)
        else:
            print(f"{name} needs a mend, or a row in tpu_compat/tf1/api/known.py")
    lines = ["# Written by scripts/list_rebound_names.py.", *map(" ".join, names.values()), ""]
    binding.LISTING.write_text("\n".join(lines))


if __name__ == "__main__":
    main()
