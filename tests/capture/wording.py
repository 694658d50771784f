"""Reads a result's text, wherever the terminal's width wraps it."""


def flat(result):
    return " ".join(repr(result).split())
