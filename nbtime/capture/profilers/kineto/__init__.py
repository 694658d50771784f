"""Running torch's profiler, and reading its events."""
