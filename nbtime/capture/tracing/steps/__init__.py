"""Dividing a run into training steps."""
