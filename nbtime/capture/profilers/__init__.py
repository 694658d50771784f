"""Profilers, which look inside extra runs after the timing."""
