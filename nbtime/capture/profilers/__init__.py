"""Profilers, which observe extra runs after the timing. `base.py` says how to add one."""
