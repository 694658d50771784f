"""Builds the view of each kind of result: blocks that text, HTML and PDF all draw."""
