"""Attributing each moment of a run to a module, an optimizer, or what is outside them."""
