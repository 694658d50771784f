"""Patching torch for the length of a run, and undoing it."""
