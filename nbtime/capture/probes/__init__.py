"""Looking inside a run, for its operators and its allocations."""
