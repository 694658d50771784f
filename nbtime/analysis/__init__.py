"""Pure functions from numbers and results to statistics, verdicts and findings."""
