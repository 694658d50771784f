"""Progress, and the live controls of a sweep."""
