"""Keyed draws: while two sides are compared, each random op gives numbers that a key decides."""
