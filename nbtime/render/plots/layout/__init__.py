"""Placing a figure's panels, labels, ticks and legend."""
