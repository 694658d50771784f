"""Keeping the ranks of a distributed job in step."""
