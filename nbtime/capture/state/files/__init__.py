"""Restoring the files that timed code overwrites or deletes."""
