"""Checking that variants compute the same value."""
