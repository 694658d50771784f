"""Taking samples of timed code, and deciding when there are enough."""
