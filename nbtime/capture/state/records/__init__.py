"""Records, each of which saves and restores one aspect of one object."""
